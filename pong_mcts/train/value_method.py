"""What the methods that learn action values from transitions share."""

from functools import partial
from typing import Annotated

from pydantic import Field

from pong_mcts.batching.loader import Loader
from pong_mcts.batching.transitions import Transitions, make_transitions
from pong_mcts.nets.critics import WithTarget
from pong_mcts.train.method import Method
from pong_mcts.train.optimiser import follow
from pong_mcts.train.settings import Decay, Rate

Discount = Annotated[
    float, Field(ge=0, le=1, description="Of values, which stop at the next point.")
]


class ValueMethod(Method):
    """A method whose network is a `WithTarget`, and whose batches are `Transitions`."""

    CONFIG = "mixed"
    COLUMNS = ("reward",)
    ONLY_COURTS = True

    discount: Discount = 0.98
    n_step: int = Field(5, ge=1, le=100, description="Steps of rewards before a value stands in.")
    target_rate: float = Field(
        0.03, gt=0, le=1, description="How far the target network follows in each update."
    )
    learning_rate: Rate = 2.5e-3
    weight_decay: Decay = 0.03

    def loader(self) -> partial[Loader[Transitions]]:
        sums = {"n_step": self.n_step, "discount": self.discount, "stop_at_points": True}
        return partial(make_transitions, batch_size=self.batch, **sums)  # type: ignore[arg-type]

    def after_update(self, network: WithTarget) -> None:
        follow(network.target, network.online, self.target_rate)
