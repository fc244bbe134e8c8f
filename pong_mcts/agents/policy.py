"""Players without search: a trained policy, and random play."""

from collections.abc import Sequence
from copy import copy
from numbers import Real
from typing import Any, Self

import numpy as np
import torch

from pong_mcts.errors import ShapeError, UsageError
from pong_mcts.game.play import Agent, Decision
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.policy import Policy, PolicyNetwork
from pong_mcts.spec import NUM_ACTIONS

# Without sticky actions a greedy player can lose one rally over and over. Sampling breaks that.
TEMPERATURE = 0.25


def _check_temperature(temperature: float) -> None:
    if not (isinstance(temperature, Real) and 0 <= temperature <= 100):
        raise UsageError(f"temperature must be from 0 to 100, got {temperature!r}.")


class SamplingAgent(Agent):
    """Samples from the softmax of a network's scores at `temperature`; 0 plays the highest."""

    temperature: float = 0.0

    def with_temperature(self, temperature: float) -> Self:
        _check_temperature(temperature)
        agent = copy(self)
        agent.temperature = temperature
        return agent

    def decision(self, scores: torch.Tensor, memories: Sequence[Any] | None = None) -> Decision:
        """From scores `[B, A]`."""
        scores = scores.cpu().double()
        if scores.isnan().any():
            raise ShapeError("The policy gave NaN for its scores, so it cannot choose an action.")
        if self.temperature == 0:
            probabilities = np.eye(NUM_ACTIONS)[scores.argmax(1).numpy()]
        else:
            probabilities = (scores / self.temperature).softmax(1).numpy()
        return Decision(probabilities, memories, scores=scores.numpy())


class PolicyAgent(SamplingAgent):
    """Plays a `PolicyNetwork`. Its memory of a game is the network's recurrent state."""

    storable = True

    def __init__(self, policy: PolicyNetwork, temperature: float) -> None:
        _check_temperature(temperature)
        self.policy = self.network = policy.eval()
        self.name, self.temperature = type(policy).__name__, temperature
        self.takes_cropped = type(policy) is Policy

    @torch.no_grad()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        observations = torch.from_numpy(stacks)[:, None].to(device_of(self.policy))
        logits, memories = self.policy(observations, state=memories)
        return self.decision(logits[:, 0], memories)


class RandomAgent(Agent):
    """Uniformly random play."""

    name, takes_cropped = "random", True

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        return Decision(np.full((len(stacks), NUM_ACTIONS), 1 / NUM_ACTIONS))
