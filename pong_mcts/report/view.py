"""`view`: one game as a self-contained HTML page, and where an agent disagrees with it."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.dataset.games import open_games
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.agent import Agent, tree_size
from pong_mcts.report.view_contents import (
    SHEET,
    Opinion,
    RecordedSearch,
    ShownGame,
    hidden_states,
    opinion_of,
)
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath, check_new_file, new_file
from pong_mcts.spec import ACTION_NAMES, ASSETS, MAX_STEPS

MAX_SIMULATIONS = 10_000_000  # An agent's, over all steps of the game. They take several minutes.
MAX_BYTES = 15_000_000
_SPARE_BYTES = 10_000  # For the notes that say what was left out to fit.
_SCRIPTS = "common", "address", "timeline", "panels", "tree", "rallies", "player"

# What each action does to the paddle. FIRE matters only at the moment of a hit.
PADDLE_MOVES = "stay", "stay", "up", "down", "up", "down"
LOOKBACK = 30  # Steps. The ball takes about this long to cross the court at its slowest.
# Steps until an action shows fully in the paddle's position. Any later, it cannot save a point.
_DELAY = 2
_STRONG_Q_GAP, _STRONG_PROBABILITY = 0.05, 0.1
_SAME_MOVE = np.array([[a == b for a in PADDLE_MOVES] for b in PADDLE_MOVES])


def view(
    source: StrPath | None = None,
    out: StrPath | None = None,
    *,
    episode: int | None = None,
    config: str | None = None,
    agent: AnyPolicy | None = None,
    method: type | None = None,
    simulations: int | None = None,
    temperature: float | None = None,
    frame_stack: int | None = None,
) -> dict[str, Any]:
    """Write a game's page to the new file `out`, or to `game-ID.html` if that is left out.

    The result has the `page`'s path, its size in `bytes` and the `episode_id`. With an agent, it
    also has the number of `steps`, the number of `disagreements` (steps at which the agent would
    have moved the paddle differently), and an entry for each of the `lost_points`. Hidden
    states and trees are thinned to keep the page under 15 MB.

    Args:
        episode: The game's id. By default, the config's first game.
        config: By default, the dataset's default config.
        agent: Anything that `evaluate` takes. It never takes over: it is shown the recorded frames,
            actions and rewards, and the page puts its probabilities, Q-values or search beside each
            recorded action. For the Q-values of `cql` or `iql`, give the run's folder, and not its
            model file.
        method, simulations, temperature, frame_stack: For `agent`, as in `load_agent`.
    """
    options: dict[str, Any] = {"method": method, "simulations": simulations}
    options |= {"temperature": temperature, "frame_stack": frame_stack}
    for name, value in options.items():
        if agent is None and value is not None:
            raise UsageError(f"`{name}` is a setting of the agent. Give `agent` too, or omit it.")
    explained = None if agent is None else open_agent(agent, critic=True, **options)

    games = open_games(source, config=config, all_splits=True)
    if episode is not None and episode not in games.ids:
        raise UsageError(
            f"The config {games.config} has no game {episode!r}. Its ids run from "
            f"{min(games.ids)} to {max(games.ids)}; another config is chosen with --config."
        )
    game = games[0] if episode is None else games.get(episode)
    out = Path(f"game-{game.id}.html" if out is None else out).expanduser()
    check_new_file(out)
    steps, simulations = min(game.length, MAX_STEPS), tree_size(explained) - 1 if explained else 0
    if steps * simulations > MAX_SIMULATIONS:
        raise UsageError(
            f"{simulations:,} simulations at each of {steps:,} steps exceed the limit of "
            f"{MAX_SIMULATIONS:,} for one page. Use at most {MAX_SIMULATIONS // steps:,}."
        )

    page, findings = _build(ShownGame(game, MAX_BYTES), explained)
    with new_file(out) as file:
        file.write(page)
    return {"page": str(out), "episode_id": game.id, "bytes": len(page)} | findings


def _build(game: ShownGame, agent: Agent | None) -> tuple[bytes, dict[str, Any]]:
    """The page, and what was found about the agent."""
    recorded = RecordedSearch(game)
    data = game.contents()
    data |= {"actionNames": ACTION_NAMES, "moves": PADDLE_MOVES, "sheet": SHEET}
    data["marks"] |= recorded.marks
    data["notes"] += recorded.notes
    data["recorded"], findings = recorded.contents(), {}
    if agent:
        opinion = opinion_of(agent, game)
        differences = Disagreements(game, opinion)
        data["marks"] |= differences.marks()
        data |= {"agent": opinion.contents(), "lostPoints": differences.lost_points}
        findings = {"agent": opinion.name} | differences.summary()

    # Every step keeps its frame and its numbers. Hidden states and trees share the room left.
    data["hidden"] = hidden_states(game, _room(data) // 2)
    points = np.flatnonzero(game.rewards)
    first = [points, np.array([step for steps in _approaches(game) for step in steps], int)]
    agents_share = min(opinion.tree_bytes(), _room(data) // 2) if agent else 0
    data["recorded"] = recorded.contents_with_trees(first, _room(data) - agents_share)
    if agent:
        wanted = [*first, np.flatnonzero(differences.in_movement)]
        data["agent"] |= opinion.tree_contents(wanted, _room(data))
    return _page(data), findings


def _room(data: dict[str, Any]) -> int:
    return max(0, MAX_BYTES - len(_page(data)) - _SPARE_BYTES)


def _page(data: dict[str, Any]) -> bytes:
    def read(name: str) -> str:
        return (ASSETS / name).read_text(encoding="utf-8")

    script = "\n".join(read(f"view.{name}.js") for name in _SCRIPTS)
    page = read("view.html").replace("{{style}}", read("view.css")).replace("{{script}}", script)
    # Without "<", no text in the data can close the element that holds it.
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    encoded = page.replace("{{data}}", text).encode()
    if len(encoded) > MAX_BYTES:
        raise DataError(
            f"The page would take {len(encoded) / 1e6:.1f} MB, and the limit is 15 MB. "
            "View a shorter game."
        )
    return encoded


class Disagreements:
    """A comparison of an agent's choices with the recorded actions.

    If several actions tie for its choice, it agrees with each of them.

    Attributes:
        in_action: bool `[T]`, where it would have sent another action.
        in_movement: bool `[T]`, where it would have moved the paddle differently.
        strong: bool `[T]`, those of them where it also rates the recorded move as clearly worse.
        lost_points: For each one, its `step`, the `first` step that leads up to it, and the `key`
            step among those, which is `None` if the agent disagrees with none of them in time.
    """

    def __init__(self, game: ShownGame, opinion: Opinion) -> None:
        self._game, self._opinion = game, opinion
        self.in_action = ~opinion.best[np.arange(game.length), game.actions]
        self.in_movement = ~(opinion.best & _SAME_MOVE[game.actions]).any(1)
        self.strong = self.in_movement & _rated_low(opinion, _SAME_MOVE[game.actions])
        self.lost_points: list[dict[str, Any]] = [
            {"step": steps[-1], "first": steps[0], "key": self._key_step(steps)}
            for steps in _approaches(game)
        ]

    def _key_step(self, steps: range) -> int | None:
        """The disagreement that most likely cost the point.

        It is the one after which the agent's value falls the most. If the agent has no values, it
        is the first of the longest unbroken run of disagreements.
        """
        found = np.array([step for step in steps[:-_DELAY] if self.in_movement[step]], int)
        values = self._opinion.values
        if values is not None and len(found) and np.isfinite(values[steps]).all():
            return int(found[(values[found] - values[found + _DELAY]).argmax()])
        runs = np.split(found, np.flatnonzero(np.diff(found) > 1) + 1)
        return int(max(reversed(runs), key=len)[0]) if len(found) else None

    def marks(self) -> dict[str, list[int]]:
        """The steps that the page jumps to."""
        marks = {
            "disagreements": np.flatnonzero(self.in_movement).tolist(),
            "strong": np.flatnonzero(self.strong).tolist(),
            "otherActions": np.flatnonzero(self.in_action).tolist(),
        }
        if "reward" in self._game.rows:
            marks["key"] = [point["key"] for point in self.lost_points if point["key"] is not None]
        return marks

    def summary(self) -> dict[str, Any]:
        """What `view` returns of them."""
        points = []
        for point in self.lost_points:
            recorded = chosen = None
            if (key := point["key"]) is not None:
                recorded = ACTION_NAMES[self._game.actions[key]]
                chosen = ACTION_NAMES[self._opinion.best[key].argmax()]
            actions = {"recorded_action": recorded, "agent_action": chosen}
            points.append({"step": point["step"], "key_step": key} | actions)
        count = int(self.in_movement.sum())
        return {"steps": self._game.length, "disagreements": count, "lost_points": points}


def _rated_low(opinion: Opinion, actions: np.ndarray) -> np.ndarray:
    """bool `[T]`: whether the agent finds all of `actions`, bool `[T, A]`, clearly worse."""
    columns = opinion.columns
    q = columns.get("q", columns.get("advantage"))
    if q is not None and "probability" not in columns:
        q = np.nan_to_num(q, nan=-1e9)  # The search did not find that action worth a visit.
        chosen, given = (np.where(some, q, -np.inf).max(1) for some in (opinion.best, actions))
        return chosen - given > _STRONG_Q_GAP
    weights = columns.get("probability", columns.get("visits", columns.get("prior", opinion.best)))
    return (weights * actions).sum(1) < _STRONG_PROBABILITY * weights.sum(1)


def _approaches(game: ShownGame) -> list[range]:
    """For each lost point, the last `LOOKBACK` steps of its rally, the point's own included."""
    points = np.flatnonzero(game.rewards).tolist()
    return [
        range(max(previous, point - LOOKBACK) + 1, point + 1)
        for previous, point in zip([-1, *points], points, strict=False)
        if game.rewards[point] < 0
    ]
