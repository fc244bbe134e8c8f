"""Behaviour cloning: from pixels, predict what the player chose, in all games or in the best."""

import math
from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal, Self

from pydantic import Field
from torch import Tensor, nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import DataError
from pong_mcts.nets.policy import PolicyConfig, new_policy
from pong_mcts.ops.losses import Term, cloning_loss, search_targets
from pong_mcts.train.method import Method
from pong_mcts.train.settings import Core, Decay, Rate, Updates


class Imitation(Method):
    """A method that learns the search's visit counts, or the action that was taken."""

    SAMPLES = True

    labels: Literal["search", "choice", "action"] = Field(
        "search",
        description="What is cloned: search (the visit counts, where the data has them), choice "
        "(the action that the search chose) or action (the one taken). For games of Gumbel search, "
        "search means choice.",
    )

    def needs(self) -> tuple[str, ...]:
        asked = self.labels != "action" and "labels" in self.model_fields_set
        return self.COLUMNS + ("visit_counts",) * asked

    def adapted(self, columns: Collection[str]) -> Self:
        if self.labels == "choice" and "search_path" not in columns:
            raise DataError("This data has no search, so no choice to learn. Use `action`.")
        return self

    def for_gumbel(self) -> Self:
        return self.model_copy(update={"labels": "choice"}) if self.labels == "search" else self

    def targets(self, batch: Batch) -> Tensor:
        if self.labels == "choice":
            assert batch.search_paths is not None
            chosen = batch.search_paths[..., 0].long()
            return search_targets(chosen.where(chosen >= 0, batch.actions), None)
        counts = batch.visit_counts if self.labels == "search" else None
        return search_targets(batch.actions, counts)


class Cloning(Imitation):
    """Cross-entropy against the search's visit counts, or against the action that was taken."""

    CROPPED = True

    steps: Updates = 4_000
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.1
    core: Core = Field("none", description="A recurrent core: none, normal, pytorch or gru.")
    window: int = Field(8, ge=1, description="With a recurrent core, the steps in a sequence.")
    burn_in: int = Field(2, ge=0, description="With a recurrent core, the burn-in steps.")

    def loader(self) -> partial[Loader[Batch]]:
        if self.core == "none":
            self.refuse_changed("window", "burn_in", because="there is no core")
            return super().loader()
        size = self.windows_in_batch(self.window)
        return partial(make_loader, batch_size=size, window=self.window, burn_in=self.burn_in)

    def network(self, own: nn.Module | None) -> nn.Module:
        return new_policy(PolicyConfig(self.core, sparse_encoder=self.sparse_encoder), own)

    def losses(self, network: nn.Module, batch: Batch, step: int) -> dict[str, Term]:
        logits, _ = network(batch.observations, batch.lengths)
        mask = batch.labels.assistant_mask.bool()
        return {"loss": Term(cloning_loss(logits, self.targets(batch), mask), mask.sum())}


class FilteredCloning(Cloning):
    """Cloning, on the games with the highest returns. Of equal games it takes the earlier.

    Chen et al. (arXiv 2106.01345) call it percentile cloning.
    """

    CONFIG = "mixed"
    COLUMNS = ("reward",)
    CROPPED = True

    share: float = Field(
        0.9, gt=0, le=1, description="The share of the games to clone, rounded up."
    )

    def for_games(self, returns: Mapping[int, float]) -> tuple[Self, list[int]]:
        ranked = sorted(returns, key=lambda game: -returns[game])
        return self, sorted(ranked[: math.ceil(round(self.share * len(ranked), 6))])
