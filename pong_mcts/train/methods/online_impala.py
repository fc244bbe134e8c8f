"""IMPALA on its own play: actors play the next round while the learner learns the last."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import Field

from pong_mcts.errors import check_choice, check_count
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.nets.checkpoint import Checkpoint, Weights, weights_of
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.train.actor import MAX_PARALLEL_GAMES, ActorPool, Round, over_rounds
from pong_mcts.train.impala.actor import Fragment, PolicyActor, rollouts_of
from pong_mcts.train.impala.learner import DEFAULT_MODULE, ImpalaLearner, Rollouts
from pong_mcts.train.method import Training, Update
from pong_mcts.train.methods.impala import CloningWeight, Entropy, Impala, Rollout
from pong_mcts.train.settings import BatchSteps, Decay, NewtonSchulzSteps, Rate, Updates

# For a policy that plays already: larger steps or more exploration would undo what it knows.
_FINE_TUNING = {"learning_rate": 3e-4, "entropy": 0.001}


class OnlineImpala(Impala):
    """A round is one rollout of each game that is being played.

    A resumed run keeps its weights, but starts new games. Under `torchrun` the ranks share the
    games and each batch, and each has its own actors.
    """

    CONFIG = None
    TAKES_NETWORK = False
    UNIT = "step"

    steps: Updates = Field(2_500_000, description="Game steps, rounded up to whole rounds.")
    protocol: str = Field("sticky", description="The protocol of the training games.")
    num_envs: int = Field(
        32, ge=1, le=MAX_PARALLEL_GAMES, description="The number of games played in parallel."
    )
    passes: int = Field(2, ge=1, description="Epochs over each round's rollouts.")
    late_discount: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Raise the discount to this value, between 20% and 50% of the run.",
    )
    rollout: Rollout = 16
    batch: BatchSteps = 256
    learning_rate: Rate = 1e-3
    weight_decay: Decay = 0.01
    entropy: Entropy = ((0, 0.005), (400_000, 0.005), (1_200_000, 0.001), (2_500_000, 0.0002))
    cloning: CloningWeight = 0.0
    newton_schulz_steps: NewtonSchulzSteps = 5
    workers: int | None = Field(
        None, exclude=True, description="Actor processes. With --store it may be 0."
    )
    ray: str | None = Field(
        None, exclude=True, description="Run the actors on a Ray cluster: HOST:PORT, or `local`."
    )
    store: str | None = Field(
        None, exclude=True, repr=False, description="Pass rollouts through the MongoDB at this URL."
    )

    def model_post_init(self, context: object) -> None:
        super().model_post_init(context)
        check_choice("protocol", self.protocol, PROTOCOLS)
        self.windows_in_batch(self.rollout)
        if self.workers is not None:
            fewest = 1 if self.store is None or self.ray else 0
            check_count("workers", self.workers, fewest, min(self.num_envs, MAX_WORKERS))

    def starting_from(self, checkpoint: Checkpoint) -> Self:
        defaults = {k: value for k, value in _FINE_TUNING.items() if k not in self.model_fields_set}
        return super().starting_from(checkpoint).model_copy(update=defaults)

    def discount_at(self, step: int) -> float:
        """A short horizon learns sooner to return the ball; a longer one then plays more safely."""
        late = self.discount if self.late_discount is None else self.late_discount
        return float(np.interp(step / self.steps, [0.2, 0.5], [self.discount, late]))

    def steps_per_batch(self) -> int:
        return self.num_envs * self.rollout

    def batches(self, training: Training) -> Iterator[Round]:
        ranks, first, round_steps = training.ranks, training.step, self.steps_per_batch()
        num_envs = ranks.share("games", self.num_envs)
        size = ranks.share("rollouts in a batch", self.windows_in_batch(self.rollout))
        rng = np.random.default_rng([self.seed, first])
        version = first // round_steps * self.passes * math.ceil(num_envs / size)
        returns: deque[float] = deque(maxlen=self.num_envs)
        steps, lags = range(first, self.steps, round_steps), []

        with self._actors(training, num_envs) as take:
            began = time.monotonic()
            for _ in steps:
                fragments = take(weights_of(training.network.policy), version)
                minibatches = [
                    [fragments[row] for row in order[start : start + size]]
                    for order in [rng.permutation(num_envs) for _ in range(self.passes)]
                    for start in range(0, num_envs, size)
                ]
                lags.append(_policy_lag(minibatches, version))
                version += len(minibatches)
                ended = [score for fragment in fragments for score in fragment.returns]
                returns.extend(chain(*ranks.gather(ended)))
                yield Round(
                    (rollouts_of(minibatch, training.device) for minibatch in minibatches),
                    ({"return": fmean(returns)} if returns else {}) | {"policy_lag": lags[-1]},
                )
        training.results |= {
            "steps_per_second": round(len(steps) * round_steps / (time.monotonic() - began or 1)),
            "policy_lag": round(fmean(chain(*ranks.gather(lags or [0]))), 2),
        }

    def updater(self, training: Training) -> Update:
        """`ImpalaLearner` makes the updates."""
        learner = ImpalaLearner(
            training.network, self.hyperparameters(0), lambda _: training.optimiser, training.ranks
        )

        def update(rollouts: Rollouts, step: int) -> dict[str, float]:
            learner.hps = self.hyperparameters(step)
            learner.additional_update_for_module(module_id=DEFAULT_MODULE, timestep=step)
            return learner.update(rollouts)[DEFAULT_MODULE]

        return over_rounds(update)

    @contextmanager
    def _actors(
        self, training: Training, count: int
    ) -> Iterator[Callable[[Weights, int], list[Fragment]]]:
        """Yields a function that sends out weights and their version, and gets `count` fragments.

        They come from this rank's actors, through the queue in `store` if there is one.
        """
        ranks, config = training.ranks, training.network.policy.config
        queue, pool = None, None
        with ExitStack() as stack:
            if self.store is not None:
                # These need an extra.
                from pong_mcts.records.queue import RecordQueue
                from pong_mcts.train.impala.mongo import QueuedFragments

                records = stack.enter_context(RecordQueue(self.store))
                settings = config, self.rollout, self.protocol, self.num_envs
                queue = QueuedFragments(records, training.run.id, ranks, *settings)
            if self.workers != 0:
                make = partial(
                    PolicyActor,
                    config,
                    steps=self.rollout,
                    protocol=self.protocol,
                    as_records=bool(queue),
                )
                seeds = [(self.seed, training.step, ranks.rank * count + i) for i in range(count)]
                pools = ranks.size if self.ray else 1
                pool = stack.enter_context(ActorPool(make, seeds, self.workers, self.ray, pools))

            if queue is None:
                assert pool is not None
                yield partial(pool.take, count)
            else:
                yield partial(queue.take, count, own=pool)
                queue.finish()
                training.results["store"] = queue.name
            training.results["actors_replaced"] = sum(ranks.gather(pool.replaced if pool else 0))


def _policy_lag(minibatches: list[list[Fragment]], version: int) -> float:
    """The mean number of updates by which the weights that played trail those that learn."""
    return fmean(
        # A resumed learner may be behind the records that wait for it.
        fmean(max(0, learning - fragment.version) for fragment in minibatch)
        for learning, minibatch in enumerate(minibatches, version)
    )
