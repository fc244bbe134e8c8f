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
class _Seat:
    seeds: Seeds
    remote: Any = None  # A `Remote` or a `RayRemote`, while the actor lives.
    lives: int = 0
    deaths: int = 0  # Since its last result.


class ActorPool:
    """A set of actors. Each goes on only when its result is taken, so at most one of each waits.

    Local actors are taken in turn, which makes a run repeatable. On Ray the first to finish is
    taken, so a slow or missing one holds nobody up.

    Args:
        make_actor: Called in the actor's process, with a seed for each of its games.
        workers, ray: As for `build`.
        sharers: Pools that share the cluster's CPUs, this one included.

    Attributes:
        replaced: How many actors have died.
    """

    def __init__(
        self,
        make_actor: Callable[[Seeds], Any],
        workers: int | None,
        ray: str | None,
        sharers: int = 1,
    ) -> None:
        self._make_actor, self._stack = make_actor, ExitStack()
        self._cluster = None if ray is None else self._stack.enter_context(RayCluster(ray, workers))
        available = self._cluster.workers if self._cluster else default_workers()
        self.workers = workers or max(1, available // sharers)
        self._seats: list[_Seat] = []
        self._spare: list[Any] = []
        self.replaced = 0

    def deal(self, seeds: Seeds) -> None:
        """Share games among the actors, by a seed for each. They start at the first `take`."""
        shares = np.array_split(np.array(seeds), min(self.workers, len(seeds)))
        self._seats = [_Seat(share.tolist()) for share in shares]

    def take(self, count: int, weights: Weights, version: int) -> list[Any]:
        """Wait for `count` fragments. The actors that gave them go on with `weights`."""
        self._fill_seats(weights, version)
        while len(self._spare) < count:
            seat = self._next_seat()
            try:
                self._spare += seat.remote.result()
            except WorkerDied as error:
                self._bury(seat, error)
                self._fill_seats(weights, version)
            else:
                seat.deaths = 0
                seat.remote.submit(weights, version)
        taken, self._spare = self._spare[:count], self._spare[count:]
        return taken

    def _fill_seats(self, weights: Weights, version: int) -> None:
        empty = [seat for seat in self._seats if seat.remote is None]
        for seat in empty:
            # A replacement must not play its forerunner's games again.
            seeds = [[*seed, seat.lives] if seat.lives else seed for seed in seat.seeds]
            start = self._cluster.remote if self._cluster else Remote
            seat.remote, seat.lives = start(self._make_actor, seeds), seat.lives + 1
        for seat in empty:  # Apart, since this waits for a local process to start.
            seat.remote.submit(weights, version)

    def _next_seat(self) -> _Seat:
        """It moves to the back of the line."""
        remotes = [seat.remote for seat in self._seats]
        index = remotes.index(self._cluster.first_ready(remotes)) if self._cluster else 0
        self._seats.append(self._seats.pop(index))
        return self._seats[-1]

    def _bury(self, seat: _Seat, error: WorkerDied) -> None:
        seat.remote.close()
        seat.remote, seat.deaths = None, seat.deaths + 1
        if seat.deaths > _DEATHS_IN_A_ROW:
            raise WorkerDied(f"{error} So did {_DEATHS_IN_A_ROW} replacements in a row.")
        self.replaced += 1
        say("An actor died. Starting another.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            for seat in self._seats:
                if seat.remote is not None:
                    seat.remote.close()
