"""From stacks of frames to a 6x6 map of 64 features, and from that map to a vector."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_STACK, HIDDEN_SHAPE

if TYPE_CHECKING:
    from pong_mcts.nets.sparse import SparseMaps

_BACKGROUND = 72
_PIECE = 64

CHANNELS = HIDDEN_SHAPE[0]
PATTERNS = 8

Network = TypeVar("Network", bound=nn.Module)


def court(frames: Tensor | np.ndarray) -> Tensor:
    """A uint8 `[..., 72, 96]` view of the part of `[..., 96, 96, 3]` that networks read.

    Courts are returned as they are.
    """
    frames = torch.as_tensor(frames)
    return frames if frames.shape[-2:] == COURT_SHAPE else frames[COURT]


def stacks_at(courts: np.ndarray, steps: np.ndarray) -> Tensor:
    """`[n, 4, 72, 96]`, for those `n` steps of a game's `courts`. Its first frame repeats."""
    return torch.from_numpy(courts[np.maximum(steps[:, None] + np.arange(1 - FRAME_STACK, 1), 0)])


class FrameEncoder(nn.Module):
    """Three strided convolutions, sized for CPUs: three million multiplications a stack.

    Attributes:
        skips_background: Compute only what differs from a blank court. It is several times as fast
            on a CPU, but rounds otherwise, so of checkpoints only a task's turn it on.
    """

    skips_background = False
    _prepared: tuple[object, Any] = None, None

    def __init__(self, frame_stack: int) -> None:
        super().__init__()
        self.patches = nn.Linear(frame_stack * 3 * 4, 24)
        self.middle = nn.Conv2d(24, 32, kernel_size=4, stride=2, padding=1)
        self.last = nn.Conv2d(32, CHANNELS, kernel_size=3, stride=2, padding=1)
        for layer in (self.patches, self.middle, self.last):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)

    def forward(self, courts: Tensor, patterns: Tensor | None = None) -> Tensor:
        """uint8 `[..., frame_stack, 72, 96]` to `[B, 36, 64]`: each map's cells, row by row.

        Args:
            patterns: `[P, 36]`. The cells are pooled with these, to `[B, P, 64]`.
        """
        skips = self.skips_background and _can_skip(courts, self.patches.weight)
        if skips and (found := self._encode_changes(courts)) is not None:
            return found.whole() if patterns is None else found.pooled(patterns)
        courts = courts.flatten(0, -4)
        # In small pieces, so that the widened pixels stay in the processor's cache.
        pieces = courts.split(_PIECE) if courts.is_cpu else [courts]
        cells = torch.cat([self._encode(piece) for piece in pieces])
        return cells if patterns is None else _pooled(cells, patterns)

    def _encode_changes(self, courts: Tensor) -> "SparseMaps | None":
        from pong_mcts.nets import patches, sparse  # They import Numba, which takes a while.

        if (found := patches.changed_patches(courts, _BACKGROUND)) is None:
            return None
        blank, layers = self.patches.bias.relu(), (self.middle, self.last)
        # A player calls this at every step with the same weights.
        version = version_of(
            [self.patches.bias, *self.middle.parameters(), *self.last.parameters()]
        )
        if torch.is_grad_enabled():
            prepared = sparse.prepare(blank, layers)
        elif (prepared := self._prepared[1]) is None or self._prepared[0] != version:
            self._prepared = version, (prepared := sparse.prepare(blank, layers))
        changes = self._first(found[1]) - blank
        return sparse.convolve(courts.shape[:-3].numel(), found[0], changes, prepared)

    def _first(self, patches: Tensor) -> Tensor:
        pixels = patches.to(self.patches.weight.dtype).sub_(_BACKGROUND)
        return nn.functional.linear(pixels, self.patches.weight / 16, self.patches.bias).relu_()

    def _encode(self, courts: Tensor) -> Tensor:
        # The first convolution's 3x4 windows do not overlap, which makes it one matrix product.
        # A window's row moves as one int32, which is four times fewer elements to shuffle.
        rows = courts.contiguous().view(torch.int32).unflatten(2, (24, 3))
        windows = rows.permute(0, 2, 4, 1, 3).flatten(3).contiguous().view(torch.uint8)
        x = self._first(windows.flatten(0, 2))
        x = x.view(-1, 24, 24, x.shape[1]).permute(0, 3, 1, 2)
        return self.last(self.middle(x).relu_()).relu().permute(0, 2, 3, 1).flatten(1, 2)


def version_of(weights: Iterable[Tensor]) -> object:
    """Something that differs whenever one of `weights` has changed.

    Tensors that were made under `torch.inference_mode` count no changes, so their sums stand in.
    """
    return [(w.data_ptr(), w.sum().item() if w.is_inference() else w._version) for w in weights]


def _pooled(cells: Tensor, patterns: Tensor) -> Tensor:
    return torch.bmm(patterns.expand(len(cells), -1, -1), cells)


def _can_skip(courts: Tensor, weight: Tensor) -> bool:
    plain = courts.dtype == torch.uint8 and courts.shape[-2:] == COURT_SHAPE
    return plain and courts.is_cpu and weight.is_cpu and not torch.is_autocast_enabled("cpu")


def wants_plain() -> bool:
    """Whether the user has turned off the fast paths that change a seed's weights."""
    return bool(os.environ.get("PONG_MCTS_PLAIN"))


def skip_background(network: Network) -> Network:
    """Turn on `skips_background` in each of its encoders, unless `$PONG_MCTS_PLAIN` is set."""
    for part in network.modules():
        if isinstance(part, FrameEncoder):
            part.skips_background = not wants_plain()
    return network


def smooth_patterns() -> Tensor:
    """`[8, 36]`: the lowest cosine waves over the 6x6 map, orthonormal."""
    waves = torch.cos(torch.pi * torch.arange(4)[:, None] * (torch.arange(6) + 0.5) / 6)
    orders = (0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (3, 0), (0, 3)
    patterns = torch.stack([torch.outer(waves[y], waves[x]).flatten() for y, x in orders])
    return nn.functional.normalize(patterns, dim=1)


class Readout(nn.Module):
    """A two-layer MLP over the map, pooled with learned spatial patterns.

    The patterns start smooth, so a ball's position is almost linear in what is pooled. That
    carries over to unseen positions better than a weight for each cell does.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patterns = nn.Parameter(smooth_patterns())
        self.mlp = nn.Sequential(
            nn.Linear(PATTERNS * CHANNELS, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
        )

    def forward(self, cells: Tensor) -> Tensor:
        """`[B, 36, 64]` to `[B, width]`."""
        return self.mlp(_pooled(cells, self.patterns).flatten(1))
