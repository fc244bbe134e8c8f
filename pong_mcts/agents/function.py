"""A user's function as an agent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.play import Choice, Decision, as_array, hook_of
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS


def keeps_state(policy: object) -> bool:
    return (hook_of(policy, "reset", 0) or hook_of(policy, "observe", 2)) is not None


class FunctionAgent:
    """Plays a function from an observation to an action, or to the six actions' probabilities.

    Its `reset()` is called before each game, and its `observe(action, reward)` after each step, if
    it has them. With `batched` all three serve a block of games, and take or give a row a game.
    If it has either, a finished game keeps its row to the block's end, with no reward.
    """

    def __init__(
        self, function: Callable[[np.ndarray], Any], frame_stack: int | None, batched: bool
    ) -> None:
        if frame_stack is not None:
            check_count("frame_stack", frame_stack, 1, FRAME_STACK)
        self.function, self.batched = function, batched
        self._reset, self._observe = hook_of(function, "reset", 0), hook_of(function, "observe", 2)
        self._frames = -1 if frame_stack is None else slice(-frame_stack, None)

    def block_size(self, asked: int | None) -> int | None:
        if not self.batched and asked not in (None, 1):
            raise UsageError("This function plays one game at a time. Leave out `block_size`.")
        return asked if self.batched else 1

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        observations = np.ascontiguousarray(stacks[:, self._frames])
        if memories[0] is None:
            if self._reset is not None:
                self._reset()
            memories, self._shown = range(len(stacks)), observations.copy()
        self._live = np.array(memories)
        try:
            if not self.batched or (self._reset is None and self._observe is None):
                return self._decide(observations)._replace(memories=memories)
            self._shown[self._live] = observations
            decision = self._decide(self._shown.copy())
            return type(decision)(decision.probabilities[self._live], memories)
        except StopIteration as error:  # A loop above this would take it for its own end.
            raise UsageError(
                "The function raised StopIteration in the middle of a game."
            ) from error

    def _decide(self, observations: np.ndarray) -> Decision:
        return self._read(
            self.function(observations if self.batched else observations[0]), len(observations)
        )

    def _read(self, answer: Any, games: int) -> Decision:
        found = as_array(answer)
        if found.dtype.kind in "biu" and found.size == games and (found.ndim or not self.batched):
            if ((found >= 0) & (found < NUM_ACTIONS)).all():
                return Choice(np.eye(NUM_ACTIONS)[found.ravel().astype(int)])
        elif found.shape[-1:] == (NUM_ACTIONS,) and found.size == games * NUM_ACTIONS:
            found = found.reshape(games, NUM_ACTIONS).astype(np.float64)
            if (found >= 0).all() and (abs(found.sum(axis=1) - 1) < 1e-3).all():
                return Decision(found)
        each = f", for each of {games} games" if self.batched else ""
        raise UsageError(
            f"The function returned {' '.join(repr(answer).split()):.200}. It must give a whole "
            f"number from 0 to 5, or six probabilities that sum to 1{each}."
        )

    def observe(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        if self._observe is not None:
            if self.batched:
                taken, won = np.zeros(len(self._shown), int), np.zeros(len(self._shown))
                taken[self._live], won[self._live] = actions, rewards
                self._observe(taken, won)
            else:
                self._observe(actions.item(), rewards.item())
