"""What a game's page shows: its rows, and what its player and another agent make of each step."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pong_mcts.analysis.searches import player_of, why_no_weights
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.game import Game, ReplayedGame
from pong_mcts.dataset.write.card import hidden_state_picture
from pong_mcts.errors import DataError
from pong_mcts.game.agent import Agent, Decision, RecordedFrames, follow, tree_size
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.progress import PATIENCE, progress_bar
from pong_mcts.search.mcts import Tree, edges, root_visits
from pong_mcts.spec import AGENTS, COURT, MAX_STEPS, NUM_ACTIONS, POLICY_FILES

SHEET = 100  # Pictures in one sprite sheet, which compresses better than separate files.
MAX_HIDDEN_STATES = 4_000
_NUMBERS = "action", "reward", "terminated", "root_value", "visit_counts"


class ShownGame:
    """A game up to its first 27,000 steps.

    Attributes:
        rows: Those of its numeric columns that are known, each `[T, ...]`.
        lines: Each step's principal variation, if it was searched.
        hidden_pictures, stride: A picture of every `stride`-th hidden state, if it has them.
        cropped: The frames that our networks read. All of a long game's whole ones take 750 MB.
    """

    def __init__(self, whole: Game, max_bytes: int) -> None:
        if whole.log is not None and "reward" not in whole.columns:  # As in OpenDILab's layout.
            columns = *whole.columns, "reward", "terminated"
            whole = ReplayedGame.of(whole.log, columns, config=whole.config, source=whole.source)
        self.whole, self.length = whole, min(whole.length, MAX_STEPS)
        self.stride = math.ceil(self.length / MAX_HIDDEN_STATES)
        self.lines: list[list[int]] = []
        self.hidden_pictures: list[np.ndarray] = []
        self._sheets: list[str] = []
        numbers: dict[str, list[np.ndarray]] = {n: [] for n in _NUMBERS if n in whole.columns}
        others = [n for n in ("observation", "search_path", "hidden_state") if n in whole.columns]
        # In one pass, because each may replay the game.
        chunks, cropped = whole.chunks([*numbers, *others], SHEET, np.arange(self.length)), []
        for first, chunk in zip(range(0, self.length, SHEET), chunks, strict=True):
            cropped.append(chunk["observation"][COURT].copy())
            self._sheets.append(_sheet(chunk["observation"]))
            if sum(map(len, self._sheets)) > max_bytes:
                raise DataError(
                    f"The first {sum(map(len, cropped)):,} frames of game {whole.id} already "
                    "fill the page, whose limit is 15 MB. View a shorter game."
                )
            for name, parts in numbers.items():
                parts.append(chunk[name])
            self.lines += [path[path >= 0].tolist() for path in chunk.get("search_path", [])]
            states = chunk.get("hidden_state", np.empty(0))[-first % self.stride :: self.stride]
            # 16 greys compress well.
            self.hidden_pictures += [hidden_state_picture(state) // 16 * 17 for state in states]
        self.rows = {name: np.concatenate(parts) for name, parts in numbers.items()}
        self.actions: np.ndarray = self.rows["action"]
        self.rewards: np.ndarray = self.rows.get("reward", np.zeros(self.length))
        self.cropped = RecordedFrames(np.concatenate(cropped))

    def contents(self) -> dict[str, Any]:
        """Its part of the page's data."""
        game, log = self.whole, self.whole.log
        name = "The bundled release" if game.source is None else Path(game.source.name).name
        data: dict[str, Any] = {
            "title": f"{name}: {game.config}/{game.split}, game {game.id}, {_who_played(game)}",
            "frames": self._sheets,
            "actions": self.actions.tolist(),
            "marks": {},
            "notes": [],
        }
        if "reward" in self.rows:
            data["rewards"] = thousandths(self.rewards)
            data["terminated"] = bool(self.rows.get("terminated", [False])[-1])
            data["marks"]["points"] = np.flatnonzero(self.rewards).tolist()
            data["marks"]["lost"] = np.flatnonzero(self.rewards < 0).tolist()
        if game.final_frame is not None:
            data["finalFrame"] = _sheet([game.final_frame])
        if log is not None and log.search is None:
            data["behaviour"] = thousandths(np.exp(log.behaviour_logprobs))
        if game.length > self.length:
            data["notes"].append(
                f"The page shows the first {self.length:,} of {game.length:,} steps."
            )
        return data


def _who_played(game: Game) -> str:
    if (log := game.log) is None:
        return "imported"
    if log.created_at_steps is not None:
        return "played by self-taught while it learned"
    if not log.agent:
        is_uniform = np.allclose(np.exp(log.behaviour_logprobs), 1 / NUM_ACTIONS, atol=1e-3)
        return "played at random" if is_uniform else "played by a user's own policy"
    for name, path in (AGENTS | POLICY_FILES).items():
        if sha256_file(path) == log.agent:
            return f"played by {name}"
    return "played by a trained run"


def hidden_states(game: ShownGame, room: int) -> dict[str, Any]:
    """Pictures of every `stride`-th hidden state in `room` bytes, or why there are none."""
    if "hidden_state" not in game.whole.columns:
        return {"missing": _why_no_hidden_states(game.whole)}
    pictures, stride = game.hidden_pictures, game.stride
    while True:
        sheets = [_sheet(pictures[i : i + SHEET]) for i in range(0, len(pictures), SHEET)]
        if sum(map(len, sheets)) <= room:
            return {"sheets": sheets, "stride": stride}
        if len(pictures) == 1:
            return {"missing": "The page has no room left for this game's hidden states."}
        pictures, stride = pictures[::2], 2 * stride


def _why_no_hidden_states(game: Game) -> str:
    log = game.log
    if log is None:
        configs = game.source.manifest["configs"] if game.source else {}
        if not any("hidden_state" in config["columns"] for config in configs.values()):
            return "This data was imported from a file that had no hidden states."
    elif log.search is None:
        return "This game has no hidden states, because its player had no world model."
    elif log.created_at_steps is not None:
        return "This game has no hidden states, because its player's weights changed as it learned."
    elif not log.agent:
        return "This game has no hidden states, because the dataset does not keep its player."
    games = "default" if log is None else log.plan.config
    missing = f"The config {game.config} leaves out the hidden states"
    if games in CONFIGS and games != game.config and "hidden_state" in CONFIGS[games].columns:
        return f"{missing}. The config {games} has them: view it with --config {games}."
    return f"{missing}, to stay small."


def thousandths(values: np.ndarray) -> list[Any]:
    """Whole numbers, which are short in JSON. A missing number, or row, becomes `None`."""
    known = np.isfinite(values)
    scaled = np.rint(1000 * np.where(known, values, 0).astype(np.float64).clip(-1e12, 1e12))
    numbers = np.where(known, scaled.astype(np.int64).astype(object), np.array(None)).tolist()
    if values.ndim == 1:
        return numbers
    return [
        row if any_known else None for row, any_known in zip(numbers, known.any(1), strict=True)
    ]


def _sheet(pictures: Sequence[np.ndarray] | np.ndarray) -> str:
    buffer = io.BytesIO()
    # Lossless WebP takes 40% of PNG's room for frames. `method` and `quality` set only its effort.
    image = Image.fromarray(np.concatenate(pictures))
    image.save(buffer, "WEBP", lossless=True, method=1, quality=30)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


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
        rule, decisions = agent.world_model.config.search, follow(agent, game.cropped, wanted)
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
