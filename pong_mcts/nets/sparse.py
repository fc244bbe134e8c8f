"""The frame encoder's convolutions, computed only where a court is not blank.

Each layer's output is its output for a blank court, plus what the changed cells of the layer
before add to it. That is exact for any frames, and so are its gradients. In Pong one patch in
thirty is changed.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.errors import UsageError
from pong_mcts.runtime.compiled import compiled_loosely

_SIDE = 24  # Of the first layer's map. Each convolution halves it.


class Layers(NamedTuple):
    """Two convolutions of stride 2 and padding 1, as the compiled loops read them.

    A weight is `[4, in, 4 * out]`: for each parity of a cell's row and column, the taps that it
    meets. A blank is `[cells, out]`: the layer's output for a blank court, before its ReLU.
    """

    middle: Tensor
    middle_blank: Tensor
    last: Tensor
    last_blank: Tensor

    @classmethod
    def of(cls, blank: Tensor, middle: nn.Conv2d, last: nn.Conv2d) -> "Layers":
        """`blank` `[C]` is what the first layer makes of a blank patch."""
        # Only the border differs, so a map of half the size has every kind of cell.
        first = middle(blank[None, :, None, None].expand(-1, -1, _SIDE // 2, _SIDE // 2))
        second = last(first.relu())
        return cls(
            _by_parity(middle), _stretched(first[0]), _by_parity(last), _stretched(second[0])
        )


def _by_parity(layer: nn.Conv2d) -> Tensor:
    spare = 4 - layer.kernel_size[0]
    taps = F.pad(layer.weight, (0, spare, 0, spare)).unflatten(3, (2, 2)).unflatten(2, (2, 2))
    return taps.permute(3, 5, 1, 2, 4, 0).reshape(4, layer.in_channels, -1)


def _stretched(small: Tensor) -> Tensor:
    side = small.shape[-1]
    lines = torch.tensor([0, *[1] * (2 * side - 2), side - 1])
    return small.flatten(1).T.index_select(0, (lines[:, None] * side + lines).flatten())


class Convolve(torch.autograd.Function):
    """`[stacks, 36, C]`, after both ReLUs, from the first layer's `changes` at cells `numbers`."""

    @staticmethod
    def forward(
        ctx: Any, stacks: int, numbers: np.ndarray, changes: Tensor, *layers: Tensor
    ) -> Tensor:
        out = changes.new_empty(stacks, *layers[3].shape)
        ctx.cells, ctx.ends = (
            numbers % _SIDE**2,
            numbers.searchsorted(np.arange(stacks + 1) * _SIDE**2),
        )
        _forward(ctx.cells, ctx.ends, *_arrays(changes, *layers, out))
        ctx.save_for_backward(changes, *layers, out)
        return out

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError("For second derivatives of the encoder, set PONG_MCTS_PLAIN=1.")
        saved = ctx.saved_tensors
        gradients = [tensor.new_zeros(tensor.shape) for tensor in saved[:-1]]
        _backward(ctx.cells, ctx.ends, *_arrays(*saved, of_out, *gradients))
        return None, None, *gradients


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@compiled_loosely
def _reach(cell: int, side: int, kernel: int, reached: np.ndarray) -> tuple[int, int]:
    """Fill `reached` with each tap's output cell, or -1. Returns the parity and the taps in use."""
    y, x, half = cell // side + 1, cell % side + 1, side // 2
    for tap in range(4):
        row, column = y // 2 - tap // 2, x // 2 - tap % 2
        inside = 0 <= row < half and 0 <= column < half and x % 2 + tap % 2 * 2 < kernel
        reached[tap] = row * half + column if inside else -1
    return y % 2 * 2 + x % 2, 4 if y % 2 + 2 < kernel else 2


@compiled_loosely
def _spread(
    cells: np.ndarray,
    changes: np.ndarray,
    side: int,
    kernel: int,
    weights: np.ndarray,
    sums: np.ndarray,
    touched: np.ndarray,
) -> None:
    """Add to a layer's `sums` what `changes` at input `cells` make, and mark those `touched`."""
    width, reached = sums.shape[1], np.empty(4, np.int64)
    made = np.empty(4 * width, sums.dtype)
    for n in range(len(cells)):
        parity, taps = _reach(cells[n], side, kernel, reached)
        for j in range(taps * width):
            made[j] = 0
        # Four channels at a time, here and below: the loops' overhead would outweigh less.
        for c in range(0, changes.shape[1], 4):
            x0, x1, x2, x3 = changes[n, c], changes[n, c + 1], changes[n, c + 2], changes[n, c + 3]
            for j in range(taps * width):
                made[j] += (
                    x0 * weights[parity, c, j]
                    + x1 * weights[parity, c + 1, j]
                    + x2 * weights[parity, c + 2, j]
                    + x3 * weights[parity, c + 3, j]
                )
        for tap in range(taps):
            if reached[tap] >= 0:
                touched[reached[tap]] = True
                target, part = sums[reached[tap]], made[tap * width :]
                for j in range(width):
                    target[j] += part[j]


@compiled_loosely
def _gather(
    cells: np.ndarray,
    changes: np.ndarray,
    side: int,
    kernel: int,
    weights: np.ndarray,
    of_sums: np.ndarray,
    of_changes: np.ndarray,
    of_weights: np.ndarray,
) -> None:
    """`_spread` backwards: set `of_changes`, and add to `of_weights`."""
    width, reached = of_sums.shape[1], np.empty(4, np.int64)
    of_made = np.empty(4 * width, of_sums.dtype)
    for n in range(len(cells)):
        parity, taps = _reach(cells[n], side, kernel, reached)
        for tap in range(taps):
            source, part = of_sums[max(reached[tap], 0)], of_made[tap * width :]
            for j in range(width):
                part[j] = source[j] if reached[tap] >= 0 else 0
        for c in range(0, changes.shape[1], 4):
            x0, x1, x2, x3 = changes[n, c], changes[n, c + 1], changes[n, c + 2], changes[n, c + 3]
            t0 = t1 = t2 = t3 = np.float32(0)
            for j in range(taps * width):
                slope = of_made[j]
                t0, t1 = t0 + weights[parity, c, j] * slope, t1 + weights[parity, c + 1, j] * slope
                t2, t3 = (
                    t2 + weights[parity, c + 2, j] * slope,
                    t3 + weights[parity, c + 3, j] * slope,
                )
            of_changes[n, c], of_changes[n, c + 1] = t0, t1
            of_changes[n, c + 2], of_changes[n, c + 3] = t2, t3
            for j in range(taps * width):
                slope = of_made[j]
                of_weights[parity, c, j] += x0 * slope
                of_weights[parity, c + 1, j] += x1 * slope
                of_weights[parity, c + 2, j] += x2 * slope
                of_weights[parity, c + 3, j] += x3 * slope


@compiled_loosely
def _middle(
    cells: np.ndarray, changes: np.ndarray, weights: np.ndarray, blank: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For one stack: the middle layer's changed cells, their changes, and all its sums."""
    sums, touched = blank.copy(), np.zeros(len(blank), np.bool_)
    _spread(cells, changes, _SIDE, 4, weights, sums, touched)
    changed, after, count = np.empty(len(blank), np.int64), np.empty_like(blank), 0
    for cell in range(len(blank)):
        if touched[cell]:
            changed[count] = cell
            for c in range(blank.shape[1]):
                after[count, c] = max(sums[cell, c], np.float32(0)) - max(
                    blank[cell, c], np.float32(0)
                )
            count += 1
    return changed[:count], after[:count], sums


@compiled_loosely
def _forward(
    cells: np.ndarray,
    ends: np.ndarray,
    changes: np.ndarray,
    middle: np.ndarray,
    middle_blank: np.ndarray,
    last: np.ndarray,
    last_blank: np.ndarray,
    out: np.ndarray,
) -> None:
    touched = np.zeros(len(last_blank), np.bool_)
    for stack in range(len(out)):
        own = slice(ends[stack], ends[stack + 1])
        changed, after, _ = _middle(cells[own], changes[own], middle, middle_blank)
        sums = last_blank.copy()
        _spread(changed, after, _SIDE // 2, 3, last, sums, touched)
        for cell in range(len(sums)):
            for c in range(sums.shape[1]):
                out[stack, cell, c] = 0 if sums[cell, c] < 0 else sums[cell, c]


@compiled_loosely
def _backward(
    cells: np.ndarray,
    ends: np.ndarray,
    changes: np.ndarray,
    middle: np.ndarray,
    middle_blank: np.ndarray,
    last: np.ndarray,
    last_blank: np.ndarray,
    out: np.ndarray,
    of_out: np.ndarray,
    of_changes: np.ndarray,
    of_middle: np.ndarray,
    of_middle_blank: np.ndarray,
    of_last: np.ndarray,
    of_last_blank: np.ndarray,
) -> None:
    of_top, of_sums = np.empty_like(last_blank), np.empty_like(middle_blank)
    of_after = np.empty_like(middle_blank)
    for stack in range(len(out)):
        own = slice(ends[stack], ends[stack + 1])
        changed, after, sums = _middle(cells[own], changes[own], middle, middle_blank)
        for cell in range(len(of_top)):
            for c in range(of_top.shape[1]):
                slope = of_out[stack, cell, c]
                of_top[cell, c] = slope = slope if out[stack, cell, c] > 0 else np.float32(0)
                of_last_blank[cell, c] += slope
        _gather(changed, after, _SIDE // 2, 3, last, of_top, of_after, of_last)
        for n in range(len(changed)):
            cell = changed[n]
            for c in range(of_sums.shape[1]):
                slope, nothing = of_after[n, c], np.float32(0)
                of_sums[cell, c] = slope if sums[cell, c] > 0 else nothing
                of_middle_blank[cell, c] += of_sums[cell, c] - (
                    slope if middle_blank[cell, c] > 0 else nothing
                )
        _gather(cells[own], changes[own], _SIDE, 4, middle, of_sums, of_changes[own], of_middle)
