"""Where an online learner's rounds come from: its actors, or a queue in MongoDB."""

from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from pong_mcts.nets.checkpoint import Weights
from pong_mcts.nets.policy import PolicyConfig
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.train.impala.actor import Actor, Fragment, RecordingActor
from pong_mcts.train.impala.pool import ActorPool, Seeds


class FragmentFeed:
    """The source of a learner's fragments.

    It connects at once, so that a wrong address is refused before a run's folder is made.

    Args:
        run_id, settings: The run's, as its record has them.
        workers, ray, store: As for `train_online`.
    """

    def __init__(
        self,
        run_id: str,
        settings: dict[str, Any],
        config: PolicyConfig,
        workers: int | None,
        ray: str | None,
        store: str | None,
        ranks: Ranks,
    ) -> None:
        self._ranks, self._pool, self._queued = ranks, None, None
        with ExitStack() as stack:
            if store is not None:
                from pong_mcts.train.impala.mongo import QueuedFragments  # It needs an extra.

                self._queued = stack.enter_context(
                    QueuedFragments(store, run_id, settings, config, ranks)
                )
            if workers != 0:
                kind = Actor if store is None else RecordingActor
                make = partial(
                    kind, config, steps=settings["rollout"], protocol=settings["protocol"]
                )
                self._pool = stack.enter_context(
                    ActorPool(make, workers, ray, 1 if ray is None else ranks.size)
                )
            self._stack = stack.pop_all()

    def assign(self, seeds: Seeds) -> None:
        """As `ActorPool.assign`."""
        if self._pool:
            self._pool.assign(seeds)

    def take(self, count: int, weights: Weights, version: int) -> list[Fragment]:
        """As `ActorPool.take`."""
        if self._queued:
            return self._queued.take(count, weights, version, self._pool)
        assert self._pool is not None
        return self._pool.take(count, weights, version)

    def finish(self) -> dict[str, Any]:
        """End the run, and return what its results say of the actors."""
        replaced = sum(self._ranks.gather(self._pool.replaced if self._pool else 0))
        if self._queued is None:
            return {"actors_replaced": replaced}
        self._queued.finish()
        return {"actors_replaced": replaced, "store": self._queued.name}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
