"""Actors in local processes or on Ray, kept busy and replaced when they die."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pong_mcts.errors import WorkerDied
from pong_mcts.nets.checkpoint import Weights
from pong_mcts.runtime.processes import Remote, default_workers
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ray_cluster import RayCluster

_DEATHS_IN_A_ROW = 3

Seeds = Sequence[Sequence[int]]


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
        workers, ray: As for `build`.
        num_pools: Pools that share the cluster's CPUs, this one included.

    Attributes:
        replaced: How many actors have died.
    """

    def __init__(
        self,
        make_actor: Callable[[Seeds], Any],
        workers: int | None,
        ray: str | None,
        num_pools: int = 1,
    ) -> None:
        self._make_actor, self._stack = make_actor, ExitStack()
        self._cluster = None if ray is None else self._stack.enter_context(RayCluster(ray, workers))
        available = self._cluster.workers if self._cluster else default_workers()
        self.workers = workers or max(1, available // num_pools)
        self._slots: list[_Slot] = []
        self._spare: list[Any] = []
        self.replaced = 0

    def assign(self, seeds: Seeds) -> None:
        """Share games among the actors, by a seed for each. They start at the first `take`."""
        shares = np.array_split(np.array(seeds), min(self.workers, len(seeds)))
        self._slots = [_Slot(share.tolist()) for share in shares]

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
