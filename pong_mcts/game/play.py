"""Playing with an agent: whole games, which give logs, and rollouts from a step of a log."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pong_mcts.errors import DataError, UsageError, check_count
from pong_mcts.game.agent import Agent, decide, playing
from pong_mcts.game.emulator import Pong, Snapshot
from pong_mcts.game.log import GameLog, Plan, SearchRecord, read_logs, write_logs
from pong_mcts.game.protocols import Start
from pong_mcts.game.replay import seek
from pong_mcts.ops.png import encode_png
from pong_mcts.runtime.processes import Cluster, run_jobs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.search.mcts import SearchResult
from pong_mcts.spec import FRAME_STACK, MAX_GAMES, MAX_NOOPS, MAX_SEED, MAX_STEPS, NUM_ACTIONS

# Each purpose draws from its own stream, so no seed scores an agent on games it was trained on.
_STREAMS = {"collect": 1, "evaluate": 2, "learn": 4, "validate": 5}
_BLOCK = 32


def draw_starts(count: int, protocol: str, seed: int, purpose: str) -> list[Start]:
    """Game `i` depends on `seed` and `i` alone. Every 30 games use each no-op count once."""
    check_count("episodes", count, 1, MAX_GAMES)
    check_count("seed", seed, 0, MAX_SEED)
    rng = np.random.default_rng([seed, _STREAMS[purpose]])
    noops = rng.permutation(MAX_NOOPS) + 1
    return [
        Start(int(rng.integers(MAX_SEED)), int(noops[i % MAX_NOOPS]), protocol)
        for i in range(count)
    ]


def play(
    agent: Agent,
    plans: Sequence[Plan],
    *,
    workers: int | Cluster = 1,
    max_steps: int = MAX_STEPS,
    block_size: int | None = None,
    kept: Path | None = None,
) -> list[GameLog]:
    """Play whole games, and return their logs in the order of their ids.

    Args:
        workers: The processes that share the blocks of games. A `local` agent uses none.
        block_size: The number of games that are played side by side. See `blocks_for`.
        kept: A folder for the logs of finished blocks, where a second try finds them.
    """
    logs: list[GameLog] = []
    missing, files = [], {}
    for block in blocks_for(agent, plans, block_size):
        if kept is not None:
            identity = (agent.sha256, agent.search_settings, max_steps), block
            file = kept / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.parquet"
            if file.exists():
                logs += read_logs(file)
                continue
            files[block[0]] = file
        missing.append(block)
    played = run_jobs(BlockPlayer, (agent, max_steps), missing, 1 if agent.local else workers)
    with progress_bar("Playing", sum(map(len, missing)), "game") as bar, closing(played):
        for new in played:
            if files:
                write_logs(files[new[0].plan], new)
            logs += new
            bar.update(len(new))
    return sorted(logs, key=lambda log: log.plan.episode_id)


def blocks_for(agent: Agent, plans: Sequence[Plan], size: int | None) -> list[Sequence[Plan]]:
    """Blocks of `size` games; if that is left out, an even number of blocks of at most 32.

    A network's floating-point error can depend on its batch. Blocks depend on the plans alone, so
    the games are the same for any number of workers.
    """
    if not agent.batched and size not in (None, 1):
        raise UsageError("This function plays one game at a time. Leave out `block_size`.")
    size = size if agent.batched else 1
    if size is not None:
        check_count("block_size", size, 1, 1024)
        return [plans[first : first + size] for first in range(0, len(plans), size)]
    count = 2 * -(-len(plans) // (2 * _BLOCK))
    return [plans[first::count] for first in range(min(count, len(plans)))]


class BlockPlayer:
    """Plays a block of games side by side, with one call of the agent for each step of all."""

    def __init__(self, agent: Agent, max_steps: int = MAX_STEPS) -> None:
        check_count("max_steps", max_steps, 1, MAX_STEPS)
        self._agent, self._max_steps = agent, max_steps

    def __call__(self, plans: Sequence[Plan]) -> list[GameLog]:
        """The games' logs. An agent that draws from a global generator finds it seeded."""
        recorders = [Recorder(plan, self._max_steps) for plan in plans]
        with playing(self._agent, len(plans), hash(tuple(plan.start.seed for plan in plans))):
            while live := [recorder for recorder in recorders if not recorder.game.over]:
                _step_together(self._agent, live)
        return [recorder.log(self._agent.sha256) for recorder in recorders]


def _step_together(agent: Agent, games: Sequence["Recorder | _Rollout"]) -> None:
    """Take one step in each of `games`, with one call of the agent."""
    stacks = np.array([game.frames for game in games])
    decision, steps = decide(agent, stacks, [game.memory for game in games]), []
    for row, game in enumerate(games):
        policy = decision.probabilities[row]
        steps.append(game.advance(policy, decision.search, row, decision.stated))
        if decision.memories is not None:
            game.memory = decision.memories[row]
    if agent.observes:
        agent.observe(*map(np.array, zip(*steps, strict=True)))


def _sample_action(probabilities: np.ndarray, rng: np.random.Generator) -> int:
    """Sample from `[A]` probabilities. It takes exactly one number from `rng`."""
    cumulative = probabilities.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))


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
        self, policy: np.ndarray, search: SearchResult | None, row: int, stated: bool = True
    ) -> tuple[int, float]:
        """Sample an action and take it. Returns the action and its reward.

        Args:
            policy: `[A]` probabilities, before the plan's epsilon-greedy noise.
            search, row: A batch of search results, and this game's index in it.
            stated: Whether `policy` holds the agent's true probabilities.
        """
        epsilon, policy = self.plan.epsilon, policy.astype(np.float64)
        probabilities = (1 - epsilon) * policy / policy.sum() + epsilon / NUM_ACTIONS
        action = _sample_action(probabilities, self._rng)
        self.behaviour_probs.append(probabilities[action] if stated else np.nan)
        if search is not None:
            found = search.visit_counts[row], search.root_values[row], search.lines[row]
            self._searches.append(found)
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


class Branch(NamedTuple):
    """A step of a game, from which each of `actions` is rolled out with the same random draws."""

    log: GameLog
    step: int
    actions: list[int]
    number: int  # Which of that step's rollouts it is.


@dataclass
class _Rollout:
    """One rollout in progress. Its block takes turns on the one emulator `game`, by snapshots."""

    branch: Branch
    first_action: int
    game: Pong
    state: Snapshot
    frames: list[np.ndarray]
    rng: np.random.Generator
    memory: Any = None
    steps: int = 0
    reward: float = 0.0  # Of its last step.

    def advance(self, policy: np.ndarray, *_: object) -> tuple[int, float]:
        """As a `Recorder`'s. The agent sees the forced first step too, for its memory's sake."""
        sampled = _sample_action(policy, self.rng)
        action = sampled if self.steps else self.first_action
        self.game.rewind(self.state)
        self.steps, self.reward = self.steps + 1, self.game.step(action).reward
        self.state = self.game.snapshot(pixels=False)
        self.frames = [*self.frames[1:], self.game.observation()]
        return action, self.reward


class _History:
    """Shows an agent a logged game from its start, in each of `copies` rows of a batch."""

    def __init__(self, agent: Agent, log: GameLog, copies: int) -> None:
        self.log, self.game, self._agent = log, Pong(log.plan.start), agent
        self._frames = [self.game.observation()] * FRAME_STACK
        self._memories: Sequence[Any] = [None] * copies

    @torch.no_grad()  # A memory that is part of a graph cannot be copied.
    def memories_at(self, step: int) -> Sequence[Any]:
        """What the agent remembers when it comes to `step`, which must not have passed."""
        agent, game, copies = self._agent, self.game, len(self._memories)
        for action in self.log.actions[game.steps : step].tolist():
            with playing(agent, copies, game.steps):
                decision = decide(agent, np.array([self._frames] * copies), self._memories)
                agent.observe(np.full(copies, action), np.full(copies, game.step(action).reward))
            self._frames = [*self._frames[1:], game.observation()]
            self._memories = self._memories if decision.memories is None else decision.memories
        return self._memories


class RolloutPlayer:
    """Plays rollouts side by side, each up to the next point.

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
        game, rollouts = Pong(branches[0].log.plan.start, max_steps=2 * MAX_STEPS), []
        for (log, step), same_step in groupby(branches, lambda branch: branch[:2]):
            frames, root = seek(game, log, step, FRAME_STACK), game.snapshot(pixels=False)
            for branch in same_step:
                for action in branch.actions:
                    # Common random numbers: the stream does not depend on the first action.
                    stream = self._seed, log.plan.episode_id, step, branch.number
                    rng = np.random.default_rng(stream)
                    game.rewind(root, seed=int(rng.integers(MAX_SEED)))
                    state = game.snapshot(pixels=False)
                    rollouts.append(_Rollout(branch, action, game, state, frames, rng))
        for block in self._blocks(rollouts):
            self._recall(block)
            with playing(self._agent, len(block), block[0].state.sticky.seed):
                while block := [r for r in block if not r.reward and r.steps < self._max_steps]:
                    _step_together(self._agent, block)
        returns = (self._discount ** (rollout.steps - 1) * rollout.reward for rollout in rollouts)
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
            log, step = block[0].branch[:2]
            memories = _History(agent, log, len(block)).memories_at(step)
            for rollout, memory in zip(block, memories, strict=True):
                rollout.memory = memory
            return
        if self._has_memory is None:
            with playing(agent, 1, 0):
                self._has_memory = decide(agent, np.array([block[0].frames])).has_memories()
        for rollout in block if self._has_memory else ():
            (log, step), shown = rollout.branch[:2], self._history
            if shown is None or shown.log.plan != log.plan or shown.game.steps > step:
                shown = self._history = _History(agent, log, 1)
            rollout.memory = deepcopy(shown.memories_at(step)[0])
