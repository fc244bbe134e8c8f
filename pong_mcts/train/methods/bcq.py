"""Discrete batch-constrained Q-learning (Fujimoto et al., arXiv 1910.01708)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.transitions import Transitions
from pong_mcts.game.agent import Critic
from pong_mcts.nets.frames import sharing_scans
from pong_mcts.nets.policy import Policy, PolicyConfig, PolicyNetwork
from pong_mcts.ops.losses import Term
from pong_mcts.spec import NUM_ACTIONS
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

_RULED_OUT = -1e4  # The score of an action that the behaviour model finds too unlikely.


class BCQNetwork(PolicyNetwork):
    """A model G of the behaviour policy, and a duelling Q head on its features."""

    def __init__(self, config: PolicyConfig, threshold: float) -> None:
        super().__init__()
        self.behaviour, self.threshold = Policy(config), threshold
        self.q_head = nn.Linear(config.width, 1 + NUM_ACTIONS)
        for parameter in self.q_head.parameters():
            nn.init.zeros_(parameter)

    def q_and_logits(self, stacks: Tensor) -> tuple[Tensor, Tensor]:
        """Q and G's logits, each `[B, A]`, from stacks of frames."""
        features = self.behaviour.trunk(stacks)
        value, advantages = self.q_head(features).split([1, NUM_ACTIONS], dim=1)
        q = value + ADVANTAGE_SCALE * (advantages - advantages.mean(1, keepdim=True))
        return q, self.behaviour.head(features)

    def scores(self, stacks: Tensor) -> Tensor:
        """Scaled Q `[B, A]`, for the actions with G(a|s) / max G(.|s) >= threshold."""
        q, logits = self.q_and_logits(stacks)
        allowed = (logits - logits.amax(1, keepdim=True)).exp() >= self.threshold
        return (q / ADVANTAGE_SCALE).where(allowed, _RULED_OUT)


class BatchConstrainedQ(ValueMethod):
    """Double Q-learning that maximises only over actions that are likely in the data."""

    TAKES_NETWORK = False
    CROPPED = True
    EXPERT_DEFAULTS: ClassVar = {"threshold": 0.8}

    steps: Updates = 4_000
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.03
    discount: Discount = 0.98
    n_step: NStep = 5
    target_rate: TargetRate = 0.03
    critic_weight: CriticWeight = 10.0
    threshold: float = Field(
        0.1,
        ge=0,
        le=1,
        description="How likely an action must be, relative to the most likely one. 0 gives "
        "Q-learning, and 1 gives cloning.",
    )
    temperature: Temperature = 0.0

    def network(self, own: nn.Module | None) -> WithTarget:
        config = PolicyConfig(sparse_encoder=self.sparse_encoder)
        return WithTarget(BCQNetwork(config, self.threshold))

    def player(self, network: WithTarget) -> BCQNetwork:
        return network.online

    @sharing_scans()
    def losses(self, network: WithTarget, batch: Transitions, step: int) -> dict[str, Term]:
        with torch.no_grad():
            next_actions = network.online(batch.next_observations).argmax(1)
            next_q = taken(network.target.q_and_logits(batch.next_observations)[0], next_actions)
            td_target = batch.rewards + batch.discounts * next_q
        q, logits = network.online.q_and_logits(batch.observations)
        td_loss = F.mse_loss(taken(q, batch.actions), td_target)
        return {
            "value": Term(td_loss, len(batch), self.critic_weight),
            "behaviour": Term(F.cross_entropy(logits, batch.actions), len(batch)),
        }

    def critic(self, network: WithTarget, is_whole: bool) -> Critic:
        def outputs(stacks: Tensor) -> dict[str, Tensor]:
            q, logits = network.online.q_and_logits(stacks)
            return {"q": q, "behaviour": logits.softmax(1)}

        note = (
            "It chooses among the actions whose probability under its behaviour model is at least "
            f"{self.threshold:g} times the highest."
        )
        return critic_of(network, outputs, True, note)
