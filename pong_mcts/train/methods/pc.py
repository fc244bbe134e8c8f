"""Procedure cloning: from pixels, predict the expert's search, then what it chose."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import DataError
from pong_mcts.nets.procedure import LINE_END, ProcedureConfig, ProcedurePolicy
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.progress import say
from pong_mcts.spec import SEARCH_PATH_STEPS
from pong_mcts.train.methods.bc import Imitation


class ProcedureCloning(Imitation):
    """Losses on the hidden state, the search's line and the action (arXiv 2205.10816)."""

    CONFIG = "default"
    COLUMNS = ("hidden_state",)

    procedure: Literal["search", "future"] | None = Field(
        None,
        description="search (its root and line) or future (the next rows' hidden states). "
        "If left out, search where the data has it.",
    )
    core: Literal["none"] = Field("none", description="Only none: this network is feed-forward.")
    depth: int = Field(4, ge=1, lt=SEARCH_PATH_STEPS, description="Steps in the procedure.")
    latent_weight: float = Field(1.0, ge=0, description="The weight of the hidden states' loss.")
    line_weight: float = Field(0.5, ge=0, description="The weight of the line's loss.")

    def adapted(self, columns: Collection[str]) -> Self:
        if "search_path" in columns:
            return self.model_copy(update={"procedure": self.procedure or "search"})
        if self.procedure == "search":
            raise DataError(
                "This data lacks the columns ['search_path']. Use the procedure `future`."
            )
        if self.procedure is None:
            say("This data has no `search_path`, so the procedure is the next rows' hidden states.")
        return self.model_copy(update={"procedure": "future"})

    def loader(self) -> partial[Loader[Batch]]:
        if self.procedure == "future":
            self.refuse_changed("line_weight", because="the procedure `future` has no line")
        window = 1 if self.procedure == "search" else 1 + self.depth
        return partial(
            make_loader, batch_size=self.batch, window=window, stride=1, hidden_states=True
        )

    def network(self, own: nn.Module | None) -> ProcedurePolicy:
        return ProcedurePolicy(ProcedureConfig(str(self.procedure), self.depth), own)

    def calibrate(self, network: ProcedurePolicy, batches: Sequence[Batch]) -> None:
        network.calibrate(torch.cat([_hidden_states(batch)[:, 0] for batch in batches]))

    def losses(self, network: ProcedurePolicy, batch: Batch, step: int) -> dict[str, Term]:
        """For the first step of each window. The steps after it are the `future` procedure."""
        thoughts, count = network.think(batch.observations[:, 0]), len(batch)
        latents = network.standardise(_hidden_states(batch))
        terms = {"action": Term(F.cross_entropy(thoughts.logits, self.targets(batch)[:, 0]), count)}
        if self.procedure == "future":
            errors = (thoughts.steps - latents[:, 1:].flip(1)).square().mean(dim=(2, 3))
            real = batch.mask[:, 1:].flip(1)  # A game may be shorter than the procedure.
            return terms | {"latent": Term.mean_of(errors, real, self.latent_weight)}

        assert batch.search_paths is not None
        line = batch.search_paths[:, 0, 1 : 1 + self.depth].flip(1).long()
        line = line.where(line >= 0, LINE_END)
        return terms | {
            "latent": Term(F.mse_loss(thoughts.root, latents[:, 0]), count, self.latent_weight),
            "line": Term(F.cross_entropy(thoughts.steps.mT, line), count, self.line_weight),
        }


def _hidden_states(batch: Batch) -> Tensor:
    assert batch.hidden_states is not None
    return batch.hidden_states
