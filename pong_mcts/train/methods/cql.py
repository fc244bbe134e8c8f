"""Discrete conservative Q-learning (Kumar et al., arXiv 2006.04779), on double Q-learning."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.transitions import Transitions
from pong_mcts.game.agent import Critic
from pong_mcts.nets.frames import sharing_scans
from pong_mcts.nets.policy import ActorCritic, PolicyConfig, PolicyNetwork, new_policy
from pong_mcts.ops.losses import Term
from pong_mcts.train.method import Temperature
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


class DuellingQ(ActorCritic):
    """Q `[B, A]` from stacks of frames: V plus the policy's logits, centred, as advantages."""

    def forward(self, stacks: Tensor) -> Tensor:  # type: ignore[override]
        (advantages,), (values,) = super().forward(stacks[None])
        return values[:, None] + ADVANTAGE_SCALE * (advantages - advantages.mean(1, keepdim=True))


class ConservativeQ(ValueMethod):
    """The TD error, plus a penalty that lowers the values of actions that the data did not take."""

    CROPPED = True
    EXPERT_DEFAULTS: ClassVar = {"alpha": 1.0}

    steps: Updates = 4_000
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.03
    discount: Discount = 0.98
    n_step: NStep = 5
    target_rate: TargetRate = 0.03
    critic_weight: CriticWeight = 10.0
    alpha: float = Field(
        0.02, ge=0, description="The weight of the conservative penalty, relative to the TD error."
    )
    temperature: Temperature = 0.0

    def network(self, own: nn.Module | None) -> WithTarget:
        policy = new_policy(PolicyConfig(sparse_encoder=self.sparse_encoder), own)
        return WithTarget(DuellingQ(policy, self.sparse_encoder))

    def player(self, network: WithTarget) -> PolicyNetwork:
        return network.online.policy

    @sharing_scans()
    def losses(self, network: WithTarget, batch: Transitions, step: int) -> dict[str, Term]:
        with torch.no_grad():
            next_actions = network.online(batch.next_observations).argmax(1)
            next_q = taken(network.target(batch.next_observations), next_actions)
            td_target = batch.rewards + batch.discounts * next_q
        q = network.online(batch.observations)
        td_loss = F.mse_loss(taken(q, batch.actions), td_target)
        # The paper's logsumexp(Q) - Q(s, a), with Q in units of a typical advantage.
        penalty = F.cross_entropy(q / ADVANTAGE_SCALE, batch.actions)
        return {
            "value": Term(td_loss, len(batch), self.critic_weight),
            "conservative": Term(penalty, len(batch), self.critic_weight * self.alpha),
        }

    def critic(self, network: WithTarget, is_whole: bool) -> Critic:
        def outputs(stacks: Tensor) -> dict[str, Tensor]:
            q = network.online(stacks)
            return {"q": q} if is_whole else {"advantage": q - q.mean(1, keepdim=True)}

        note = "" if is_whole else "An advantage is a Q-value minus the mean of all six."
        return critic_of(network, outputs, is_whole, note)
