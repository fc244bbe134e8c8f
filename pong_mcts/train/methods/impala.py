"""IMPALA on a dataset, with the behaviour probabilities that it recorded."""

from functools import partial
from typing import Any

import torch

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.nets.actor_critic import ActorCritic
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.ops.losses import Term
from pong_mcts.ops.schedule import Scheduler
from pong_mcts.train.impala.learner import Rollouts, impala_terms
from pong_mcts.train.impala.settings import ImpalaSettings
from pong_mcts.train.method import Method


class OfflineImpala(ImpalaSettings, Method):
    """V-trace's actor-critic loss (arXiv 1802.01561), and a cloning term."""

    CONFIG = "mixed"
    COLUMNS = ("reward", "terminated", "behaviour_logprob")
    CROPPED = True
    SAMPLES = True

    def record(self) -> dict[str, Any]:
        return super().record() | {"method": "offline impala"}

    def loader(self) -> partial[Loader[Batch]]:
        # A window's last step is bootstrapped from, and starts the next.
        steps = self.rollout
        sizes = {"batch_size": self.rollouts, "window": steps + 1, "stride": steps}
        return partial(make_loader, stop_at_points=True, **sizes)  # type: ignore[arg-type]

    def player(self, network: ActorCritic) -> PolicyNetwork:
        return network.policy

    def rate(self, step: int) -> float:
        return Scheduler(self.hyperparameters().learning_rate).value(step)

    def losses(self, network: ActorCritic, batch: Batch, step: int) -> dict[str, Term]:
        rollouts, hps = rollouts_of(batch), self.hyperparameters()
        logits, values = network(rollouts.observations, None, None)
        return impala_terms(logits, values, rollouts, hps, Scheduler(hps.entropy).value(step))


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
