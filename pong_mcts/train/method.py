"""What the offline loop asks of a method."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import Field
from torch import Tensor, nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.nets.custom import new_policy
from pong_mcts.ops.losses import Term, search_targets
from pong_mcts.train.optimiser import learning_rate
from pong_mcts.train.settings import Settings


class Method(Settings):
    """An offline method: its settings as fields, its network and its loss.

    Only `losses` must be written. The rest suits a feed-forward policy on single steps.

    Attributes:
        CONFIG: The config that it reads unless told otherwise.
        COLUMNS: Those that it needs, beside frames and actions.
    """

    CONFIG: ClassVar[str] = "light"
    COLUMNS: ClassVar[tuple[str, ...]] = ()

    games: int | None = Field(None, ge=1, description="Train on only N games, the first ones.")
    spread: bool = Field(False, description="Spread those N games evenly over the split.")

    def adapted(self, columns: Collection[str]) -> Self:
        """These settings, with those filled in that depend on the data's columns."""
        return self

    def loader(self) -> partial[Loader[Any]]:
        """`make_loader` with its sizes. The loop adds the data, the seed and a stack of 4."""
        return partial(make_loader, batch_size=self.batch, window=1)

    def network(self, own: nn.Module | None) -> nn.Module:
        """All that is trained: from random weights, or around the user's `own` network."""
        return new_policy("none", own)

    def player(self, network: Any) -> nn.Module:
        """The part of the network that plays, and is saved as the run's model.

        If it is none of ours, it must map stacks to scores, as a user's network does.
        """
        return network

    def calibrate(self, network: Any, batches: Sequence[Any]) -> None:
        """Called before training with the first batch, in a part for each rank."""

    def rate(self, step: int) -> float:
        return learning_rate(self.learning_rate, step, self.steps)

    @abstractmethod
    def losses(self, network: Any, batch: Any, step: int) -> dict[str, Term]:
        """The terms whose weighted sum update number `step` descends."""

    def targets(self, batch: Batch) -> Tensor:
        """`[B, T, A]` probabilities, whose favourite action counts as right for the accuracy."""
        return search_targets(batch.actions, batch.visit_counts)
