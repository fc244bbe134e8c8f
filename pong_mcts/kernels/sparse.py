"""The frame encoder's convolutions, computed only where a frame differs from the background.

A layer's output is its output for the empty court, plus what the changed cells of the layer before
add to it. That is exact for any frames, and so are its gradients. In Pong about one patch in
thirty differs.

A layer is a list of pairs (Graham et al., arXiv 1711.10275): a changed input row, and an output row
that it adds to. Pairs come in groups of one tap and a few stacks, so that a group's weights and
rows stay in the nearest cache. Rows are a multiple of `LANES` wide where they are written.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.kernels.compiled import (
    LANES,
    add_product,
    add_to,
    compiled,
    compiled_loosely,
    load,
    zeros,
)
from pong_mcts.kernels.fast_paths import as_arrays, autograd_backward, needs_autograd

SIDE = 24  # Patches along each side of a court. Each convolution halves it.
PATCH_ROWS, PATCH_COLUMNS = 3, 4
_HEIGHT, _WIDTH = SIDE * PATCH_ROWS, SIDE * PATCH_COLUMNS
_STACKS = 16  # In a group.
_MOST_CHANGED = 0.2  # If a larger fraction of the patches differs, dense convolutions are faster.


class Scan(NamedTuple):
    """The patches in which `count` stacks differ from the background. No weights are involved."""

    count: int  # type: ignore[assignment]
    indices: np.ndarray  # [n], counted row by row and stack by stack
    pixels: Tensor  # [n, S * 12]
    wirings: dict[object, Any]  # What `wire` gave, by the numbers of taps in the layers so far.


def changed_patches(courts: Tensor, background: int) -> Scan | None:
    """The patches of uint8 `[..., S, 72, 96]` that differ from `background`; `None` if many do."""
    memory, starts = _frames_in_memory(courts)
    strides = courts.stride()[-2:]
    if strides == (3 * _WIDTH, 3):  # One channel of whole frames, which torch would copy slowly.
        memory, starts = _frames_in_memory(torch.from_numpy(one_channel(memory, starts)))
    elif strides != (_WIDTH, 1) or len(memory) % 4 or (starts % 4).any():
        memory, starts = _frames_in_memory(courts.clone(memory_format=torch.contiguous_format))
    room = int(len(starts) * SIDE**2 * _MOST_CHANGED)
    indices = np.empty(room, np.int64)
    pixels = np.empty((room, starts.shape[1], PATCH_ROWS), np.uint32)
    found = scan(memory.view(np.uint32), starts // 4, background * 0x01010101, indices, pixels)
    if found < 0:
        return None
    return Scan(
        len(starts), indices[:found], torch.from_numpy(pixels[:found].view(np.uint8)).flatten(1), {}
    )


def _frames_in_memory(courts: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The bytes that `courts` is a view of, and `[stacks, S]`, where each frame starts in them."""
    starts = np.array(courts.storage_offset())
    for size, stride in zip(courts.shape[:-2], courts.stride(), strict=False):
        starts = np.add.outer(starts, np.arange(size) * stride)
    memory = torch.empty(0, dtype=torch.uint8).set_(courts.untyped_storage()).numpy()
    return memory, starts.reshape(-1, courts.shape[-3])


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


def convolve(scan: Scan, changes: Tensor, layers: Sequence[Layer]) -> SparseMaps:
    """From the first layer's `changes` at the patches of `scan`."""
    stacks, cells = np.divmod(scan.indices, SIDE**2)
    taps: tuple[int, ...] = ()
    for weights, background, reach, side in layers:
        if (taps := (*taps, len(reach))) not in scan.wirings:
            scan.wirings[taps] = wire(stacks, cells, reach, side)
        *pairs, stacks, cells = scan.wirings[taps]
        changes = _Convolve.apply(pairs, cells, changes, weights, background)
    return SparseMaps(scan.count, background.relu(), stacks, cells, changes)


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
        sums = background.index_select(0, torch.from_numpy(cells))
        out = torch.empty_like(sums)
        spread(*pairs, *as_arrays(changes, weights, sums))
        activate(cells, *as_arrays(background, sums, out))
        ctx.pairs, ctx.cells = pairs, cells
        ctx.save_for_backward(changes, weights, background, sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        changes, weights, background, sums = ctx.saved_tensors
        if needs_autograd(grad_out):
            formula = partial(_convolve_plain, ctx.pairs, ctx.cells)
            return None, None, *autograd_backward(formula, (changes, weights, background), grad_out)
        sources, targets, starts = ctx.pairs
        grad_sums = torch.empty_like(sums)
        grad_weights = weights.new_zeros(weights.shape)
        grad_background = background.new_zeros(background.shape)
        activate_backward(
            ctx.cells, *as_arrays(background, sums, grad_out, grad_sums, grad_background)
        )
        correlate(sources, targets, starts, *as_arrays(changes, grad_sums, grad_weights))
        back = F.pad(weights.mT, (0, -changes.shape[1] % LANES))
        grad_changes = changes.new_zeros(len(changes), back.shape[2])
        spread(targets, sources, starts, *as_arrays(grad_sums, back, grad_changes))
        return None, None, grad_changes[:, : changes.shape[1]], grad_weights, grad_background


class _Pool(torch.autograd.Function):
    """What `changes` add to the pooled maps; `patterns` is `[cells, P]`."""

    @staticmethod
    def forward(ctx: Any, maps: SparseMaps, changes: Tensor, patterns: Tensor) -> Tensor:
        sums = changes.new_zeros(maps.count, patterns.shape[1], changes.shape[1])
        ctx.places = maps.stacks, maps.cells
        pool(*ctx.places, *as_arrays(changes, patterns, sums.flatten(0, 1)))
        ctx.save_for_backward(changes, patterns)
        return sums

    @staticmethod
    def backward(ctx: Any, grad_sums: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # Activation checkpointing lets them be read only once.
        if needs_autograd(grad_sums):
            formula = partial(_pool_plain, grad_sums.shape[0], *ctx.places)
            return None, *autograd_backward(formula, saved, grad_sums)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in saved]
        unpool(*ctx.places, *as_arrays(*saved, grad_sums.flatten(0, 1), *gradients))
        return None, *gradients


@compiled
def one_channel(memory: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Courts `[stacks, S, 72, 96]` without gaps: every third byte from each of `starts` on."""
    courts = np.empty((starts.size, _HEIGHT * _WIDTH), np.uint8)
    for index, start in enumerate(starts.ravel()):
        court, frame = courts[index], memory[start:]
        for pixel in range(_HEIGHT * _WIDTH):
            court[pixel] = frame[3 * pixel]
    return courts.reshape(*starts.shape, _HEIGHT, _WIDTH)


@compiled
def scan(
    memory: np.ndarray, starts: np.ndarray, background: int, indices: np.ndarray, pixels: np.ndarray
) -> int:
    """Fill `indices` and `pixels`, and return how many there are; -1 if they do not fit.

    A row of a patch is one 32-bit word, here and in `memory`.
    """
    changed, found, plain = np.empty(PATCH_ROWS * SIDE**2, np.uint32), 0, np.uint32(background)
    for stack in range(len(starts)):
        for i in range(len(changed)):
            changed[i] = 0
        for start in starts[stack]:
            court = memory[start:]
            for i in range(len(changed)):
                changed[i] |= court[i] ^ plain
        for y in range(SIDE):
            for x in range(SIDE):
                corner = y * PATCH_ROWS * SIDE + x
                if not changed[corner] | changed[corner + SIDE] | changed[corner + 2 * SIDE]:
                    continue
                if found == len(indices):
                    return -1
                indices[found] = (stack * SIDE + y) * SIDE + x
                for frame in range(starts.shape[1]):
                    for line in range(PATCH_ROWS):
                        place = starts[stack, frame] + corner + line * SIDE
                        pixels[found, frame, line] = memory[place]
                found += 1
    return found


@compiled
def wire(
    stacks: np.ndarray, cells: np.ndarray, reach: np.ndarray, side: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Connect input rows, which are in the order of their `stacks`, to the cells that they reach.

    Args:
        reach: `[taps, input cells]`, the cell of the `side` x `side` output, or -1.

    Returns:
        Each pair's input row and output row; where each group starts, and the last ends; and each
        output row's stack and cell.
    """
    count, taps = len(cells), len(reach)
    sources, targets = np.empty(4 * count + 1, np.int64), np.empty(4 * count + 1, np.int64)
    new_stacks, new_cells = np.empty(4 * count, np.int64), np.empty(4 * count, np.int64)
    starts = np.empty(taps * (stacks[-1] // _STACKS + 1) + 1 if count else 1, np.int64)
    places = np.empty(_STACKS * side * side, np.int64)
    first = pairs = groups = rows = starts[0] = 0
    while first < count:
        end, base = first, stacks[first]
        while end < count and stacks[end] < base + _STACKS:
            end += 1
        for place in range(len(places)):
            places[place] = -1
        for tap in range(taps):
            for row in range(first, end):  # No branch: three in four miss, unpredictably.
                sources[pairs], targets[pairs] = row, reach[tap, cells[row]]
                pairs += targets[pairs] >= 0
            for pair in range(starts[groups], pairs):
                place = (stacks[sources[pair]] - base) * side * side + targets[pair]
                targets[pair], places[place] = place, 0
            groups += 1
            starts[groups] = pairs
        for stack in range(_STACKS):
            for cell in range(side * side):
                if places[stack * side * side + cell] == 0:
                    places[stack * side * side + cell] = rows
                    new_stacks[rows], new_cells[rows] = base + stack, cell
                    rows += 1
        for pair in range(starts[groups - taps], pairs):
            targets[pair] = places[targets[pair]]
        first = end
    return sources, targets, starts[: groups + 1], new_stacks[:rows], new_cells[:rows]


@compiled
def spread(
    sources: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """For each pair, `sums[target] += rows[source] @ weights[tap]`; four pairs at a time."""
    for group in range(len(starts) - 1):
        weight, last = weights[group % len(weights)], starts[group + 1] - 1
        for n in range(starts[group], last + 1, 4):
            r0, r1 = sources[n], sources[min(n + 1, last)]
            r2, r3 = sources[min(n + 2, last)], sources[min(n + 3, last)]
            for j in range(0, sums.shape[1], LANES):
                s0 = s1 = s2 = s3 = zeros(sums)
                for c in range(len(weight)):
                    w = load(weight, c, j)
                    s0, s1 = add_product(s0, rows, r0, c, w), add_product(s1, rows, r1, c, w)
                    s2, s3 = add_product(s2, rows, r2, c, w), add_product(s3, rows, r3, c, w)
                add_to(sums, targets[n], j, s0)
                if n + 1 <= last:
                    add_to(sums, targets[n + 1], j, s1)
                if n + 2 <= last:
                    add_to(sums, targets[n + 2], j, s2)
                if n + 3 <= last:
                    add_to(sums, targets[n + 3], j, s3)


@compiled
def correlate(
    sources: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    grad_sums: np.ndarray,
    grad_weights: np.ndarray,
) -> None:
    """Add the gradient of `spread`'s weights; four input channels at a time."""
    for group in range(len(starts) - 1):
        grad_weight = grad_weights[group % len(grad_weights)]
        for c in range(0, len(grad_weight), 4):
            for j in range(0, grad_sums.shape[1], LANES):
                s0 = s1 = s2 = s3 = zeros(grad_sums)
                for n in range(np.uint64(starts[group]), np.uint64(starts[group + 1])):
                    r, g = sources[n], load(grad_sums, targets[n], j)
                    s0, s1 = add_product(s0, rows, r, c, g), add_product(s1, rows, r, c + 1, g)
                    s2, s3 = add_product(s2, rows, r, c + 2, g), add_product(s3, rows, r, c + 3, g)
                add_to(grad_weight, c, j, s0)
                add_to(grad_weight, c + 1, j, s1)
                add_to(grad_weight, c + 2, j, s2)
                add_to(grad_weight, c + 3, j, s3)


@compiled
def pool(
    stacks: np.ndarray, cells: np.ndarray, rows: np.ndarray, patterns: np.ndarray, sums: np.ndarray
) -> None:
    """For each row and each `p`, `sums[stack * P + p] += patterns[cell, p] * row`."""
    for n in range(len(rows)):
        for j in range(0, sums.shape[1], LANES):
            row = load(rows, n, j)
            for p in range(patterns.shape[1]):
                part = add_product(zeros(sums), patterns, cells[n], p, row)
                add_to(sums, stacks[n] * patterns.shape[1] + p, j, part)


@compiled_loosely
def unpool(
    stacks: np.ndarray,
    cells: np.ndarray,
    rows: np.ndarray,
    patterns: np.ndarray,
    grad_sums: np.ndarray,
    grad_rows: np.ndarray,
    grad_patterns: np.ndarray,
) -> None:
    """Add the gradients of `pool`'s rows and patterns."""
    for n in range(len(rows)):
        for p in range(patterns.shape[1]):
            place, total = np.uint64(stacks[n] * patterns.shape[1] + p), rows.dtype.type(0)
            for j in range(0, rows.shape[1], LANES):
                grad = load(grad_sums, place, j)
                add_to(grad_rows, n, j, add_product(zeros(rows), patterns, cells[n], p, grad))
            for j in range(rows.shape[1]):
                total += rows[n, j] * grad_sums[place, j]
            grad_patterns[cells[n], p] += total


@compiled
def activate(cells: np.ndarray, background: np.ndarray, sums: np.ndarray, out: np.ndarray) -> None:
    """A change is `relu(sums) - relu(background)`, where `sums` includes the background."""
    zero = sums.dtype.type(0)
    for n in range(len(cells)):
        cell = np.uint64(cells[n])
        for c in range(background.shape[1]):
            after, before = sums[n, c], background[cell, c]
            out[n, c] = (zero if after <= 0 else after) - (zero if before <= 0 else before)


@compiled
def activate_backward(
    cells: np.ndarray,
    background: np.ndarray,
    sums: np.ndarray,
    grad_out: np.ndarray,
    grad_sums: np.ndarray,
    grad_background: np.ndarray,
) -> None:
    """Fill the gradient of `activate`'s sums, and add what both ReLUs give the background."""
    zero = sums.dtype.type(0)
    for n in range(len(cells)):
        cell = np.uint64(cells[n])
        for c in range(background.shape[1]):
            grad = grad_out[n, c]
            grad_sums[n, c] = passed = zero if sums[n, c] <= 0 else grad
            grad_background[cell, c] += passed - (grad if background[cell, c] > 0 else zero)
