"""Monte Carlo rollouts in the emulator, from a step of a logged game to the next point."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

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

    branch: Branch
    first_action: int
    state: Snapshot
    frames: list[np.ndarray]
    rng: np.random.Generator
    memory: Any = None
    discounted_return: float = 0.0


class _History:
    """Shows an agent a logged game from its start, in each of `copies` rows of a batch."""

    def __init__(self, agent: Agent, trajectory: Trajectory, copies: int) -> None:
        self.trajectory, self.game, self._agent = trajectory, Pong(trajectory.start), agent
        self._frames = [self.game.observation()] * FRAME_STACK
        self._memories: Sequence[Any] = [None] * copies

    @torch.no_grad()  # A memory that is part of a graph cannot be copied.
    def memories_at(self, step: int) -> Sequence[Any]:
        """What the agent remembers when it comes to `step`, which must not have passed."""
        agent, game, copies = self._agent, self.game, len(self._memories)
        for action in self.trajectory.actions[game.steps : step]:
            with playing(agent, copies, game.steps):
                decision = decide(agent, np.array([self._frames] * copies), self._memories)
                agent.observe(np.full(copies, action), np.full(copies, game.step(action).reward))
            self._frames = [*self._frames[1:], game.observation()]
            self._memories = self._memories if decision.memories is None else decision.memories
        return self._memories


class RolloutPlayer:
    """Plays rollouts side by side. They take turns on one emulator, by its snapshots.

    An agent that has a memory, or that observes, is first shown the game up to the branch.

    Args:
        max_steps: A rollout with no point after this many steps returns 0.
    """

    def __init__(self, agent: Agent, discount: float, seed: int, max_steps: int) -> None:
        self._agent, self._discount, self._seed = agent, discount, seed
        self._max_steps = max_steps
        self._history: _History | None = None
        self._has_memory: bool | None = None  # Only an answer tells.

    def __call__(self, job: tuple[int, Sequence[Branch]]) -> tuple[int, list[list[float]]]:
        """From a job's id and its branches, the id and the return of each action of each branch."""
        job_id, branches = job
        game = Pong(branches[0].trajectory.start, max_steps=2 * MAX_STEPS)
        rollouts, place = [], None
        for branch in branches:
            trajectory, step, number, actions = branch
            if place != (trajectory, step):
                place, frames = (trajectory, step), seek(game, trajectory, step, FRAME_STACK)
                root = game.snapshot(pixels=False)
            for action in actions:
                # Common random numbers: the stream does not depend on the first action.
                rng = np.random.default_rng([self._seed, trajectory.episode_id, step, number])
                game.rewind(root, seed=int(rng.integers(MAX_SEED)))
                rollouts.append(_Rollout(branch, action, game.snapshot(pixels=False), frames, rng))
        for block in self._blocks(rollouts):
            self._recall(block)
            with playing(self._agent, len(block), block[0].state.sticky.seed):
                self._play(game, block)
        returns = (rollout.discounted_return for rollout in rollouts)
        return job_id, [[next(returns) for _ in branch.actions] for branch in branches]

    def _blocks(self, rollouts: list[_Rollout]) -> list[list[_Rollout]]:
        """The rollouts that share a batch. An agent that observes takes them for games in step."""
        if not self._agent.batched:
            return [[rollout] for rollout in rollouts]
        if not self._agent.observes:
            return [rollouts]
        return [list(same) for _, same in groupby(rollouts, lambda rollout: rollout.branch[:2])]

    def _recall(self, block: Sequence[_Rollout]) -> None:
        """Give each rollout the memory that the agent has at its branch."""
        agent = self._agent
        if agent.observes:  # It may keep its state in itself, so no copy would hold all of it.
            trajectory, step = block[0].branch[:2]
            memories = _History(agent, trajectory, len(block)).memories_at(step)
            for rollout, memory in zip(block, memories, strict=True):
                rollout.memory = memory
            return
        if self._has_memory is None:
            with playing(agent, 1, 0):
                self._has_memory = decide(agent, np.array([block[0].frames])).has_memories()
        for rollout in block if self._has_memory else ():
            (trajectory, step), shown = rollout.branch[:2], self._history
            if shown is None or shown.trajectory != trajectory or shown.game.steps > step:
                shown = self._history = _History(agent, trajectory, 1)
            rollout.memory = deepcopy(shown.memories_at(step)[0])

    def _play(self, game: Pong, live: Sequence[_Rollout]) -> None:
        for t in range(self._max_steps):
            # The agent also sees the first step, whose action is forced, for its memory's sake.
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
