"""The convolutional encoder of frames, and the MLP that reads its 6x6 map of 64 features."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.errors import ShapeError
from pong_mcts.kernels.fast_paths import (
    contents,
    has_hooks,
    is_eager_on_cpu,
    is_full_precision,
    through,
)
from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_SHAPE, FRAME_STACK, HIDDEN_SHAPE

if TYPE_CHECKING:
    from pong_mcts.kernels.sparse import Scan, SparseMaps

_BACKGROUND = 72  # The green value of the empty court.
_PIXEL_SCALE = 16  # Pixels, less the background, are divided by this.
_CHUNK = 64  # Stacks whose float pixels fit in the processor's cache together.

CHANNELS = HIDDEN_SHAPE[0]
PATTERNS = 8
# The `_geometry` of the two convolutions. The sparse kernels serve no other.
_GEOMETRY = [
    (shape, (2, 2), (1, 1), (1, 1), 1, "zeros") for shape in ((32, 24, 4, 4), (CHANNELS, 32, 3, 3))
]

_SCANS: ContextVar[dict[object, Any] | None] = ContextVar("scans", default=None)


def court(frames: Tensor | np.ndarray) -> Tensor:
    """Crop frames `[..., 96, 96, 3]` to the view `[..., 72, 96]` that our networks read.

    Frames that are already cropped are returned as they are.
    """
    frames = frames if isinstance(frames, Tensor) else torch.as_tensor(frames)
    if frames.shape[-2:] == COURT_SHAPE:
        return frames
    if frames.shape[-3:] != FRAME_SHAPE:
        raise ShapeError(f"Frames must have the shape [..., 96, 96, 3], got {list(frames.shape)}.")
    return frames[COURT]


@contextmanager
def sharing_scans() -> Iterator[None]:
    """Inside the block, encoders that get the same frames look for the changed patches only once.

    Frames that torch has written to meanwhile are scanned again. Do not write to them with NumPy.
    """
    token = _SCANS.set({})
    try:
        yield
    finally:
        _SCANS.reset(token)


def _scan(courts: Tensor) -> "Scan | None":
    from pong_mcts.kernels.sparse import changed_patches

    if (scans := _SCANS.get()) is None or courts.is_inference():  # Those count no versions.
        return changed_patches(courts, _BACKGROUND)
    if (key := (courts.data_ptr(), courts.shape, courts.stride(), courts._version)) not in scans:
        # The frames are kept, so that no others can take their address.
        scans[key] = courts, changed_patches(courts, _BACKGROUND)
    return scans[key][1]


class FrameEncoder(nn.Module):
    """Three strided convolutions, sized for CPUs: three million multiplications a stack.

    Args:
        sparse: Compute only the patches that differ from the background. On a CPU this is several
            times as fast, and equal up to floating-point error.
    """

    sparse = False
    _cached_layers: tuple[object, Any] = None, None

    def __init__(self, frame_stack: int, sparse: bool = False) -> None:
        super().__init__()
        self.sparse = sparse
        # The first convolution's 3x4 patches do not overlap, which makes it a linear layer.
        self.patches = nn.Linear(frame_stack * 3 * 4, 24)
        self.middle = nn.Conv2d(24, 32, kernel_size=4, stride=2, padding=1)
        self.last = nn.Conv2d(32, CHANNELS, kernel_size=3, stride=2, padding=1)
        for layer in (self.patches, self.middle, self.last):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)

    def forward(self, courts: Tensor, patterns: Tensor | None = None) -> Tensor:
        """Encode uint8 `[..., 4, 72, 96]` as `[B, 36, 64]`: each map's cells, row by row.

        Args:
            patterns: `[P, 36]`. If given, the cells are pooled with them, to `[B, P, 64]`.
        """
        if courts.dtype != torch.uint8 or courts.shape[-3:] != (FRAME_STACK, *COURT_SHAPE):
            raise ShapeError(
                f"The network reads stacks of {FRAME_STACK} uint8 frames, but got {courts.dtype} "
                f"{list(courts.shape)} after cropping. Pass frames as the loader gives them."
            )
        if not self._may_skip_layers(courts):
            cells = self._encode_plain(courts.flatten(0, -4))
        elif self.sparse and (maps := self._encode_sparse(courts)) is not None:
            return maps.dense() if patterns is None else maps.pooled(patterns)
        else:
            chunks = courts.flatten(0, -4).split(_CHUNK)
            cells = torch.cat([self._encode_dense(chunk) for chunk in chunks])
        return cells if patterns is None else _pooled(cells, patterns)

    def _may_skip_layers(self, courts: Tensor) -> bool:
        """The two fast paths read the layers' weights without calling the layers."""
        layers = self.patches, self.middle, self.last
        return (
            tuple(map(type, layers)) == (nn.Linear, nn.Conv2d, nn.Conv2d)
            and is_eager_on_cpu(courts, *(layer.weight for layer in layers))
            and not has_hooks(*layers)
        )

    def _encode_plain(self, courts: Tensor) -> Tensor:
        patches = courts.unflatten(3, (24, 4)).unflatten(2, (24, 3)).permute(0, 2, 4, 1, 3, 5)
        pixels = patches.flatten(3).to(next(self.parameters()).dtype)
        x = self.patches((pixels - _BACKGROUND) / _PIXEL_SCALE).relu().permute(0, 3, 1, 2)
        return self.last(self.middle(x).relu()).relu().permute(0, 2, 3, 1).flatten(1, 2)

    def _encode_dense(self, courts: Tensor) -> Tensor:
        # Each row of a patch moves as one int32, which is four times fewer elements to permute.
        rows = courts.clone(memory_format=torch.contiguous_format).view(torch.int32)
        patches = rows.unflatten(2, (24, 3)).permute(0, 2, 4, 1, 3).flatten(3).contiguous()
        x = self._first_layer(patches.view(torch.uint8).flatten(0, 2))
        x = x.view(-1, 24, 24, x.shape[1]).permute(0, 3, 1, 2)
        return self.last(self.middle(x).relu_()).relu().permute(0, 2, 3, 1).flatten(1, 2)

    def _encode_sparse(self, courts: Tensor) -> "SparseMaps | None":
        """`None` if the kernels do not apply, or too many patches differ for them to be faster."""
        from pong_mcts.kernels import sparse  # It imports Numba, which takes a while.

        convolutions = self.middle, self.last
        is_stock = [*map(_geometry, convolutions)] == _GEOMETRY
        has_biases = all(layer.bias is not None for layer in (self.patches, *convolutions))
        if not (is_stock and has_biases and is_full_precision(self.patches.weight)):
            return None
        if (scan := _scan(courts)) is None:
            return None
        background = self.patches.bias.relu()
        if torch.is_grad_enabled():
            layers = sparse.prepare(background, convolutions)
        else:  # An agent calls this at every step with the same weights.
            key = contents([background, *self.middle.parameters(), *self.last.parameters()])
            if self._cached_layers[0] != key:
                self._cached_layers = key, sparse.prepare(background, convolutions)
            layers = self._cached_layers[1]
        return sparse.convolve(scan, self._first_layer(scan.pixels) - background, layers)

    def _first_layer(self, patches: Tensor) -> Tensor:
        weight, bias = self.patches.weight, self.patches.bias
        pixels = patches.to(weight.dtype).sub_(_BACKGROUND)
        return nn.functional.linear(pixels, weight / _PIXEL_SCALE, bias).relu_()


def _geometry(conv: nn.Conv2d) -> tuple[object, ...]:
    sliding = conv.stride, conv.padding, conv.dilation
    return conv.weight.shape, *sliding, conv.groups, conv.padding_mode


def _pooled(cells: Tensor, patterns: Tensor) -> Tensor:
    return torch.bmm(patterns.expand(cells.shape[0], -1, -1), cells)


def smooth_patterns() -> Tensor:
    """`[8, 36]`: the lowest cosine waves over the 6x6 map, orthonormal."""
    waves = torch.cos(torch.pi * torch.arange(4)[:, None] * (torch.arange(6) + 0.5) / 6)
    orders = (0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (3, 0), (0, 3)
    patterns = torch.stack([torch.outer(waves[y], waves[x]).flatten() for y, x in orders])
    return nn.functional.normalize(patterns, dim=1)


class Readout(nn.Module):
    """A two-layer MLP over the map, pooled with learned spatial patterns.

    The patterns start smooth, so the pooled features are almost linear in the ball's position.
    That generalises to unseen positions better than a separate weight for each cell does.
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


def read_features(encoder: FrameEncoder, readout: Readout, courts: Tensor) -> Tensor:
    """`readout(encoder(courts))`. The encoder does the pooling, which spares it the dense map."""
    stock = type(encoder) is FrameEncoder and type(readout) is Readout
    if not (stock and is_eager_on_cpu(courts)) or has_hooks(encoder, readout):
        return readout(encoder(courts))
    return through(readout.mlp, encoder(courts, readout.patterns).flatten(1))
