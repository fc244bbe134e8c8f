"""Monte Carlo rollouts in the emulator, from a step of a logged game to the next point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pong_mcts.game.agent import Agent, decide
from pong_mcts.game.emulator import Pong, Snapshot
from pong_mcts.game.play import sample_action
from pong_mcts.game.replay import Trajectory, seek
from pong_mcts.spec import FRAME_STACK, MAX_SEED, NUM_ACTIONS


class RolloutJob(NamedTuple):
    """Some of one row's rollouts. Each number in `rollouts` is played once for each action."""

    row: int  # The row's place in the caller's results.
    trajectory: Trajectory
    step: int
    rollouts: range


@dataclass
class _Rollout:
    """One rollout in progress."""

    first_action: int
    state: Snapshot
    frames: list[np.ndarray]
    rng: np.random.Generator
    memory: Any = None
    discounted_return: float = 0.0


class RolloutPlayer:
    """Plays jobs' rollouts side by side. They take turns on one emulator, by its snapshots.

    Args:
        max_steps: A rollout with no point after this many steps returns 0.
    """

    def __init__(self, agent: Agent, discount: float, seed: int, max_steps: int) -> None:
        self._agent, self._discount, self._seed = agent, discount, seed
        self._max_steps = max_steps

    def __call__(self, job: RolloutJob) -> tuple[RolloutJob, np.ndarray]:
        """The job, and its returns `[A, len(job.rollouts)]`."""
        game = Pong(job.trajectory.start, max_steps=job.step + self._max_steps)
        frames = seek(game, job.trajectory, job.step, FRAME_STACK)
        root, rollouts = game.snapshot(pixels=False), []
        for number in job.rollouts:
            for action in range(NUM_ACTIONS):
                # Common random numbers: the stream does not depend on the first action.
                rng = np.random.default_rng(
                    [self._seed, job.trajectory.episode_id, job.step, number]
                )
                game.rewind(root, seed=int(rng.integers(MAX_SEED)))
                rollouts.append(_Rollout(action, game.snapshot(pixels=False), frames, rng))
        size = len(rollouts) if self._agent.batched else 1
        for first in range(0, len(rollouts), size):
            self._play(game, rollouts[first : first + size])
        returns = np.array([rollout.discounted_return for rollout in rollouts])
        return job, returns.reshape(-1, NUM_ACTIONS).T

    def _play(self, game: Pong, live: Sequence[_Rollout]) -> None:
        for t in range(self._max_steps):
            # The agent also sees the first step, whose action is forced, to start its memory.
            stacks = np.array([rollout.frames for rollout in live])
            decision = decide(self._agent, stacks, [rollout.memory for rollout in live])
            actions, rewards = np.zeros(len(live), int), np.zeros(len(live))
            for row, rollout in enumerate(live):
                sampled = sample_action(decision.probabilities[row], rollout.rng)
                actions[row] = action = sampled if t else rollout.first_action
                game.rewind(rollout.state)
                rewards[row] = game.step(action).reward
                rollout.discounted_return += self._discount**t * rewards[row]
                rollout.state = game.snapshot(pixels=False)
                rollout.frames = [*rollout.frames[1:], game.observation()]
                if decision.memories is not None:
                    rollout.memory = decision.memories[row]
            self._agent.observe(actions, rewards)
            live = [rollout for row, rollout in enumerate(live) if not rewards[row]]
            if not live:
                return
