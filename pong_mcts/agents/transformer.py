"""A Decision Transformer as an agent. It is asked for its target less what it has scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.policy import check_temperature, probabilities_of
from pong_mcts.game.play import Decision
from pong_mcts.nets.custom import device_of
from pong_mcts.nets.transformer import DecisionTransformer


@dataclass
class _Past:
    """One game's latest steps. `returns` and `actions` have a place for the step to come."""

    returns: list[float]
    actions: list[int] = field(default_factory=lambda: [0])
    seen: list[Tensor] = field(default_factory=list)
    steps: int = 0


class TransformerAgent:
    """Samples the network's actions at `temperature`."""

    def __init__(self, policy: DecisionTransformer, temperature: float, sha256: str = "") -> None:
        check_temperature(temperature)
        self.policy, self.temperature, self.sha256 = policy.eval(), temperature, sha256
        self._games: list[_Past] = []

    @torch.inference_mode()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        config, device = self.policy.config, device_of(self.policy)
        games = self._games = [past or _Past([config.target_return]) for past in memories]
        seen = self.policy.see(torch.from_numpy(stacks)[:, None].to(device))
        for past, (now,) in zip(games, seen, strict=True):
            past.seen.append(now)
            for steps in (past.seen, past.returns, past.actions):
                del steps[: -config.context]
        # The games of a block began together, so their pasts are equally long.
        logits = self.policy(
            torch.stack([step for past in games for step in past.seen]).unflatten(
                0, (len(games), -1)
            ),
            torch.tensor([past.returns for past in games], dtype=torch.float32, device=device),
            torch.tensor([past.actions for past in games], device=device),
            games[0].steps + torch.arange(1 - len(games[0].seen), 1, device=device)[None],
        )
        return Decision(probabilities_of(logits[:, -1], self.temperature), games)

    def observe(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        for past, action, reward in zip(
            self._games, actions.tolist(), rewards.tolist(), strict=True
        ):
            past.actions[-1:] = action, 0
            past.returns.append(past.returns[-1] - reward)
            past.steps += 1
