"""Players without search: a trained policy, and random play."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from pong_mcts.errors import ShapeError, UsageError
from pong_mcts.game.play import Decision
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.spec import NUM_ACTIONS

# Without sticky actions a greedy player can lose one rally over and over. Sampling breaks that.
TEMPERATURE = 0.25


def check_temperature(temperature: float) -> None:
    if not (isinstance(temperature, Real) and 0 <= temperature <= 100):
        raise UsageError(f"temperature must be from 0 to 100, got {temperature!r}.")


def probabilities_of(scores: torch.Tensor, temperature: float) -> np.ndarray:
    """`[B, A]`: the softmax of `scores` at `temperature`; at 0, all on the highest."""
    if temperature == 0:
        return np.eye(NUM_ACTIONS)[scores.argmax(1).cpu().numpy()]
    return (scores.cpu().double() / temperature).softmax(1).numpy()


class PolicyAgent:
    """Samples the policy at `temperature`; 0 plays its most likely action."""

    def __init__(
        self, policy: PolicyNetwork, temperature: float = TEMPERATURE, sha256: str = ""
    ) -> None:
        check_temperature(temperature)
        self.policy, self.temperature, self.sha256 = policy.eval(), temperature, sha256

    @torch.no_grad()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        observations = torch.from_numpy(stacks)[:, None].to(device_of(self.policy))
        logits, memories = self.policy(observations, state=memories)
        if logits.isnan().any():
            raise ShapeError("The policy gave NaN for its scores, so it cannot choose an action.")
        return Decision(probabilities_of(logits[:, 0], self.temperature), memories)


class RandomAgent:
    """Uniformly random play."""

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        return Decision(np.full((len(stacks), NUM_ACTIONS), 1 / NUM_ACTIONS))
