"""Discrete implicit Q-learning (Kostrikov et al., arXiv 2110.06169)."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.transitions import Transitions
from pong_mcts.game.agent import Critic
from pong_mcts.nets.frames import sharing_scans
from pong_mcts.nets.policy import ActorCritic, Policy, PolicyConfig, PolicyNetwork, new_policy
from pong_mcts.ops.losses import Term
from pong_mcts.train.settings import Decay, Discount, Rate, Updates
from pong_mcts.train.value_method import (
    ADVANTAGE_SCALE,
    CriticWeight,
    NStep,
    TargetRate,
    ValueMethod,
    WithTarget,
    critic_of,
    taken,
)

MAX_WEIGHT = 100.0  # The paper's bound on an advantage weight.


class QAndV(ActorCritic):
    """Q `[B, A]` and V `[B]` on one trunk. V is detached in Q, so the Q loss does not train it."""

    policy: Policy  # The trunk. Its head gives the advantages.

    def heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        values = self.value_head(features)
        return values.detach() + ADVANTAGE_SCALE * self.policy.head(features), values[:, 0]

    def forward(self, stacks: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.heads(self.policy.trunk(stacks))


class IQLNetworks(WithTarget):
    """A critic, its target, and a policy.

    Args:
        shared_trunk: Whether the critic uses the encoder and MLP of `policy`, which is a `Policy`.
    """

    def __init__(self, policy: Any, critic: QAndV, shared_trunk: bool = False) -> None:
        if shared_trunk:
            critic.policy.encoder, critic.policy.readout = policy.encoder, policy.readout
        super().__init__(critic)
        self.policy, self.shared_trunk = policy, shared_trunk

    def forward(self, stacks: Tensor) -> Tensor:
        return self.policy(stacks)

    def q_value_and_logits(self, stacks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Q `[B, A]`, V `[B]` and the policy's logits `[B, A]`."""
        features = self.online.policy.trunk(stacks)
        q, value = self.online.heads(features)
        return q, value, self.policy.head(features) if self.shared_trunk else self.policy(stacks)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


class ImplicitQ(ValueMethod):
    """V is an upper expectile of the data's Q, and the policy is advantage-weighted cloning."""

    CROPPED = True
    SAMPLES = True

    steps: Updates = 4_000
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.03
    discount: Discount = 0.98
    n_step: NStep = 5
    target_rate: TargetRate = 0.03
    critic_weight: CriticWeight = 10.0
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile (tau) of Q that V learns.")
    beta: float = Field(3.0, ge=0, description="The inverse temperature of the advantage weights.")
    shared_trunk: bool = Field(
        False,
        description="Let the policy and the critic share one encoder and MLP. Updates are faster, "
        "and scores rise on some tasks and fall on others.",
    )

    def network(self, own: nn.Module | None) -> IQLNetworks:
        if own is not None:
            self.refuse_changed("shared_trunk", because="your own network has a separate critic")
        config = PolicyConfig(sparse_encoder=self.sparse_encoder)
        policy, critic = new_policy(config, own), QAndV(Policy(config))
        return IQLNetworks(policy, critic, self.shared_trunk)

    def player(self, network: IQLNetworks) -> PolicyNetwork:
        return network.policy

    @sharing_scans()
    def losses(self, network: IQLNetworks, batch: Transitions, step: int) -> dict[str, Term]:
        with torch.no_grad():
            target_q, _ = network.target(batch.observations)
            _, next_value = network.online(batch.next_observations)
            td_target = batch.rewards + batch.discounts * next_value
        q, value, logits = network.q_value_and_logits(batch.observations)
        advantage, size = taken(target_q, batch.actions) - value, len(batch)
        weight = (self.beta * advantage.detach()).exp().clamp(max=MAX_WEIGHT)
        nll = F.cross_entropy(logits, batch.actions, reduction="none")
        return {
            "q": Term(F.mse_loss(taken(q, batch.actions), td_target), size, self.critic_weight),
            "v": Term(expectile_loss(advantage, self.expectile), size, self.critic_weight),
            "policy": Term((weight * nll).mean(), size),
        }

    def critic(self, network: IQLNetworks, is_whole: bool) -> Critic:
        if not is_whole:
            return critic_of(network, lambda stacks: {}, False)
        note = "They are the critic's, and a separate policy chooses the action."
        return critic_of(network, lambda stacks: {"q": network.online(stacks)[0]}, True, note)
