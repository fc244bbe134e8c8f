"""Discrete conservative Q-learning (Kumar et al., arXiv 2006.04779), on double Q-learning."""

import torch
from pydantic import Field
from torch import nn
from torch.nn import functional as F

from pong_mcts.batching.transitions import Transitions
from pong_mcts.nets.checkpoint import PolicyNetwork
from pong_mcts.nets.critics import UNIT, DuellingQ, WithTarget, taken
from pong_mcts.nets.custom import new_policy
from pong_mcts.ops.losses import Term
from pong_mcts.train.method import Temperature
from pong_mcts.train.settings import Updates
from pong_mcts.train.value_method import ValueMethod


class ConservativeQ(ValueMethod):
    """The temporal-difference error, plus a term that holds down actions the data did not take."""

    steps: Updates = 3_000
    conservatism: float = Field(
        0.02, ge=0, description="The weight of the conservative term, beside the squared error."
    )
    temperature: Temperature = 0.0

    def network(self, own: nn.Module | None) -> WithTarget:
        return WithTarget(DuellingQ(new_policy("none", own)))

    def player(self, network: WithTarget) -> PolicyNetwork:
        return network.online.policy

    def losses(self, network: WithTarget, batch: Transitions, step: int) -> dict[str, Term]:
        with torch.no_grad():
            best = network.online(batch.next_observations).argmax(1)
            following = taken(network.target(batch.next_observations), best)
            targets = batch.rewards + batch.discounts * following
        values = network.online(batch.observations)
        # The paper's logsumexp(Q) - Q(data), with Q in units of a typical gap between actions.
        excess = F.cross_entropy(values / UNIT, batch.actions)
        return {
            "value": Term(F.mse_loss(taken(values, batch.actions), targets), len(batch), 10.0),
            "conservative": Term(excess, len(batch), 10.0 * self.conservatism),
        }
