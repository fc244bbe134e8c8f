"""What the recorded search and an agent make of each step of a game, in the form of its page."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pong_mcts.analysis.trees import player_of, searches, tree_size, why_no_weights
from pong_mcts.errors import DataError
from pong_mcts.game.agent import Agent, Decision, follow
from pong_mcts.report.view_game import ShownGame, thousandths
from pong_mcts.runtime.progress import PATIENCE, progress_bar
from pong_mcts.search.mcts import Tree, edges, root_visits
from pong_mcts.spec import NUM_ACTIONS

_MAX_NAME = 200
_SEARCHES = {
    "puct": "pUCT search with {:,} simulations. It chooses the most visited action.",
    "gumbel": "Gumbel search with {:,} simulations. Sequential halving decides the visit counts, "
    "so they say less about its preferences than the Q-values do.",
}

# A node below the root, as `view.tree.js` reads it. `edge` is 6 * parent + action, and the prior is
# in 65,535ths. A visit count is the size of the node's subtree, so it is not stored.
_NODE = np.dtype([("edge", "<u2"), ("prior", "<u2"), ("q", "<f4")])
_TREE_OVERHEAD = 72  # Bytes for its step, and for its Q-values.


@dataclass
class Opinion:
    """An agent's answers at the `T` steps of a game. NaN stands for a number that is not known.

    Attributes:
        best: bool `[T, A]`, its choice at each step. Several actions may tie.
        columns: `[T, A]` each, by the names that `view.panels.js` gives a heading.
        values, value_name: `[T]`, its estimate of the return, and what that estimate is called.
        lines: Each step's principal variation.
        trees: Search trees by their step, from `_pack_trees`.
        rule: `puct` or `gumbel`, if it searches in a world model.
        halving: For Gumbel search, `[T, 2]` from `_q_when_halved`.
        notes: Sentences that say how to read it.
    """

    name: str
    best: np.ndarray
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    values: np.ndarray | None = None
    value_name: str = "Root value"
    lines: list[list[int]] | None = None
    trees: dict[int, str] = field(default_factory=dict)
    rule: str | None = None
    halving: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)

    def contents(self) -> dict[str, Any]:
        """Its part of the page's data, without the trees."""
        return {
            "name": self.name,
            "best": (self.best @ 2 ** np.arange(NUM_ACTIONS)).tolist(),  # One bit an action.
            "columns": {
                name: thousandths(values / 1000 if name == "visits" else values)
                for name, values in self.columns.items()
            },
            "values": None if self.values is None else thousandths(self.values),
            "valueName": self.value_name,
            "lines": self.lines and ["".join(map(str, line)) for line in self.lines],
            "rule": self.rule,
            "halving": None if self.halving is None else thousandths(self.halving),
            "note": " ".join(self.notes),
        }

    def tree_bytes(self) -> int:
        """The room that all of its trees take."""
        return sum(len(tree) + _TREE_OVERHEAD for tree in self.trees.values())

    def tree_contents(self, wanted: Sequence[np.ndarray], room: int) -> dict[str, Any]:
        """As many of its trees as fit into `room` bytes. `wanted` is as for `choose_steps`."""
        if not self.trees:
            return {}
        steps = choose_steps(wanted, len(self.best), room * len(self.trees) // self.tree_bytes())
        return {"trees": {step: self.trees[step] for step in steps.tolist()}}


def opinion_of(agent: Agent, game: ShownGame, wanted: np.ndarray | None = None) -> Opinion:
    """What the agent would have done at the `wanted` steps, with the game as its history."""
    wanted = np.arange(game.length) if wanted is None else wanted
    if agent.world_model is not None:
        rule, decisions = agent.world_model.config.search, searches(agent, game.cropped, wanted)
    else:
        rule, decisions = None, follow(agent, game.whole, wanted, batch_size=1)
    shape = game.length, NUM_ACTIONS
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(shape, np.nan))
    best, values = np.zeros(shape, bool), np.full(game.length, np.nan)
    halving = np.full((game.length, 2), np.nan) if rule == "gumbel" else None
    lines: list[list[int]] = []
    trees: dict[int, str] = {}
    with progress_bar(f"Asking {agent.name:.30}", len(wanted), "step", delay=PATIENCE) as bar:
        for steps, _, decision in decisions:
            best[steps] = decision.probabilities == decision.probabilities.max(1, keepdims=True)
            for name, numbers in _columns_of(decision).items():
                columns[name][steps] = numbers
            if decision.search is not None:
                values[steps] = decision.search.root_values
            lines += [[]] * len(steps) if decision.search is None else decision.search.lines
            if decision.tree is not None:
                trees.update(zip(steps.tolist(), _pack_trees(decision.tree), strict=True))
                if halving is not None:
                    halving[steps] = _q_when_halved(decision.tree, best[steps].argmax(1))
            bar.update(len(steps))

    name, columns = agent.name[:_MAX_NAME], dict(columns)
    if rule and tree_size(agent) == 1:
        note = "With no simulations, it plays the action with the highest prior."
        return Opinion(name, best, {"prior": columns["prior"]}, values, "Value", notes=[note])
    if "probability" in columns and len(columns) > 1 and (columns["probability"].max(1) == 1).all():
        del columns["probability"]  # They only repeat its choice.
    notes = _notes(agent, columns, game)
    opinion = Opinion(name, best, columns, trees=trees, rule=rule, halving=halving, notes=notes)
    if "visits" in columns:
        opinion.values, opinion.lines = values, lines
    elif "q" in columns:
        opinion.values = columns["q"][np.arange(game.length), best.argmax(1)]
        opinion.value_name = "Q-value of its choice"
    return opinion


def _columns_of(decision: Decision) -> dict[str, np.ndarray]:
    """Its `[B, A]` arrays, in the order of the page's table."""
    found = {"probability": decision.probabilities}
    if decision.tree is not None:
        found = {"prior": decision.tree.priors[:, 0]}
    if decision.search is not None:
        found["visits"] = decision.search.visit_counts
    found |= decision.details or {}
    if decision.q_values is not None:
        found["q"] = decision.q_values
    elif decision.scores is not None and "advantage" not in found:
        found["output"] = decision.scores  # For a greedy agent, only they tell a near tie.
    return found


def _notes(agent: Agent, columns: dict[str, np.ndarray], game: ShownGame) -> list[str]:
    """Sentences that say what the columns mean."""
    notes = []
    if agent.world_model is not None:
        notes.append(_SEARCHES[agent.world_model.config.search].format(tree_size(agent) - 1))
    elif "visits" in columns:
        notes.append("Its search reports the root and one line, so there is no tree.")
    if agent.critic is not None:
        notes.append(agent.critic.note)
    if agent.temperature and "probability" in columns:
        notes.append(f"It samples its actions at temperature {agent.temperature:g}.")
    if "output" in columns:
        notes.append("The outputs are its network's: a policy's logits, or a Q-network's Q-values.")
    if agent.observes and "reward" not in game.rows:
        notes.append("This data has no rewards, so the agent was told 0 at every step.")
    return notes


class RecordedSearch:
    """The search of the game's own player. Rows hold no priors or trees, so it is run again.

    Attributes:
        marks: The steps at which another action was played, and at which it overruled the prior.
        notes: Why the page lacks the search, or a part of it.
    """

    def __init__(self, game: ShownGame) -> None:
        self._game, rows = game, game.rows
        self._opinion: Opinion | None = None
        self._player: Agent | None = None
        self.marks: dict[str, list[int]] = {}
        self.notes: list[str] = []
        if "visit_counts" not in rows or not rows["visit_counts"].any():
            self.notes.append(_why_no_search(game))
            return

        choices = np.array([line[0] for line in game.lines])
        columns = {"visits": rows["visit_counts"]}
        best = choices[:, None] == np.arange(NUM_ACTIONS)
        self._opinion = Opinion("", best, columns, rows["root_value"], lines=game.lines)
        self.marks["strayed"] = np.flatnonzero(choices != game.actions).tolist()
        try:
            self._player = player_of(game.whole)
        except DataError:
            self.notes.append(
                f"The recorded search has no priors or trees: {why_no_weights(game.whole)}. "
                "To see an agent's search of these steps, use --agent."
            )
            return
        priors = opinion_of(self._player.with_simulations(0), game).columns["prior"]
        self._opinion.columns = {"prior": priors} | columns
        self.marks["overruled"] = np.flatnonzero(priors.argmax(1) != choices).tolist()

    def contents(self) -> dict[str, Any] | None:
        return self._opinion.contents() if self._opinion else None

    def contents_with_trees(self, first: Sequence[np.ndarray], room: int) -> dict[str, Any] | None:
        """With the trees that fit into `room` bytes. Those of the steps in `first` come first."""
        opinion, player, game = self._opinion, self._player, self._game
        if opinion is None or player is None:
            return self.contents()
        room -= 2 * len("null,") * game.length  # The Q-values of steps without a tree.
        count = max(0, room // _tree_bytes(tree_size(player) - 1))
        marked = [np.array(self.marks[name], int) for name in ("overruled", "strayed")]
        again = opinion_of(player, game, choose_steps([*first, *marked], game.length, count))
        q = {"q": again.columns["q"]} if again.trees else {}
        same_choice = (again.best == opinion.best).all(1, keepdims=True)  # But for rounding, all.
        halving = None if again.halving is None else np.where(same_choice, again.halving, np.nan)
        opinion = replace(opinion, rule=again.rule, notes=again.notes, halving=halving)
        opinion.columns = opinion.columns | q
        return opinion.contents() | {"trees": again.trees}


def _why_no_search(game: ShownGame) -> str:
    if (log := game.whole.log) is None:
        return "This data was imported, and has no search results."
    if log.search is None or not log.search.simulations:
        return "This game had no search: its player chose each action directly."
    return "This config leaves out the search. The configs default and light have it."


def choose_steps(wanted: Sequence[np.ndarray], steps: int, count: int) -> np.ndarray:
    """At most `count` of `steps` steps: each group in `wanted` in turn, and then the others.

    A group that does not fit is thinned evenly.
    """
    chosen = np.zeros(steps, bool)
    for group in (*wanted, np.arange(steps)):
        new = group[~chosen[group]]
        fit = min(len(new), count - int(chosen.sum()))
        chosen[new[np.arange(fit) * len(new) // max(fit, 1)]] = True
    return np.flatnonzero(chosen)


def _q_when_halved(tree: Tree, choices: np.ndarray) -> np.ndarray:
    """`[B, 2]`: the Q-values of `choices` and of the prior's top action; NaN if they are one.

    Sequential halving last compared the two when each had the visits that the top action ends
    with. Later visits changed the choice's Q-value, so the final ones do not show what decided.
    """
    (parents, firsts), rows = edges(tree), np.arange(len(choices))
    rewards, discounts = np.zeros(parents.shape), np.ones(parents.shape)  # From the root on.
    for node in range(1, parents.shape[1]):
        above = rows, parents[:, node]
        firsts[:, node] = np.where(parents[:, node] > 0, firsts[above], firsts[:, node])
        rewards[:, node] = rewards[above] + discounts[above] * tree.rewards[:, node]
        discounts[:, node] = discounts[above] * tree.discounts[:, node]
    returns, tops = rewards + discounts * tree.values, tree.priors[:, 0].argmax(1)
    through = firsts[:, None] == np.column_stack([choices, tops])[..., None]
    visits = root_visits(tree)[rows, tops, None]
    q = (returns[:, None] * through * (through.cumsum(2) <= visits[..., None])).sum(2)
    return np.where((choices != tops)[:, None], q / np.maximum(visits, 1), np.nan)


def _tree_bytes(simulations: int) -> int:
    """The room that one tree takes on the page."""
    return 4 * -(-simulations * _NODE.itemsize // 3) + _TREE_OVERHEAD


def _pack_trees(tree: Tree) -> list[str]:
    """Each tree of a batch as text."""
    parents, actions = (part[:, 1:] for part in edges(tree))
    nodes = np.empty(parents.shape, _NODE)
    nodes["edge"] = NUM_ACTIONS * parents + actions
    nodes["prior"] = np.rint(65_535 * tree.priors[np.arange(len(nodes))[:, None], parents, actions])
    nodes["q"] = (tree.rewards + tree.discounts * tree.value_sums / tree.visits)[:, 1:]
    return [base64.b64encode(row.tobytes()).decode() for row in nodes]
