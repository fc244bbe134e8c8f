"""IMPALA (arXiv 1802.01561) on a dataset, and what it shares with IMPALA on its own play."""

import json
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PlainValidator
from torch import nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.policy import ActorCritic, PolicyConfig, PolicyNetwork, new_policy
from pong_mcts.ops.losses import Term
from pong_mcts.ops.schedule import Schedule, Scheduler
from pong_mcts.train.impala.learner import ImpalaLearnerHyperparameters, Rollouts, impala_terms
from pong_mcts.train.method import Method
from pong_mcts.train.settings import Core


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

    def losses(self, network: ActorCritic, batch: Any, step: int) -> dict[str, Term]:
        """The loss of `ImpalaLearner` on `Rollouts`."""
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
    cloning: CloningWeight = 0.3

    def record(self) -> dict[str, Any]:
        return super().record() | {"method": "offline impala"}

    def loader(self) -> partial[Loader[Batch]]:
        # A window's last step is bootstrapped from, and starts the next.
        steps = self.rollout
        sizes = {"batch_size": self.windows_in_batch(steps), "window": steps + 1, "stride": steps}
        return partial(make_loader, stop_at_points=True, **sizes)  # type: ignore[arg-type]

    def losses(self, network: ActorCritic, batch: Batch, step: int) -> dict[str, Term]:
        return super().losses(network, rollouts_of(batch), step)


def rollouts_of(batch: Batch) -> Rollouts:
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
