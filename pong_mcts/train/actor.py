"""The endless actor, which plays for the methods that learn from their own games."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pong_mcts.errors import WorkerDied
from pong_mcts.nets.checkpoint import Weights
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.processes import Remote, default_workers
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ray_cluster import RayCluster
from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_STACK

if TYPE_CHECKING:  # An actor's process has no use for the loaders that it imports.
    from pong_mcts.train.method import Update

MAX_PARALLEL_GAMES = 1024
EARLIER = FRAME_STACK - 1  # The frames that a segment holds from before its first observation.
_DEATHS_IN_A_ROW = 3

Seeds = Sequence[Sequence[int]]


class Segments(NamedTuple):
    """`B` stretches of `T` steps. One game may follow another in a stretch."""

    courts: np.ndarray  # uint8 [B, T + 4, 72, 96]: three earlier frames, then each observation
    timesteps: np.ndarray  # [B, T + 1], each observation's step in its game
    actions: np.ndarray  # [B, T]
    behaviour_probs: np.ndarray  # [B, T], of the actions that were played
    rewards: np.ndarray  # [B, T]
    # [B, T + 2, 4], of ball and paddles: one earlier frame, then the rest. Only MuZero has them.
    positions: np.ndarray = np.empty(0)

    def stacks(self, rows: np.ndarray, steps: np.ndarray) -> Tensor:
        """uint8 `[n, 4, 72, 96]`: the stacks of frames at those `n` steps."""
        newest = rows * self.courts.shape[1] + steps + EARLIER
        places = stack_rows(newest, self.timesteps[rows, steps])
        return torch.from_numpy(self.courts.reshape(-1, *COURT_SHAPE).take(places, axis=0))


class Actor(ABC):
    """Plays `B` games side by side without end, and cuts the play into `Segments`.

    A subclass holds the games, and chooses their actions.

    Args:
        stacks: Each game's last four frames.

    Attributes:
        frames: For each game, the whole frames behind the last segment's `courts`.
    """

    def __init__(self, stacks: Iterable[Sequence[np.ndarray]]) -> None:
        self.frames = [list(stack) for stack in stacks]

    @abstractmethod
    def observe(self) -> Iterable[tuple[np.ndarray, int]]:
        """Each game's newest frame, and its step in that game."""

    @abstractmethod
    def step(self, stacks: Tensor) -> Iterable[tuple[int, float, float]]:
        """Act on uint8 `[B, 4, 72, 96]`. Returns each game's action, its probability and reward."""

    def replace_ended(self) -> None:  # noqa: B027
        """Begin new games in place of those that have ended, unless `step` does that."""

    @torch.inference_mode()
    def play(self, steps: int) -> Segments:
        """The next `steps` steps of each game."""
        self.frames = [frames[-FRAME_STACK:-1] for frames in self.frames]
        count = len(self.frames)
        played = Segments(
            courts=np.empty((count, steps + FRAME_STACK, *COURT_SHAPE), np.uint8),
            timesteps=np.empty((count, steps + 1), np.int64),
            actions=np.empty((count, steps), np.int64),
            behaviour_probs=np.empty((count, steps)),
            rewards=np.empty((count, steps), np.float32),
        )
        played.courts[:, :EARLIER] = np.array(self.frames)[COURT]
        for step in range(steps):
            self.replace_ended()
            self._record_observations(played, step)
            outcomes = self.step(played.stacks(np.arange(count), np.full(count, step)))
            played.actions[:, step], played.behaviour_probs[:, step], played.rewards[:, step] = zip(
                *outcomes, strict=True
            )
        self._record_observations(played, steps)
        return played

    def _record_observations(self, played: Segments, step: int) -> None:
        for row, (frame, timestep) in enumerate(self.observe()):
            self.frames[row].append(frame)
            played.courts[row, EARLIER + step], played.timesteps[row, step] = frame[COURT], timestep


class Round(NamedTuple):
    """What a round of play gives to learn from.

    Attributes:
        minibatches: One for each update. They may be made one at a time.
        statistics: Numbers about the play, for the learning curve.
    """

    minibatches: Iterable[Any]
    statistics: dict[str, float]


def over_rounds(update: "Update") -> "Update":
    """An updater that calls `update` on each minibatch of a `Round`, and averages the losses."""

    def learn(played: Round, step: int) -> dict[str, float]:
        losses = [update(minibatch, step) for minibatch in played.minibatches]
        with torch.no_grad():
            means = {name: fmean(float(each[name]) for each in losses) for name in losses[0]}
        return played.statistics | means

    return learn


@dataclass
class _Slot:
    seeds: Seeds
    remote: Any = None  # A `Remote` or a `RayRemote`, while the actor starts.
    starts: int = 0
    deaths: int = 0  # Since its last result.


class ActorPool:
    """A set of actors. Each goes on only when its result is taken, so at most one of each waits.

    Local actors are taken in turn, which makes a run repeatable. On Ray the first to finish is
    taken, so a slow or missing one holds nobody up.

    Args:
        make_actor: Called in the actor's process, with a seed for each of its games.
        seeds: One for each game. The actors share the games, and start at the first `take`.
        workers, ray: As for `build`.
        num_pools: Pools that share the cluster's CPUs, this one included.

    Attributes:
        replaced: How many actors have died.
    """

    def __init__(
        self,
        make_actor: Callable[[Seeds], Any],
        seeds: Seeds,
        workers: int | None,
        ray: str | None,
        num_pools: int = 1,
    ) -> None:
        self._make_actor, self._stack = make_actor, ExitStack()
        self._cluster = None if ray is None else self._stack.enter_context(RayCluster(ray, workers))
        available = self._cluster.workers if self._cluster else default_workers()
        count = min(workers or max(1, available // num_pools), len(seeds))
        self._slots = [_Slot(share.tolist()) for share in np.array_split(np.array(seeds), count)]
        self._spare: list[Any] = []
        self.replaced = 0

    def take(self, count: int, weights: Weights, version: int) -> list[Any]:
        """Wait for `count` fragments. The actors that gave them go on with `weights`."""
        self._start_missing(weights, version)
        while len(self._spare) < count:
            slot = self._next_slot()
            try:
                self._spare += slot.remote.result()
            except WorkerDied as error:
                self._handle_death(slot, error)
                self._start_missing(weights, version)
            else:
                slot.deaths = 0
                slot.remote.submit(weights, version)
        taken, self._spare = self._spare[:count], self._spare[count:]
        return taken

    def _start_missing(self, weights: Weights, version: int) -> None:
        empty = [slot for slot in self._slots if slot.remote is None]
        for slot in empty:
            # A replacement must not play its predecessor's games again.
            seeds = [[*seed, slot.starts] if slot.starts else seed for seed in slot.seeds]
            start = self._cluster.remote if self._cluster else Remote
            slot.remote, slot.starts = start(self._make_actor, seeds), slot.starts + 1
        for slot in empty:  # A second loop, since this waits for a local process to start.
            slot.remote.submit(weights, version)

    def _next_slot(self) -> _Slot:
        """The slot whose result is taken next. It moves to the back of the queue."""
        remotes = [slot.remote for slot in self._slots]
        index = remotes.index(self._cluster.first_ready(remotes)) if self._cluster else 0
        self._slots.append(self._slots.pop(index))
        return self._slots[-1]

    def _handle_death(self, slot: _Slot, error: WorkerDied) -> None:
        slot.remote.close()
        slot.remote, slot.deaths = None, slot.deaths + 1
        if slot.deaths > _DEATHS_IN_A_ROW:
            raise WorkerDied(f"{error} So did {_DEATHS_IN_A_ROW} replacements in a row.")
        self.replaced += 1
        say("An actor died. Starting another.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for slot in self._slots:
                if slot.remote is not None:
                    slot.remote.close()
