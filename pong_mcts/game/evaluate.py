"""Scoring an agent, or a user's function, on real Pong."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.log import GameLog, Plan
from pong_mcts.game.play import Agent, Decision, draw_starts, in_blocks, play
from pong_mcts.spec import FRAME_STACK, MAX_NOOPS, MAX_STEPS, NUM_ACTIONS


@dataclass(frozen=True)
class Evaluation:
    """The scores of some games. Fields can also be read by name: `result["mean_return"]`."""

    mean_return: float
    standard_error: float | None  # of the mean; None for one game
    returns: list[float]
    lengths: list[int]
    protocol: str
    seed: int
    logs: list[GameLog] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the logs, ready for JSON."""
        return {name: value for name, value in vars(self).items() if name != "logs"}

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]


class _FunctionAgent:
    def __init__(self, function: Callable[[np.ndarray], Any], frame_stack: int | None) -> None:
        if frame_stack is not None:
            check_count("frame_stack", frame_stack, 1, FRAME_STACK)
        self._function = function
        self._frames = -1 if frame_stack is None else slice(-frame_stack, None)

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        answer = self._function(stacks[0, self._frames])
        try:
            action = operator.index(answer)
        except TypeError:
            action = -1
        if not 0 <= action < NUM_ACTIONS:
            raise UsageError(
                f"The function returned {answer!r}; an action is a whole number from 0 to 5."
            )
        return Decision(np.eye(NUM_ACTIONS)[[action]])


def evaluate(
    agent: Agent | Callable[[np.ndarray], Any],
    episodes: int = MAX_NOOPS,
    protocol: str = "v4",
    seed: int = 0,
    *,
    frame_stack: int | None = None,
    max_steps: int = MAX_STEPS,
    workers: int = 1,
) -> Evaluation:
    """Play whole games and return their scores. The same arguments give the same games.

    Args:
        agent: From `load_agent`; or a function from one observation, uint8 `[96, 96, 3]`, to an
            action. A function plays one game at a time in this process, so it may keep state;
            its `reset()`, if it has one, is called before each game.
        episodes: 30 games use each of `v4`'s starts once.
        frame_stack: Give a function the last 1 to 4 frames, `[frame_stack, 96, 96, 3]`.
        workers: Processes for an agent's games.
    """
    starts = draw_starts(episodes, protocol, seed, "evaluate")
    plans = [Plan(i, start) for i, start in enumerate(starts)]
    logs: list[GameLog] = []
    if isinstance(agent, Agent):
        for block in play(agent, in_blocks(plans), workers, max_steps):
            logs += block
    elif callable(agent):
        reset = getattr(agent, "reset", lambda: None)
        reset()
        for block in play(_FunctionAgent(agent, frame_stack), [[p] for p in plans], 1, max_steps):
            logs += block
            if len(logs) < episodes:
                reset()
    else:
        raise UsageError(f"Cannot play {agent!r}. Pass `load_agent(...)` or a function.")

    logs.sort(key=lambda log: log.plan.episode_id)
    returns = [log.score for log in logs]
    error = float(np.std(returns, ddof=1) / episodes**0.5) if episodes > 1 else None
    lengths = [len(log) for log in logs]
    return Evaluation(float(np.mean(returns)), error, returns, lengths, protocol, seed, logs)
