"""What the offline loop asks of a method."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field
from torch import Tensor, nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.nets.custom import new_policy
from pong_mcts.ops.losses import Term, search_targets
from pong_mcts.train.optimiser import learning_rate
from pong_mcts.train.settings import Settings

Temperature = Annotated[
    float | None, Field(ge=0, le=100, description="That the policy plays at. If left out, 0.25.")
]


class Method(Settings):
    """An offline method: its settings as fields, its network and its loss.

    Only `losses` must be written. The rest suits a feed-forward policy on single steps.

    Attributes:
        CONFIG: The config that it reads unless told otherwise.
        COLUMNS: Those that it needs, beside frames and actions.
        TAKES_NETWORK: Whether it can train a user's network.
        ONLY_COURTS: Whether its own network and losses can do with `court(frames)` for frames.
            It counts only for a method of our table, since a subclass may read more.
        ROUND: Updates on each batch of the loader.
    """

    CONFIG: ClassVar[str] = "light"
    COLUMNS: ClassVar[tuple[str, ...]] = ()
    TAKES_NETWORK: ClassVar[bool] = True
    ONLY_COURTS: ClassVar[bool] = False
    ROUND: ClassVar[int] = 1

    games: int | None = Field(None, ge=1, description="Train on only N games, the first ones.")
    spread: bool = Field(False, description="Spread those N games evenly over the split.")
    temperature: Temperature = None

    def label(self, name: str) -> str:
        """For tables: `name`, and the settings that are not the defaults."""
        usual = self.defaults() | {"seed": self.seed}
        return " ".join([name, *(f"{k}={value}" for k, value in self if value != usual[k])])

    def needs(self) -> tuple[str, ...]:
        """`COLUMNS`, and those that these settings ask for."""
        return self.COLUMNS

    def for_games(self, returns: Mapping[int, float]) -> tuple[Self, list[int]]:
        """From each game's return by its id: the settings to train with, and the games to use."""
        return self, list(returns)

    def adapted(self, columns: Collection[str]) -> Self:
        """These settings, with those filled in that depend on the data's columns."""
        return self

    def for_gumbel(self) -> Self:
        """These settings, for games whose visit counts rank the actions and are no policy."""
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

    def prepare(self, network: Any, batch: Any) -> Any:
        """What `losses` gets in place of `batch`, in each update of its round."""
        return batch

    @abstractmethod
    def losses(self, network: Any, batch: Any, step: int) -> dict[str, Term]:
        """The terms whose weighted sum update number `step` descends."""

    def after_update(self, network: Any) -> None:
        """Called after each update, as for a target network to follow."""

    def logits(self, player: Any, batch: Batch) -> Tensor:
        """`[B, T, A]`, the player's scores on held-out steps."""
        return player(batch.observations, batch.lengths)[0]

    def targets(self, batch: Batch) -> Tensor:
        """`[B, T, A]` probabilities, whose favourite action counts as right for the accuracy."""
        return search_targets(batch.actions, batch.visit_counts)
