"""The frame encoder's convolutions, computed only where a court is not blank.

Each layer's output is its output for a blank court, plus what the changed cells of the layer
before add to it. That is exact for any frames, and so are its gradients. In Pong one patch in
thirty is changed.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.errors import UsageError
from pong_mcts.nets import sparse_loops as loops
from pong_mcts.runtime.lanes import LANES

_SIDE = 24  # Of the first layer's map. Each convolution halves it.


class Layer(NamedTuple):
    """A convolution of stride 2 and padding 1, and then a ReLU."""

    weights: Tensor  # [taps, in, out]
    blank: Tensor  # [cells, out]: its output for a blank court, before the ReLU
    reach: np.ndarray  # [taps, input cells]: the output cell that a tap adds to, or -1
    side: int  # Of its output.


class SparseMaps(NamedTuple):
    """`count` maps that are `blank` `[cells, C]`, but for `changes` `[n, C]`."""

    count: int  # type: ignore[assignment]
    blank: Tensor
    stacks: np.ndarray
    cells: np.ndarray
    changes: Tensor

    def whole(self) -> Tensor:
        """`[count, cells, C]`."""
        rows = torch.from_numpy(self.stacks * len(self.blank) + self.cells)
        maps = torch.cat([self.blank] * self.count).index_add_(0, rows, self.changes)
        return maps.unflatten(0, (self.count, -1))

    def pooled(self, patterns: Tensor) -> Tensor:
        """`[count, P, C]`, from `patterns` `[P, cells]`."""
        return _Pool.apply(self, self.changes, patterns.T) + patterns @ self.blank


@cache
def _wiring(side: int, kernel: int) -> tuple[np.ndarray, np.ndarray]:
    """A `Layer`'s `reach`; and `[output cells, taps]`, the input cell under a tap, or `side**2`."""
    padded = np.pad(np.arange(side**2).reshape(side, side), 1, constant_values=side**2)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel))
    under = windows[::2, ::2].reshape(-1, kernel**2)
    reach = np.full((kernel**2, side**2 + 1), -1)
    reach[np.arange(kernel**2), under] = np.arange(len(under))[:, None]
    return reach, under


def prepare(blank: Tensor, convolutions: Sequence[nn.Conv2d]) -> list[Layer]:
    """`blank` `[C]` is what the first layer makes of a blank patch."""
    layers: list[Layer] = []
    for convolution in convolutions:
        assert convolution.bias is not None
        side = _SIDE >> len(layers)
        reach, under = _wiring(side, convolution.kernel_size[0])
        weights = convolution.weight.flatten(2).permute(2, 1, 0).contiguous()
        if layers:
            below = F.pad(layers[-1].blank.relu(), (0, 0, 0, 1))
            seen = below.index_select(0, torch.tensor(under.ravel())).view(len(under), -1)
            sums = seen @ weights.flatten(0, 1)
        else:
            sums = torch.tensor(under < side**2, dtype=blank.dtype) @ (blank @ weights)
        layers.append(Layer(weights, sums + convolution.bias, reach, side // 2))
    return layers


def convolve(
    count: int, numbers: np.ndarray, changes: Tensor, layers: Sequence[Layer]
) -> SparseMaps:
    """From the first layer's `changes` at the patches `numbers` of `count` stacks."""
    stacks, cells = np.divmod(numbers, _SIDE**2)
    for weights, blank, reach, side in layers:
        *pairs, stacks, cells = loops.wire(stacks, cells, reach, side)
        changes = _Convolve.apply(pairs, cells, changes, weights, blank)
    return SparseMaps(count, blank.relu(), stacks, cells, changes)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _refuse_second_derivatives() -> None:
    if torch.is_grad_enabled():
        raise UsageError("For second derivatives of the encoder, set PONG_MCTS_PLAIN=1.")


class _Convolve(torch.autograd.Function):
    """A layer's changes at its `cells`, from those of the layer before."""

    @staticmethod
    def forward(
        ctx: Any, pairs: Any, cells: np.ndarray, changes: Tensor, weights: Tensor, blank: Tensor
    ) -> Tensor:
        before = blank.index_select(0, torch.from_numpy(cells))
        sums = before.clone()
        loops.spread(*pairs, *_arrays(changes, weights, sums))
        ctx.pairs, ctx.cells = pairs, cells
        ctx.save_for_backward(changes, weights, blank, sums.relu_())
        return torch.sub(sums, before.relu_(), out=before)

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        changes, weights, blank, active = ctx.saved_tensors
        sources, targets, starts = ctx.pairs
        of_sums = torch.ops.aten.threshold_backward(of_out, active, 0)
        of_weights, of_blank = weights.new_zeros(weights.shape), blank.new_zeros(blank.shape)
        loops.correlate(sources, targets, starts, *_arrays(changes, of_sums, of_weights))
        loops.blank_gradient(ctx.cells, *_arrays(blank, of_sums, of_out, of_blank))
        back = F.pad(weights.mT, (0, -changes.shape[1] % LANES))
        of_changes = changes.new_zeros(len(changes), back.shape[2])
        loops.spread(targets, sources, starts, *_arrays(of_sums, back, of_changes))
        return None, None, of_changes[:, : changes.shape[1]], of_weights, of_blank


class _Pool(torch.autograd.Function):
    """What `changes` add to the pooled maps; `shares` is `[cells, P]`."""

    @staticmethod
    def forward(ctx: Any, maps: SparseMaps, changes: Tensor, shares: Tensor) -> Tensor:
        sums = changes.new_zeros(maps.count, shares.shape[1], changes.shape[1])
        ctx.places = maps.stacks, maps.cells
        loops.pool(*ctx.places, *_arrays(changes, shares, sums.flatten(0, 1)))
        ctx.save_for_backward(changes, shares)
        return sums

    @staticmethod
    def backward(ctx: Any, of_sums: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        gradients = [tensor.new_zeros(tensor.shape) for tensor in ctx.saved_tensors]
        loops.unpool(*ctx.places, *_arrays(*ctx.saved_tensors, of_sums.flatten(0, 1), *gradients))
        return None, *gradients
