"""What the recorded search and an agent make of each step of a game, in the form of its page."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pong_mcts.analysis.trees import player_of, searches, tree_size, why_no_weights
from pong_mcts.errors import DataError
from pong_mcts.game.agent import Agent, Decision, follow
from pong_mcts.report.view_game import ShownGame, thousandths
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.search.mcts import Tree, edges
from pong_mcts.spec import NUM_ACTIONS

MAX_NODES = 150_000  # In the trees of the recorded search. They take a few seconds to search again.

_MAX_NAME = 200
_SEARCHES = {
    "puct": "pUCT search with {:,} simulations. It chooses the most visited action.",
    "gumbel": "Gumbel search with {:,} simulations. Sequential halving decides the visit counts, "
    "so they say less about its preferences than the Q-values do.",
}

# A node below the root, as `view.tree.js` reads it. `edge` is 6 * parent + action, and the prior is
# in 65,535ths. A visit count is the size of the node's subtree, so it is not stored.
_NODE = np.dtype([("edge", "<u2"), ("prior", "<u2"), ("q", "<f4")])
_TREE_OVERHEAD = 60  # Bytes for its step, and for its row of Q-values.


@dataclass
class Opinion:
    """An agent's answers at the `T` steps of a game. NaN stands for a number that is not known.

    Attributes:
        best: bool `[T, A]`, its choice at each step. Several actions may tie.
        columns: `[T, A]` each, by the names that `view.panels.js` gives a heading.
        values, value_name: `[T]`, its estimate of the return, and what that estimate is called.
        lines: Each step's principal variation.
        trees: Each step's search tree, from `_pack_trees`.
        notes: Sentences that say how to read it.
    """

    name: str
    best: np.ndarray
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    values: np.ndarray | None = None
    value_name: str = "Root value"
    lines: list[list[int]] | None = None
    trees: list[str] = field(default_factory=list)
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
            "note": " ".join(self.notes),
        }

    def tree_contents(self, wanted: Sequence[np.ndarray], room: int) -> dict[str, Any]:
        """As many of its trees as fit into `room` bytes. `wanted` is as for `choose_steps`."""
        if not self.trees:
            return {}
        count = room // (len(self.trees[0]) + _TREE_OVERHEAD)
        steps = choose_steps(wanted, len(self.trees), count).tolist()
        return {"trees": {step: self.trees[step] for step in steps}}


def opinion_of(agent: Agent, game: ShownGame) -> Opinion:
    """What the agent would have done at each step, with the recorded game as its history."""
    if agent.world_model is not None:
        decisions = searches(agent, game.cropped)
    else:
        decisions = follow(agent, game.whole, np.arange(game.length), batch_size=1)
    shape = game.length, NUM_ACTIONS
    columns: dict[str, np.ndarray] = defaultdict(lambda: np.full(shape, np.nan))
    best, values = np.empty(shape, bool), np.full(game.length, np.nan)
    lines: list[list[int]] = []
    trees: list[str] = []
    with progress_bar("Asking the agent", game.length, "step") as bar:
        for steps, _, decision in decisions:
            best[steps] = decision.probabilities == decision.probabilities.max(1, keepdims=True)
            for name, numbers in _columns_of(decision).items():
                columns[name][steps] = numbers
            if decision.search is not None:
                values[steps] = decision.search.root_values
            lines += [[]] * len(steps) if decision.search is None else decision.search.lines
            trees += [] if decision.tree is None else _pack_trees(decision.tree)
            bar.update(len(steps))

    name, columns = agent.name[:_MAX_NAME], dict(columns)
    if agent.world_model is not None and tree_size(agent) == 1:
        note = "With no simulations, it plays the action with the highest prior."
        return Opinion(name, best, {"prior": columns["prior"]}, values, "Value", notes=[note])
    if "probability" in columns and len(columns) > 1 and (columns["probability"].max(1) == 1).all():
        del columns["probability"]  # They only repeat its choice.
    opinion = Opinion(name, best, columns, trees=trees, notes=_notes(agent, columns, game))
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

        choices, columns = rows["search_path"][:, 0], {"visits": rows["visit_counts"]}
        lines = [path[path >= 0].tolist() for path in rows["search_path"]]
        best = choices[:, None] == np.arange(NUM_ACTIONS)
        self._opinion = Opinion("", best, columns, rows["root_value"], lines=lines)
        self.marks["strayed"] = np.flatnonzero(choices != game.actions).tolist()
        try:
            self._player = player_of(game.whole)
        except DataError:
            self.notes.append(
                f"The recorded search has no priors or trees: {why_no_weights(game.whole)}. "
                "To see an agent's search of these steps, use --agent."
            )
            return
        roots = searches(self._player.with_simulations(0), game.cropped)
        priors = np.concatenate([_columns_of(found.decision)["prior"] for found in roots])
        self._opinion.columns = {"prior": priors} | columns
        self._opinion.notes = _notes(self._player, columns, game)
        self.marks["overruled"] = np.flatnonzero(priors.argmax(1) != choices).tolist()

    def contents(self) -> dict[str, Any] | None:
        return self._opinion.contents() if self._opinion else None

    def contents_with_trees(self, first: np.ndarray, room: int) -> dict[str, Any] | None:
        """With the trees that fit into `room` bytes, those of the steps `first` before others."""
        opinion, player, game = self._opinion, self._player, self._game
        if opinion is None or player is None:
            return self.contents()
        nodes = tree_size(player)
        room -= len("null,") * game.length  # The Q-values of steps without a tree.
        count = max(0, min(MAX_NODES // nodes, room // _tree_bytes(nodes - 1)))
        marked = [np.array(self.marks[name], int) for name in ("overruled", "strayed")]
        chosen = choose_steps([first, *marked], game.length, count)
        trees: dict[int, str] = {}
        if count:
            opinion.columns["q"] = np.full((game.length, NUM_ACTIONS), np.nan)
        for steps, _, decision in searches(player, game.cropped, chosen):
            assert decision.tree is not None
            trees.update(zip(steps.tolist(), _pack_trees(decision.tree), strict=True))
            opinion.columns["q"][steps] = decision.q_values
        return opinion.contents() | {"trees": trees}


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
