"""Players without search: a trained policy, and random play."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pong_mcts.errors import UsageError
from pong_mcts.game.play import Decision
from pong_mcts.nets.checkpoint import Player
from pong_mcts.spec import NUM_ACTIONS

# Without sticky actions a greedy player can lose one rally over and over. Sampling breaks that.
TEMPERATURE = 0.25


class PolicyAgent:
    """Samples the policy at `temperature`; 0 plays its favourite action."""

    def __init__(self, policy: Player, temperature: float = TEMPERATURE, sha256: str = "") -> None:
        if not 0 <= temperature <= 100:
            raise UsageError(f"temperature must be from 0 to 100, got {temperature!r}.")
        self.policy, self.temperature, self.sha256 = policy.eval(), temperature, sha256

    @torch.inference_mode()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        logits, memories = self.policy(torch.from_numpy(stacks)[:, None], state=memories)
        if self.temperature == 0:
            return Decision(np.eye(NUM_ACTIONS)[logits[:, 0].argmax(1).numpy()], memories)
        return Decision((logits[:, 0].double() / self.temperature).softmax(1).numpy(), memories)


class RandomAgent:
    """Every action with the same chance."""

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        return Decision(np.full((len(stacks), NUM_ACTIONS), 1 / NUM_ACTIONS))
