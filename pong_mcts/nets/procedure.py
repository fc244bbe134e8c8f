"""A policy that predicts the expert's procedure, then acts (Yang et al., arXiv 2205.10816)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pong_mcts.errors import check_choice, check_count
from pong_mcts.nets.custom import trial_outputs
from pong_mcts.nets.frames import CHANNELS, PATTERNS, FrameEncoder, Readout, court, smooth_patterns
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS, SEARCH_PATH_STEPS

PROCEDURES = "search", "future"
LINE_END = NUM_ACTIONS  # The class of a step past the end of the search's line.


@dataclass(frozen=True)
class ProcedureConfig:
    """A `ProcedurePolicy`'s architecture.

    Attributes:
        procedure: `search` predicts the root's latent and the `depth` actions that follow the
            first in the search's line. `future` predicts the next `depth` rows' hidden states.
        width: Units in the MLPs.
    """

    procedure: str = "search"
    depth: int = 4
    width: int = 192

    def __post_init__(self) -> None:
        check_choice("procedure", self.procedure, PROCEDURES)
        check_count("depth", self.depth, 1, SEARCH_PATH_STEPS - 1)
        check_count("width", self.width, 1, 4096)


class Thoughts(NamedTuple):
    root: Tensor  # [B, 36, 64], standardised
    steps: Tensor  # deepest first: logits [B, depth, A + 1], or latents [B, depth, 36, 64]
    logits: Tensor  # [B, A]


class ProcedurePolicy(nn.Module):
    """Pixels, a latent, the procedure from its deepest step back, then the action.

    Each step reads the prediction before it, never the true one, in training as in play. A
    network that is trained on the true steps learns to copy its action from them, and has
    nothing to copy from when it plays.

    Args:
        own: A user's network, whose features of any size take the encoder's place.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, config: ProcedureConfig, own: nn.Module | None = None) -> None:
        super().__init__()
        self.config = config
        width = config.width
        size = NUM_ACTIONS + 1 if config.procedure == "search" else PATTERNS * CHANNELS
        self.own = own
        if own is None:
            self.encoder = FrameEncoder(FRAME_STACK)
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

    def calibrate(self, hidden_states: Tensor) -> None:
        """Take the mean and spread of a sample `[B, 64, 6, 6]`: experts' scales differ."""
        cells = hidden_states.flatten(-2).mT
        self.mean.copy_(cells.mean(0))
        spread = (cells - cells.mean(0)).square().mean().sqrt()
        self.scale.copy_(spread.where(spread > 0, 1))

    def standardise(self, hidden_states: Tensor) -> Tensor:
        """`[..., 64, 6, 6]` as this network predicts it: `[..., 36, 64]`."""
        return (hidden_states.flatten(-2).mT - self.mean) / self.scale

    def _cells(self, stacks: Tensor) -> Tensor:
        if self.own is None:
            return self.encoder(court(stacks))
        features = self.own(stacks.contiguous())
        features = features[0] if isinstance(features, tuple | list) else features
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

    def forward(
        self, observations: Tensor, lengths: Tensor | None = None, state: Any = None
    ) -> tuple[Tensor, None]:
        """As `Policy`: logits `[B, T, A]` from uint8 `[B, T, 4, 96, 96, 3]`. It has no state."""
        logits = self.think(observations.flatten(0, 1)).logits
        return logits.unflatten(0, observations.shape[:2]), None
