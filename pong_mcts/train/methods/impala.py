"""IMPALA (Espeholt et al., arXiv 1802.01561), on a dataset and on its own play."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PlainValidator
from torch import nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import UsageError, check_choice, check_count
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.nets.checkpoint import Checkpoint, Weights, weights_of
from pong_mcts.nets.modules import send
from pong_mcts.nets.policy import ActorCritic, PolicyConfig, PolicyNetwork, new_policy
from pong_mcts.ops.losses import Term
from pong_mcts.ops.schedule import Schedule, Scheduler
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.train.actor import DATA_HOOKS, MAX_PARALLEL_GAMES, Round, Segments, over_rounds
from pong_mcts.train.impala_actors import ActorPool, Fragment, PolicyActor, QueuedFragments
from pong_mcts.train.impala_learner import (
    DEFAULT_MODULE,
    ImpalaLearner,
    ImpalaLearnerHyperparameters,
    Rollouts,
    impala_terms,
)
from pong_mcts.train.method import Method, Training, Update
from pong_mcts.train.settings import BatchSteps, Core, Decay, NewtonSchulzSteps, Rate, Updates

# For a policy that plays already: larger steps or more exploration would undo what it knows.
_FINE_TUNING = {"learning_rate": 3e-4, "entropy": 0.001}
_MAX_ROUND = 2**18  # Steps. With their frames, about 9 GB.


def _parsed(schedule: object) -> object:
    """Text that is neither a number nor JSON is left for the hyperparameters to refuse."""
    for parse in (float, json.loads) if isinstance(schedule, str) else ():
        with suppress(RecursionError, ValueError):
            return parse(str(schedule))
    return schedule.tolist() if isinstance(schedule, np.generic | np.ndarray) else schedule


Rollout = Annotated[int, Field(ge=1, description="Steps in a rollout.")]
CloningWeight = Annotated[float, Field(description="The weight of the behaviour-cloning loss.")]
Entropy = Annotated[
    Schedule,
    PlainValidator(_parsed),
    Field(description="The entropy bonus's weight: a number, or [[0, value], [step, value], ...]."),
]


class Impala(Method):
    """V-trace's actor-critic loss, and a cloning term. A subclass says where rollouts come from."""

    SAMPLES = True

    core: Core | None = Field(
        None,
        description="A recurrent core: none, normal, pytorch or gru. By default, that of --init.",
    )
    width: int = Field(
        PolicyConfig.width,
        ge=1,
        le=4096,
        description="Units in the policy's MLP and core. With --init, those of that policy.",
    )
    discount: float = Field(0.98, description="The discount. Returns stop at the next point.")
    vtrace_lambda: float = Field(0.9, description="V-trace's lambda.")
    rollout: Rollout
    entropy: Entropy
    cloning: CloningWeight

    def model_post_init(self, context: object) -> None:
        self.hyperparameters(0)

    def starting_from(self, checkpoint: Checkpoint) -> Self:
        if checkpoint.architecture not in ("policy", "custom"):
            raise UsageError(
                f"IMPALA cannot start from {checkpoint.path}. Give a run of `train bc` or `impala`."
            )
        if checkpoint.architecture == "custom":
            return self
        config = checkpoint.model().config
        sizes = {"core": config.core, "width": config.width}
        for name, value in sizes.items():
            if name in self.model_fields_set and getattr(self, name) not in (None, value):
                raise UsageError(f"{checkpoint.path} has the {name} {value!r}. Leave out `{name}`.")
        return self.model_copy(update=sizes)

    def network(self, own: nn.Module | None) -> ActorCritic:
        if own is not None:
            self.refuse_changed("width", because="the network is your own")
        config = PolicyConfig(self.core or "none", self.width, self.sparse_encoder)
        return ActorCritic(new_policy(config, own), self.sparse_encoder)

    def player(self, network: ActorCritic) -> PolicyNetwork:
        return network.policy

    def discount_at(self, step: int) -> float:
        return self.discount

    def hyperparameters(self, step: int) -> ImpalaLearnerHyperparameters:
        """These settings as the learner takes them, after `step` steps."""
        peak, steps = self.learning_rate, self.steps
        return ImpalaLearnerHyperparameters(
            rollout_frag_or_episode_len=self.rollout,
            discount_factor=self.discount_at(step),
            vtrace_lambda=self.vtrace_lambda,
            entropy_coeff=self.entropy,
            cloning_coeff=self.cloning,
            learning_rate=[[0, peak / 50], [steps / 80, peak], [0.3 * steps, peak], [steps, 0.0]],
            grad_clip=self.max_grad_norm,
        )

    def rate(self, step: int) -> float:
        return Scheduler(self.hyperparameters(step).learning_rate).value(step)

    def losses(self, network: ActorCritic, batch: Rollouts, step: int) -> dict[str, Term]:
        """The loss of `ImpalaLearner`."""
        hps = self.hyperparameters(step)
        logits, values = network(batch.observations, batch.state, batch.resets)
        return impala_terms(logits, values, batch, hps, Scheduler(hps.entropy).value(step))


class OfflineImpala(Impala):
    """IMPALA on a dataset, with the behaviour probabilities that it recorded."""

    CONFIG = "mixed"
    COLUMNS = ("reward", "terminated", "behaviour_logprob")
    CROPPED = True
    SAMPLES = True

    rollout: Rollout = 8
    entropy: Entropy = 0.0
    cloning: CloningWeight = 0.1

    def record(self) -> dict[str, Any]:
        return super().record() | {"method": "offline impala"}

    def loader(self) -> partial[Loader[Batch]]:
        # A window's last step is bootstrapped from, and starts the next.
        steps = self.rollout
        sizes = {"batch_size": self.windows_in_batch(steps), "window": steps + 1, "stride": steps}
        return partial(make_loader, stop_at_points=True, **sizes)  # type: ignore[arg-type]

    def prepare(self, network: ActorCritic, batch: Batch) -> Rollouts:
        """Windows of `T + 1` steps as rollouts of `T`, in which each point ends an episode.

        The rows do not have the frame after a truncated game's last step, so that step is only
        bootstrapped from.
        """
        logprobs, rewards, over = batch.labels.per_token_logprobs, batch.rewards, batch.terminated
        assert logprobs is not None and rewards is not None and over is not None
        assert batch.points is not None
        terminated = (over | batch.points)[:, :-1]
        return Rollouts(
            observations=batch.observations.transpose(0, 1),
            actions=batch.actions[:, :-1].T,
            behaviour_logprobs=logprobs[:, :-1].T,
            rewards=rewards[:, :-1].T,
            terminated=terminated.T,
            mask=torch.logical_or(batch.mask[:, 1:], terminated).T,
        )


class OnlineImpala(Impala):
    """Actors play the next round, a rollout of each game, while the learner learns the last.

    A resumed run keeps its weights, but starts new games. Under `torchrun` the ranks share the
    games and each batch, and each has its own actors.
    """

    CONFIG = None
    TAKES_NETWORK = False
    UNIT = "step"
    UNUSED_HOOKS = (*DATA_HOOKS, "losses", "rate", "after_update")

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
        check_count("num_envs x rollout", self.steps_per_batch(), 1, _MAX_ROUND)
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
        if not first and self.batch > round_steps:
            self.refuse_changed("batch", because=f"a round has only {round_steps} steps")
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
                # It needs an extra.
                from pong_mcts.records.queue import RecordQueue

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


def rollouts_of(fragments: Sequence[Fragment], device: torch.device) -> Rollouts:
    """Fragments side by side on `device`. Each point ends an episode."""
    played = Segments(*map(np.concatenate, zip(*(f.segment for f in fragments), strict=True)))
    rows, steps = np.arange(len(fragments)), np.arange(played.timesteps.shape[1])[:, None]
    logprobs = np.log(played.behaviour_probs).astype(np.float32)
    timesteps, actions, behaviour_logprobs, rewards = (
        send(array.T.copy(), device)
        for array in (played.timesteps, played.actions, logprobs, played.rewards)
    )
    states = [
        None if state is None else {k: send(v, device) for k, v in state.items()}
        for _, state, *_ in fragments
    ]
    return Rollouts(
        observations=send(played.stacks(rows, steps).numpy(), device),
        actions=actions,
        behaviour_logprobs=behaviour_logprobs,
        rewards=rewards,
        terminated=rewards != 0,
        mask=timesteps[1:] != 0,  # A game that was cut off bootstraps from its final observation.
        state=states,
        resets=timesteps == 0,
    )
