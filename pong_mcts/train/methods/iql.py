"""Discrete implicit Q-learning (Kostrikov et al., arXiv 2110.06169)."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.transitions import Transitions
from pong_mcts.nets.actor_critic import ActorCritic
from pong_mcts.nets.custom import new_policy
from pong_mcts.nets.policy import Policy, PolicyConfig, PolicyNetwork
from pong_mcts.ops.losses import Term
from pong_mcts.train.settings import Updates
from pong_mcts.train.value_method import ADVANTAGE_SCALE, ValueMethod, WithTarget, taken

MAX_WEIGHT = 100.0  # The paper's bound on an advantage weight.


class QAndV(ActorCritic):
    """Q `[B, A]` and V `[B]` on one trunk. V is detached in Q, so the Q loss does not train it."""

    def forward(self, stacks: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        (advantages,), (values,) = super().forward(stacks[None], None, None)
        return values.detach()[:, None] + ADVANTAGE_SCALE * advantages, values


class IQLNetworks(WithTarget):
    """A critic, its target, and a policy that shares no weights with them."""

    def __init__(self, policy: PolicyNetwork, critic: QAndV) -> None:
        super().__init__(critic)
        self.policy = policy


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


class ImplicitQ(ValueMethod):
    """V is an upper expectile of the data's Q, and the policy is advantage-weighted cloning."""

    CROPPED = True
    RENAMED = ValueMethod.RENAMED | {"sharpness": "beta"}

    steps: Updates = 2_000
    expectile: float = Field(0.7, gt=0, lt=1, description="The expectile (tau) of Q that V learns.")
    beta: float = Field(30.0, ge=0, description="The inverse temperature of the advantage weights.")

    def network(self, own: nn.Module | None) -> IQLNetworks:
        config = PolicyConfig(sparse_encoder=self.sparse_encoder)
        return IQLNetworks(new_policy(config, own), QAndV(Policy(config)))

    def player(self, network: IQLNetworks) -> PolicyNetwork:
        return network.policy

    def losses(self, network: IQLNetworks, batch: Transitions, step: int) -> dict[str, Term]:
        with torch.no_grad():
            target_q = taken(network.target(batch.observations)[0], batch.actions)
            td_target = batch.rewards + batch.discounts * network.online(batch.next_observations)[1]
        q, value = network.online(batch.observations)
        advantage, size = target_q - value, len(batch)
        weight = (self.beta * advantage.detach()).exp().clamp(max=MAX_WEIGHT)
        logits, _ = network.policy(batch.observations[:, None])
        nll = F.cross_entropy(logits[:, 0], batch.actions, reduction="none")
        return {
            "q": Term(F.mse_loss(taken(q, batch.actions), td_target), size, self.critic_weight),
            "v": Term(expectile_loss(advantage, self.expectile), size, self.critic_weight),
            "policy": Term((weight * nll).mean(), size),
        }
