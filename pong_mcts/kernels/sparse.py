"""The frame encoder's convolutions, computed only where a frame differs from the background.

A layer's output is its output for the empty court, plus what the changed cells of the layer before
add to it. That is exact for any frames, and so are its gradients. In Pong about one patch in
thirty differs.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.kernels import sparse_loops as loops
from pong_mcts.kernels.compiled import LANES
from pong_mcts.kernels.fast_paths import autograd_backward, needs_autograd
from pong_mcts.kernels.sparse_loops import PATCH_COLUMNS, PATCH_ROWS, SIDE

_MOST_CHANGED = 0.2  # If a larger fraction of the patches differs, dense convolutions are faster.


def changed_patches(courts: Tensor, background: int) -> tuple[np.ndarray, Tensor] | None:
    """The patches of uint8 `[..., S, 72, 96]` that differ from `background`, or `None` if many do.

    Returns:
        Their indices, counted row by row and stack by stack, and their pixels `[n, S * 12]`.
    """
    starts = np.array(courts.storage_offset())
    for size, stride in zip(courts.shape[:-2], courts.stride(), strict=False):
        starts = np.add.outer(starts, np.arange(size) * stride)
    starts = starts.reshape(-1, courts.shape[-3])
    memory = torch.empty(0, dtype=torch.uint8).set_(courts.untyped_storage()).numpy()
    room = int(len(starts) * SIDE**2 * _MOST_CHANGED)
    indices = np.empty(room, np.int64)
    pixels = np.empty((room, starts.shape[1], PATCH_ROWS, PATCH_COLUMNS), np.uint8)
    packed = courts.stride()[-2:] == (SIDE * PATCH_COLUMNS, 1)
    if packed and not (len(memory) % 4 or (starts % 4).any()):
        words, pixel_words = memory.view(np.uint32), pixels.view(np.uint32)[..., 0]
        found = loops.scan_words(words, starts // 4, background * 0x01010101, indices, pixel_words)
    else:
        found = loops.scan(
            memory, starts, courts.stride(-2), courts.stride(-1), background, indices, pixels
        )
    return None if found < 0 else (indices[:found], torch.from_numpy(pixels[:found]).flatten(1))


class Layer(NamedTuple):
    """A convolution of stride 2 and padding 1, and then a ReLU."""

    weights: Tensor  # [taps, in, out]
    background: Tensor  # [cells, out]: its output for the empty court, before the ReLU
    reach: np.ndarray  # [taps, input cells]: the output cell that a tap adds to, or -1
    side: int  # Of its output.


class SparseMaps(NamedTuple):
    """`count` feature maps: `background` `[cells, C]`, plus `changes` `[n, C]` at a few cells."""

    count: int  # type: ignore[assignment]
    background: Tensor
    stacks: np.ndarray
    cells: np.ndarray
    changes: Tensor

    def dense(self) -> Tensor:
        """`[count, cells, C]`."""
        rows = torch.from_numpy(self.stacks * len(self.background) + self.cells)
        maps = torch.cat([self.background] * self.count).index_add_(0, rows, self.changes)
        return maps.unflatten(0, (self.count, -1))

    def pooled(self, patterns: Tensor) -> Tensor:
        """`[count, P, C]`, from `patterns` `[P, cells]`."""
        return _Pool.apply(self, self.changes, patterns.T) + patterns @ self.background


@cache
def _wiring(side: int, kernel: int) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer`'s `reach`; and `[output cells, taps]`, the input cell under a tap, or `side**2`."""
    padded = np.pad(np.arange(side**2).reshape(side, side), 1, constant_values=side**2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel))
    under = windows[::2, ::2].reshape(-1, kernel**2)
    reach = np.full((kernel**2, side**2 + 1), -1)
    reach[np.arange(kernel**2), under] = np.arange(len(under))[:, None]
    return reach, under


def prepare(background: Tensor, convolutions: Sequence[nn.Conv2d]) -> list[Layer]:
    """`background` `[C]` is the first layer's output for an empty patch."""
    layers: list[Layer] = []
    for convolution in convolutions:
        assert convolution.bias is not None
        side = SIDE >> len(layers)
        reach, under = _wiring(side, convolution.kernel_size[0])
        weights = convolution.weight.flatten(2).permute(2, 1, 0).contiguous()
        if layers:
            below = F.pad(layers[-1].background.relu(), (0, 0, 0, 1))
            seen = below.index_select(0, torch.tensor(under.ravel())).view(len(under), -1)
            sums = seen @ weights.flatten(0, 1)
        else:
            sums = torch.tensor(under < side**2, dtype=background.dtype) @ (background @ weights)
        layers.append(Layer(weights, sums + convolution.bias, reach, side // 2))
    return layers


def convolve(
    count: int, indices: np.ndarray, changes: Tensor, layers: Sequence[Layer]
) -> SparseMaps:
    """From the first layer's `changes` at the patches `indices` of `count` stacks."""
    stacks, cells = np.divmod(indices, SIDE**2)
    for weights, background, reach, side in layers:
        *pairs, stacks, cells = loops.wire(stacks, cells, reach, side)
        changes = _Convolve.apply(pairs, cells, changes, weights, background)
    return SparseMaps(count, background.relu(), stacks, cells, changes)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _convolve_plain(
    pairs: Any, cells: np.ndarray, changes: Tensor, weights: Tensor, background: Tensor
) -> Tensor:
    """`_Convolve` in torch's own operations, which autograd can differentiate again."""
    sources, targets, starts = pairs
    taps = np.repeat(np.arange(len(starts) - 1) % len(weights), np.diff(starts))
    sums = before = background[cells]
    for tap, weight in enumerate(weights):
        (chosen,) = np.nonzero(taps == tap)
        added = changes[sources[chosen]] @ weight
        sums = sums.index_add(0, torch.from_numpy(targets[chosen]), added)
    return sums.relu() - before.relu()


def _pool_plain(
    count: int, stacks: np.ndarray, cells: np.ndarray, changes: Tensor, patterns: Tensor
) -> Tensor:
    """`_Pool` in torch's own operations."""
    added = patterns[cells][:, :, None] * changes[:, None]
    return added.new_zeros(count, *added.shape[1:]).index_add(0, torch.from_numpy(stacks), added)


class _Convolve(torch.autograd.Function):
    """A layer's changes at its `cells`, from those of the layer before."""

    @staticmethod
    def forward(
        ctx: Any,
        pairs: Any,
        cells: np.ndarray,
        changes: Tensor,
        weights: Tensor,
        background: Tensor,
    ) -> Tensor:
        before = background.index_select(0, torch.from_numpy(cells))
        sums = before.clone()
        loops.spread(*pairs, *_arrays(changes, weights, sums))
        ctx.pairs, ctx.cells = pairs, cells
        ctx.save_for_backward(changes, weights, background, sums.relu_())
        return torch.sub(sums, before.relu_(), out=before)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        changes, weights, background, active = ctx.saved_tensors
        if needs_autograd(grad_out):
            formula = partial(_convolve_plain, ctx.pairs, ctx.cells)
            return None, None, *autograd_backward(formula, (changes, weights, background), grad_out)
        sources, targets, starts = ctx.pairs
        grad_sums = torch.ops.aten.threshold_backward(grad_out, active, 0)
        grad_weights, grad_background = (
            weights.new_zeros(weights.shape),
            background.new_zeros(background.shape),
        )
        loops.correlate(sources, targets, starts, *_arrays(changes, grad_sums, grad_weights))
        loops.background_gradient(
            ctx.cells, *_arrays(background, grad_sums, grad_out, grad_background)
        )
        back = F.pad(weights.mT, (0, -changes.shape[1] % LANES))
        grad_changes = changes.new_zeros(len(changes), back.shape[2])
        loops.spread(targets, sources, starts, *_arrays(grad_sums, back, grad_changes))
        return None, None, grad_changes[:, : changes.shape[1]], grad_weights, grad_background


class _Pool(torch.autograd.Function):
    """What `changes` add to the pooled maps; `patterns` is `[cells, P]`."""

    @staticmethod
    def forward(ctx: Any, maps: SparseMaps, changes: Tensor, patterns: Tensor) -> Tensor:
        sums = changes.new_zeros(maps.count, patterns.shape[1], changes.shape[1])
        ctx.places = maps.stacks, maps.cells
        loops.pool(*ctx.places, *_arrays(changes, patterns, sums.flatten(0, 1)))
        ctx.save_for_backward(changes, patterns)
        return sums

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        if needs_autograd(grad_sums):
            formula = partial(_pool_plain, grad_sums.shape[0], *ctx.places)
            return None, *autograd_backward(formula, ctx.saved_tensors, grad_sums)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in ctx.saved_tensors]
        loops.unpool(*ctx.places, *_arrays(*ctx.saved_tensors, grad_sums.flatten(0, 1), *gradients))
        return None, *gradients
