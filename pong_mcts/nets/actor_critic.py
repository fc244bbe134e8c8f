"""A policy with a value head, as IMPALA's learner calls it."""

from typing import Any

from torch import Tensor, nn

from pong_mcts.nets.custom import CustomPolicy
from pong_mcts.nets.frames import court
from pong_mcts.nets.policy import Policy, PolicyConfig


class ActorCritic(nn.Module):
    """`policy`, and a value head on its features.

    A user's network does not expose its features. Its values are its second output if it has
    one, and otherwise come from a separate critic of ours.
    """

    def __init__(self, policy: Policy | CustomPolicy, sparse_encoder: bool = False) -> None:
        super().__init__()
        self.policy = policy
        if isinstance(policy, Policy):
            self.value_head = nn.Linear(policy.config.width, 1)
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        elif not policy.gives_values:
            self.critic = Policy(PolicyConfig(sparse_encoder=sparse_encoder))

    def forward(self, stacks: Tensor, state: Any, resets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Logits and values from uint8 `[T, B, 4, 96, 96, 3]`, or from its `court`."""
        if isinstance(self.policy, CustomPolicy):
            logits, values = self.policy.outputs(stacks)
            return logits, self.critic(stacks)[0][..., 0] if values is None else values
        features, _ = self.policy.features(court(stacks), state, resets=resets)
        return self.policy.head(features), self.value_head(features).squeeze(-1)
