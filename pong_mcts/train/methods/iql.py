"""Discrete implicit Q-learning (Kostrikov et al., arXiv 2110.06169)."""

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from pong_mcts.batching.transitions import Transitions
from pong_mcts.nets.checkpoint import PolicyNetwork
from pong_mcts.nets.critics import QAndV, WithTarget, taken
from pong_mcts.nets.custom import new_policy
from pong_mcts.ops.losses import Term
from pong_mcts.train.settings import Updates
from pong_mcts.train.value_method import ValueMethod

MAX_WEIGHT = 100.0


class ImplicitNetworks(WithTarget):
    """A critic, its target, and a policy that shares nothing with them."""

    def __init__(self, policy: PolicyNetwork) -> None:
        super().__init__(QAndV())
        self.policy = policy


class ImplicitQ(ValueMethod):
    """V is an upper expectile of the data's Q, and the policy clones actions by their advantage."""

    steps: Updates = 2_000
    expectile: float = Field(0.7, gt=0, lt=1, description="Of Q, which V learns.")
    sharpness: float = Field(30.0, ge=0, description="What advantages are multiplied by.")

    def network(self, own: nn.Module | None) -> ImplicitNetworks:
        return ImplicitNetworks(new_policy("none", own))

    def player(self, network: ImplicitNetworks) -> PolicyNetwork:
        return network.policy

    def losses(self, network: ImplicitNetworks, batch: Transitions, step: int) -> dict[str, Term]:
        with torch.no_grad():
            settled = taken(network.target(batch.observations)[0], batch.actions)
            targets = batch.rewards + batch.discounts * network.online(batch.next_observations)[1]
        action_values, values = network.online(batch.observations)
        gaps, size = settled - values, len(batch)
        tilts = torch.where(gaps > 0, self.expectile, 1 - self.expectile)
        weights = (self.sharpness * gaps.detach()).exp().clamp(max=MAX_WEIGHT)
        logits, _ = network.policy(batch.observations[:, None])
        surprises = F.cross_entropy(logits[:, 0], batch.actions, reduction="none")
        return {
            "q": Term(F.mse_loss(taken(action_values, batch.actions), targets), size, 10.0),
            "v": Term((tilts * gaps.square()).mean(), size, 10.0),
            "policy": Term((weights * surprises).mean(), size),
        }
