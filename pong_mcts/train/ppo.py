"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347): its targets and its loss."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pong_mcts.ops.losses import Term
from pong_mcts.ops.returns import generalised_advantages

CLIP = 0.2


class Samples(NamedTuple):
    """`[n, ...]` steps of play, with their targets."""

    features: Tensor
    actions: Tensor
    logprobs: Tensor  # of the actions, when they were played
    advantages: Tensor
    returns: Tensor

    @classmethod
    def of(
        cls,
        features: Tensor,
        logits: Tensor,
        values: Tensor,
        actions: Tensor,
        rewards: np.ndarray,
        discounts: np.ndarray,
        gae_lambda: float,
    ) -> Self:
        """From a rollout of `T` steps in `B` games.

        Args:
            features, logits, values: `[(T + 1) * B, ...]`, the network's inputs and outputs, step
                by step. The last step only bootstraps.
            actions, rewards, discounts: `[T, B]`. A discount is zero where an episode ended.
        """
        by_step, count = values.numpy().reshape(len(rewards) + 1, -1), rewards.size
        estimates = generalised_advantages(rewards, discounts, by_step, gae_lambda)
        advantages = torch.from_numpy(estimates).flatten()
        return cls(
            features=features[:count],
            actions=actions.flatten(),
            logprobs=_chosen(logits[:count].log_softmax(1), actions.flatten()),
            advantages=(advantages - advantages.mean()) / (advantages.std() + 1e-8),
            returns=advantages + values[:count],
        )

    def select(self, rows: Tensor | slice) -> Self:
        return type(self)(*(part[rows] for part in self))


def ppo_losses(
    logits: Tensor, values: Tensor, samples: Samples, value_weight: float, entropy_weight: float
) -> dict[str, Term]:
    """The clipped objective, the entropy bonus and the value loss, from the network's outputs."""
    logprobs, size = logits.log_softmax(1), len(values)
    ratio = (_chosen(logprobs, samples.actions) - samples.logprobs).exp()
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    gain = torch.min(ratio * samples.advantages, clipped * samples.advantages)
    return {
        "policy": Term(-gain.mean(), size),
        "entropy": Term(-(logprobs.exp() * logprobs).sum(1).mean(), size, -entropy_weight),
        "value": Term((values - samples.returns).square().mean(), size, value_weight),
    }


def _chosen(logprobs: Tensor, actions: Tensor) -> Tensor:
    return logprobs.gather(1, actions[:, None]).squeeze(1)
