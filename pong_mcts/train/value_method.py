"""What the methods that learn action values from transitions share."""

from abc import abstractmethod
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from pong_mcts.batching.loader import Loader
from pong_mcts.batching.transitions import Transitions, make_transitions
from pong_mcts.errors import UsageError, summary
from pong_mcts.game.agent import Critic
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.optimiser import soft_update
from pong_mcts.spec import STATE_FILE
from pong_mcts.train.method import Method
from pong_mcts.train.settings import Discount

# A typical gap between two actions' values, when a point is worth 1. Networks give advantages in
# this unit, so that they learn them as readily as a policy learns its logits.
ADVANTAGE_SCALE = 0.03

NStep = Annotated[int, Field(ge=1, le=100, description="The n of the n-step TD target.")]
TargetRate = Annotated[
    float, Field(gt=0, le=1, description="The rate (tau) of the target network's soft update.")
]
CriticWeight = Annotated[
    float,
    Field(gt=0, description="The weight of the squared value errors, which are small in Pong."),
]


def taken(action_values: Tensor, actions: Tensor) -> Tensor:
    """The values `[B]` of `actions`, from `[B, A]`."""
    return action_values.gather(1, actions[:, None])[:, 0]


class WithTarget(nn.Module):
    """An online network and its target network."""

    def __init__(self, online: Any) -> None:
        super().__init__()
        self.online = online
        try:
            with torch.no_grad():  # Or else a TorchScript module's copies are not leaf tensors.
                self.target = deepcopy(online).requires_grad_(False).eval()
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"The network cannot be copied to make a target network ({summary(error)})."
            ) from None

    def forward(self, stacks: Tensor) -> Any:
        """The scores `[B, A]` that it plays by."""
        return self.online(stacks)


class ValueMethod(Method):
    """A method whose network is a `WithTarget`, and whose batches are `Transitions`."""

    CONFIG = "mixed"
    COLUMNS = ("reward",)

    discount: Discount
    n_step: NStep
    target_rate: TargetRate
    critic_weight: CriticWeight

    def loader(self) -> partial[Loader[Transitions]]:
        sums = {"n_step": self.n_step, "discount": self.discount, "stop_at_points": True}
        return partial(make_transitions, batch_size=self.batch, **sums)  # type: ignore[arg-type]

    def after_update(self, network: WithTarget) -> None:
        soft_update(network.target, network.online, self.target_rate)

    @abstractmethod
    def critic(self, network: Any, is_whole: bool) -> Critic:
        """Its Q-values, for the game page. Unless `is_whole`, only the player has its weights."""


def critic_of(
    network: nn.Module, outputs: Callable[[Tensor], dict[str, Any]], has_q: bool, note: str = ""
) -> Critic:
    """A `Critic` that reports the `outputs` of `network` for stacks of frames."""

    @torch.no_grad()
    def estimate(stacks: np.ndarray) -> dict[str, np.ndarray]:
        found = outputs(torch.from_numpy(stacks).to(device_of(network)))
        return {name: values.cpu().numpy() for name, values in found.items()}

    meaning = "The Q-values are its learned estimates of the next point, discounted."
    missing = f"Its Q-values need the run's {STATE_FILE}, which could not be read beside the model."
    return Critic(f"{meaning if has_q else missing} {note}".strip(), estimate)
