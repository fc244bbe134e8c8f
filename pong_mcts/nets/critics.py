"""Networks of action values. Each takes uint8 `[B, 4, 96, 96, 3]`."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from pong_mcts.nets.actor_critic import ActorCritic
from pong_mcts.nets.policy import Policy, PolicyConfig

# A typical gap between two actions' values, when a point is worth 1. Networks give gaps in this
# unit, so that they learn them as readily as a policy learns its logits.
UNIT = 0.03


def taken(action_values: Tensor, actions: Tensor) -> Tensor:
    """`[B]` from `[B, A]`."""
    return action_values.gather(1, actions[:, None])[:, 0]


class DuellingQ(ActorCritic):
    """Action values `[B, A]`: a state's value, plus the policy's scores about their mean."""

    def forward(self, stacks: Tensor) -> Tensor:  # type: ignore[override]
        (scores,), (values,) = super().forward(stacks[None], None, None)
        return values[:, None] + UNIT * (scores - scores.mean(1, keepdim=True))


class QAndV(ActorCritic):
    """Action values `[B, A]`, and state values `[B]`, which the action values' loss leaves be."""

    def __init__(self) -> None:
        super().__init__(Policy(PolicyConfig()))

    def forward(self, stacks: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        (scores,), (values,) = super().forward(stacks[None], None, None)
        return values.detach()[:, None] + UNIT * scores, values


class WithTarget(nn.Module):
    """A network, and a copy without gradients that trails it."""

    def __init__(self, online: Any) -> None:
        super().__init__()
        self.online, self.target = online, deepcopy(online).requires_grad_(False).eval()
