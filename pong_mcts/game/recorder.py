"""One game under way, and what its player reports along it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pong_mcts.errors import DataError
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import GameLog, Plan, SearchRecord
from pong_mcts.ops.png import encode_png
from pong_mcts.spec import FRAME_STACK, MAX_STEPS, NUM_ACTIONS

if TYPE_CHECKING:
    from pong_mcts.search.mcts import SearchResult


class Recorder:
    """A game that draws its actions from its plan's seed, and becomes a `GameLog`.

    Attributes:
        frames: The last four observations, oldest first.
        memory: For its player to keep.
        chances: The probability with which each action was drawn.
    """

    def __init__(self, plan: Plan, max_steps: int = MAX_STEPS) -> None:
        self.plan, self.game = plan, Pong(plan.start, max_steps=max_steps)
        self.frames = [self.game.observation()] * FRAME_STACK
        self.memory: Any = None
        self.chances: list[float] = []
        self._rng = np.random.default_rng(plan.start.seed)
        self._score = 0.0
        self._actions: list[int] = []
        self._verdicts: list[tuple[np.ndarray, float, list[int]]] = []

    @classmethod
    def resume(cls, log: GameLog, max_steps: int = MAX_STEPS) -> "Recorder":
        """The recorder that gave `log` of a game that was not over."""
        recorder = cls(log.plan, max_steps)
        recorder._rng.random(len(log))
        for action in log.actions.tolist():
            recorder._take(action)
        if recorder.game.checksum != log.checksum:
            raise DataError(f"Game {log.plan.episode_id} does not replay on this emulator.")
        recorder.chances = np.exp(log.behaviour_logprobs, dtype=np.float64).tolist()
        if found := log.search:
            lines = np.split(found.path_actions, found.path_lengths.cumsum()[:-1])
            verdicts = found.visit_counts, found.root_values, [line.tolist() for line in lines]
            recorder._verdicts = list(zip(*verdicts, strict=True))
        return recorder

    def advance(
        self, wanted: np.ndarray, found: "SearchResult | None", row: int, stated: bool = True
    ) -> tuple[int, float]:
        """Draw an action and take it. Returns it, and its reward.

        Args:
            wanted: `[A]` probabilities, before the plan's noise.
            found, row: The search, and this game's place in it.
            stated: Whether those are the player's true probabilities.
        """
        epsilon, wanted = self.plan.epsilon, wanted.astype(np.float64)
        chances = (1 - epsilon) * wanted / wanted.sum() + epsilon / NUM_ACTIONS
        cumulative = chances.cumsum()
        action = int(cumulative.searchsorted(self._rng.random() * cumulative[-1], side="right"))
        self.chances.append(chances[action] if stated else np.nan)
        if found:
            verdict = found.visit_counts[row], found.root_values[row], found.lines[row]
            self._verdicts.append(verdict)
        return action, self._take(action)

    def _take(self, action: int) -> float:
        self._actions.append(action)
        self._score += (reward := self.game.step(action).reward)
        self.frames = [*self.frames[1:], self.game.observation()]
        return reward

    def log(self, agent: str = "") -> GameLog:
        """`agent` is the hash of the weights that played."""
        search = None
        if self._verdicts:
            counts, values, lines = zip(*self._verdicts, strict=True)
            search = SearchRecord(
                visit_counts=np.array(counts, np.uint16),
                root_values=np.array(values, np.float16),
                path_lengths=np.array([len(line) for line in lines], np.uint16),
                path_actions=np.array([action for line in lines for action in line], np.uint8),
            )
        return GameLog(
            plan=self.plan,
            actions=np.array(self._actions, np.uint8),
            behaviour_logprobs=np.log(self.chances).astype(np.float32),
            score=self._score,
            checksum=self.game.checksum,
            final_frame=encode_png(self.frames[-1]),
            agent=agent,
            search=search,
        )
