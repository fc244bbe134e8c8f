"""Procedure cloning (Yang et al., arXiv 2205.10816): predict the expert's search, then act."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import DataError
from pong_mcts.nets.frames import CHANNELS, PATTERNS, FrameEncoder, Readout, court, smooth_patterns
from pong_mcts.nets.policy import PolicyNetwork, outputs_of, trial_outputs
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS, SEARCH_PATH_STEPS
from pong_mcts.train.methods.bc import Imitation
from pong_mcts.train.settings import Decay, Rate, Updates

PV_END = NUM_ACTIONS  # The class of a step past the end of the principal variation (PV).


@dataclass(frozen=True)
class ProcedureConfig:
    """A `ProcedurePolicy`'s architecture.

    Attributes:
        procedure: `search` predicts the root's latent and the `depth` actions that follow the
            first in the PV. `future` predicts the next `depth` rows' hidden states.
        width: Units in the MLPs.
    """

    procedure: str = "search"
    depth: int = 4
    width: int = 192
    sparse_encoder: bool = False


class Thoughts(NamedTuple):
    """The predicted procedure, and the action that follows from it."""

    root: Tensor  # [B, 36, 64], standardised
    steps: Tensor  # deepest first: logits [B, depth, A + 1], or latents [B, depth, 36, 64]
    logits: Tensor  # [B, A]


class ProcedurePolicy(PolicyNetwork):
    """Pixels, a latent, the procedure from its deepest step back, then the action.

    Each step reads the prediction before it, never the true one, in training as in play. A
    network that is trained on the true steps learns to copy its action from them, and has
    nothing to copy from when it plays.

    Args:
        own: A user's network, whose features of any size take the encoder's place.
    """

    METHOD = "pc"

    mean: Tensor
    scale: Tensor

    def __init__(self, config: ProcedureConfig, own: nn.Module | None = None) -> None:
        super().__init__()
        self.config = config
        width = config.width
        size = NUM_ACTIONS + 1 if config.procedure == "search" else PATTERNS * CHANNELS
        self.own = own
        if own is None:
            self.encoder = FrameEncoder(FRAME_STACK, config.sparse_encoder)
        else:
            self.to_cells = nn.Linear(trial_outputs(own)[0][0].numel(), 36 * CHANNELS)
        self.to_root = nn.Linear(CHANNELS, CHANNELS)
        self.readout = Readout(width)
        self.predict = nn.Linear(width, size)
        self.read_back = nn.Linear(size, width)
        self.places = nn.Parameter(torch.zeros(config.depth, width))
        self.advance = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))
        self.head = nn.Linear(width, NUM_ACTIONS)
        if config.procedure == "future":
            self.write_patterns = nn.Parameter(smooth_patterns().T.contiguous())
        nn.init.eye_(self.to_root.weight)
        for layer in (self.predict, self.head):
            nn.init.zeros_(layer.weight)
        self.register_buffer("mean", torch.zeros(36, CHANNELS))
        self.register_buffer("scale", torch.ones(()))

    def _cells(self, stacks: Tensor) -> Tensor:
        if self.own is None:
            return self.encoder(court(stacks))
        features = outputs_of(self.own(stacks.contiguous()))[0]
        return self.to_cells(features.flatten(1)).unflatten(1, (36, CHANNELS))

    def think(self, stacks: Tensor) -> Thoughts:
        """From uint8 `[B, 4, 96, 96, 3]`."""
        root = self.to_root(self._cells(stacks))
        thought, steps = self.readout(root), []
        searches = self.config.procedure == "search"
        for place in self.places:
            steps.append(step := self.predict(thought))
            read = self.read_back(step.softmax(1) if searches else step)
            thought = thought + self.advance(thought + read + place)
        found = torch.stack(steps, dim=1)
        if not searches:
            found = root[:, None] + self.write_patterns @ found.unflatten(2, (PATTERNS, CHANNELS))
        return Thoughts(root, found, self.head(thought))

    def scores(self, stacks: Tensor) -> Tensor:
        return self.think(stacks).logits


class ProcedureCloning(Imitation):
    """Losses on the hidden state, the action and, if asked, the search's principal variation."""

    CONFIG = "default"
    COLUMNS = ("hidden_state",)
    CROPPED = True

    steps: Updates = 4_000
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.1
    procedure: Literal["search", "future"] | None = Field(
        None,
        description="search (its root and principal variation) or future (the next rows' hidden "
        "states). If left out, search where the data has it.",
    )
    depth: int = Field(4, ge=1, lt=SEARCH_PATH_STEPS, description="Steps in the procedure.")
    latent_weight: float = Field(4.0, ge=0, description="The weight of the hidden states' loss.")
    pv_weight: float = Field(0.0, ge=0, description="The weight of the principal variation's loss.")
    width: int = Field(192, ge=1, le=4096, description="Units in the MLPs.")

    def adapted(self, columns: Collection[str]) -> Self:
        super().adapted(columns)
        if "search_path" in columns and self.procedure != "future":
            return self.model_copy(update={"procedure": "search"})
        if self.procedure == "search":
            raise DataError("This data lacks the columns ['search_path']. Use procedure `future`.")
        if "pv_weight" in self.model_fields_set:
            self.refuse_changed("pv_weight", because="`future` has no principal variation")
        if self.procedure is None:
            say("This data has no `search_path`, so the procedure is the next rows' hidden states.")
        return self.model_copy(update={"procedure": "future"})

    def loader(self) -> partial[Loader[Batch]]:
        window = 1 if self.procedure == "search" else 1 + self.depth
        return partial(
            make_loader, batch_size=self.batch, window=window, stride=1, hidden_states=True
        )

    def network(self, own: nn.Module | None) -> ProcedurePolicy:
        config = ProcedureConfig(str(self.procedure), self.depth, self.width, self.sparse_encoder)
        return ProcedurePolicy(config, own)

    def calibrate(self, network: ProcedurePolicy, batches: Sequence[Any]) -> None:
        """Take the mean and the spread of the hidden states, since experts' scales differ."""
        cells = torch.cat([batch.hidden_states[:, 0] for batch in batches]).flatten(-2).mT
        network.mean.copy_(cells.mean(0))
        spread = (cells - network.mean.to(cells.device)).square().mean().sqrt()
        network.scale.copy_(spread.where(spread > 0, 1))

    def losses(self, network: ProcedurePolicy, batch: Batch, step: int) -> dict[str, Term]:
        """For the first step of each window. The steps after it are the `future` procedure."""
        thoughts, count = network.think(batch.observations[:, 0]), len(batch)
        assert batch.hidden_states is not None
        latents = (batch.hidden_states.flatten(-2).mT - network.mean) / network.scale
        terms = {"action": Term(F.cross_entropy(thoughts.logits, self.targets(batch)[:, 0]), count)}
        if self.procedure == "future":
            errors = (thoughts.steps - latents[:, 1:].flip(1)).square().mean(dim=(2, 3))
            real = batch.mask[:, 1:].flip(1)  # A game may be shorter than the procedure.
            return terms | {"latent": Term.mean_of(errors, real, self.latent_weight)}

        assert batch.search_paths is not None
        pv = batch.search_paths[:, 0, 1 : 1 + self.depth].flip(1).long()
        pv = pv.where(pv >= 0, PV_END)
        return terms | {
            "latent": Term(F.mse_loss(thoughts.root, latents[:, 0]), count, self.latent_weight),
            "pv": Term(F.cross_entropy(thoughts.steps.mT, pv), count, self.pv_weight),
        }
