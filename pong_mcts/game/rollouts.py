"""Monte Carlo rollouts in the emulator, from a step of a logged game to the next point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pong_mcts.game.agent import Agent, decide, playing
from pong_mcts.game.emulator import Pong, Snapshot
from pong_mcts.game.play import sample_action
from pong_mcts.game.replay import Trajectory, seek
from pong_mcts.spec import FRAME_STACK, MAX_SEED, MAX_STEPS


class Branch(NamedTuple):
    """A step of a game, from which each of `actions` is rolled out with the same random draws."""

    trajectory: Trajectory
    step: int
    number: int  # Which of that step's rollouts it is.
    actions: list[int]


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
    """Plays rollouts side by side. They take turns on one emulator, by its snapshots.

    Args:
        max_steps: A rollout with no point after this many steps returns 0.
    """

    def __init__(self, agent: Agent, discount: float, seed: int, max_steps: int) -> None:
        self._agent, self._discount, self._seed = agent, discount, seed
        self._max_steps = max_steps

    def __call__(self, job: tuple[int, Sequence[Branch]]) -> tuple[int, list[list[float]]]:
        """From a job's id and its branches, the id and the return of each action of each branch."""
        job_id, branches = job
        game = Pong(branches[0].trajectory.start, max_steps=2 * MAX_STEPS)
        rollouts, place = [], None
        for trajectory, step, number, actions in branches:
            if place != (trajectory, step):
                place, frames = (trajectory, step), seek(game, trajectory, step, FRAME_STACK)
                root = game.snapshot(pixels=False)
            for action in actions:
                # Common random numbers: the stream does not depend on the first action.
                rng = np.random.default_rng([self._seed, trajectory.episode_id, step, number])
                game.rewind(root, seed=int(rng.integers(MAX_SEED)))
                rollouts.append(_Rollout(action, game.snapshot(pixels=False), frames, rng))
        size = len(rollouts) if self._agent.batched else 1
        for first in range(0, len(rollouts), size):
            with playing(self._agent, size, rollouts[first].state.sticky.seed):
                self._play(game, rollouts[first : first + size])
        returns = (rollout.discounted_return for rollout in rollouts)
        return job_id, [[next(returns) for _ in branch.actions] for branch in branches]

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
