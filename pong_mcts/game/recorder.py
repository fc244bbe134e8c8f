"""Recording a game in progress: its actions, their probabilities and the search results."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import GameLog, Plan, SearchRecord
from pong_mcts.ops.png import encode_png
from pong_mcts.spec import FRAME_STACK, MAX_STEPS, NUM_ACTIONS

if TYPE_CHECKING:
    from pong_mcts.search.mcts import SearchResult


def sample_action(probabilities: np.ndarray, rng: np.random.Generator) -> int:
    """Sample from `[A]` probabilities. It takes exactly one number from `rng`."""
    cumulative = probabilities.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))


def search_row(search: "SearchResult", row: int) -> tuple[np.ndarray, float, list[int]]:
    """One game's visit counts, root value and principal variation, from a batch of searches."""
    shape = getattr(getattr(search, "visit_counts", None), "shape", None)
    if shape is None or shape[1:] != (NUM_ACTIONS,) or row >= shape[0]:
        found = type(search).__name__ if shape is None else f"visit counts of shape {list(shape)}"
        raise UsageError(
            f"A `Decision`'s search must be the result of `mcts`, with a row for each game and "
            f"Pong's {NUM_ACTIONS} actions. Got {found}."
        )
    return search.visit_counts[row], search.root_values[row], search.lines[row]


class Recorder:
    """A game in progress. It samples actions with its plan's seed, and produces a `GameLog`.

    Attributes:
        frames: The last four observations, oldest first.
        memory: The agent's recurrent state for this game.
        behaviour_probs: The behaviour probability of each action so far.
    """

    def __init__(self, plan: Plan, max_steps: int = MAX_STEPS) -> None:
        self.plan, self.game = plan, Pong(plan.start, max_steps=max_steps)
        self.frames = [self.game.observation()] * FRAME_STACK
        self.memory: Any = None
        self.behaviour_probs: list[float] = []
        self._rng = np.random.default_rng(plan.start.seed)
        self._score = 0.0
        self._actions: list[int] = []
        self._searches: list[tuple[np.ndarray, float, list[int]]] = []

    @classmethod
    def resume(cls, log: GameLog, max_steps: int = MAX_STEPS) -> "Recorder":
        """Continue an unfinished game from its log."""
        recorder = cls(log.plan, max_steps)
        recorder._rng.random(len(log))
        for action in log.actions.tolist():
            recorder._take(action)
        if recorder.game.checksum != log.checksum:
            raise DataError(f"Game {log.plan.episode_id} does not replay on this emulator.")
        recorder.behaviour_probs = np.exp(log.behaviour_logprobs, dtype=np.float64).tolist()
        if search := log.search:
            paths = np.split(search.path_actions, search.path_lengths.cumsum()[:-1])
            columns = search.visit_counts, search.root_values, [path.tolist() for path in paths]
            recorder._searches = list(zip(*columns, strict=True))
        return recorder

    def advance(
        self, policy: np.ndarray, search: "SearchResult | None", row: int, stated: bool = True
    ) -> tuple[int, float]:
        """Sample an action and take it. Returns the action and its reward.

        Args:
            policy: `[A]` probabilities, before the plan's epsilon-greedy noise.
            search, row: A batch of search results, and this game's index in it.
            stated: Whether `policy` holds the agent's true probabilities.
        """
        epsilon, policy = self.plan.epsilon, policy.astype(np.float64)
        probabilities = (1 - epsilon) * policy / policy.sum() + epsilon / NUM_ACTIONS
        action = sample_action(probabilities, self._rng)
        self.behaviour_probs.append(probabilities[action] if stated else np.nan)
        if search is not None:
            self._searches.append(search_row(search, row))
        return action, self._take(action)

    def _take(self, action: int) -> float:
        self._actions.append(action)
        self._score += (reward := self.game.step(action).reward)
        self.frames = [*self.frames[1:], self.game.observation()]
        return reward

    def log(self, agent: str = "") -> GameLog:
        """The log of the game so far. `agent` is the hash of the weights that played it."""
        search = None
        if self._searches:
            counts, values, paths = zip(*self._searches, strict=True)
            search = SearchRecord(
                visit_counts=np.array(counts, np.uint16),
                root_values=np.array(values, np.float16),
                path_lengths=np.array([len(path) for path in paths], np.uint16),
                path_actions=np.array([action for path in paths for action in path], np.uint8),
            )
        return GameLog(
            plan=self.plan,
            actions=np.array(self._actions, np.uint8),
            behaviour_logprobs=np.log(self.behaviour_probs).astype(np.float32),
            score=self._score,
            checksum=self.game.checksum,
            final_frame=encode_png(self.frames[-1]),
            agent=agent,
            search=search,
        )
