"""The compiled loops of a sparse convolution (Graham et al., arXiv 1711.10275).

A layer is a list of pairs: a changed input row, and an output row that it adds to. Pairs come in
groups of one tap and a few stacks, so that a group's weights and rows stay in the nearest cache.
Rows are a multiple of `LANES` wide where they are written.
"""

import numpy as np

from pong_mcts.kernels.compiled import (
    LANES,
    add_product,
    add_to,
    compiled,
    compiled_loosely,
    load,
    zeros,
)

SIDE = 24  # Patches along each side of a court. Each convolution halves it.
PATCH_ROWS, PATCH_COLUMNS = 3, 4
_STACKS = 16  # In a group.


@compiled
def scan_words(
    memory: np.ndarray, starts: np.ndarray, background: int, indices: np.ndarray, pixels: np.ndarray
) -> int:
    """As `scan`, for courts without gaps, in which a patch's row is one word."""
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
def scan(
    memory: np.ndarray,
    starts: np.ndarray,
    down: int,
    across: int,
    background: int,
    indices: np.ndarray,
    pixels: np.ndarray,
) -> int:
    """Fill `indices` and `pixels`, and return how many there are; -1 if they do not fit."""
    width, found, plain = SIDE * PATCH_COLUMNS, 0, np.uint8(background)
    # A court is a strided view of frames. Whole rows under a mask are read much faster.
    mask, changed = (
        np.zeros((width - 1) * across + 1, np.uint8),
        np.zeros((width - 1) * across + 1, np.uint8),
    )
    for x in range(width):
        mask[x * across] = 255
    for stack in range(len(starts)):
        for y in range(SIDE):
            for frame in range(starts.shape[1]):
                for line in range(PATCH_ROWS):
                    row = memory[starts[stack, frame] + (y * PATCH_ROWS + line) * down :]
                    for i in range(len(mask)):
                        changed[i] |= (row[i] ^ plain) & mask[i]
            for x in range(SIDE):
                differs = 0
                for i in range(x * PATCH_COLUMNS, (x + 1) * PATCH_COLUMNS):
                    differs |= changed[i * across]
                if differs == 0:
                    continue
                if found == len(indices):
                    return -1
                indices[found] = (stack * SIDE + y) * SIDE + x
                for frame in range(starts.shape[1]):
                    corner = (
                        starts[stack, frame] + y * PATCH_ROWS * down + x * PATCH_COLUMNS * across
                    )
                    for line in range(PATCH_ROWS):
                        for i in range(PATCH_COLUMNS):
                            pixels[found, frame, line, i] = memory[
                                corner + line * down + i * across
                            ]
                found += 1
            for i in range(len(mask)):
                changed[i] = 0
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
def background_gradient(
    cells: np.ndarray,
    background: np.ndarray,
    grad_sums: np.ndarray,
    grad_changes: np.ndarray,
    grad_background: np.ndarray,
) -> None:
    """A change is `relu(background + sum) - relu(background)`; both give `background` a grad."""
    for n in range(len(cells)):
        cell = np.uint64(cells[n])
        for c in range(background.shape[1]):
            grad = grad_changes[n, c]
            grad_background[cell, c] += grad_sums[n, c] - (
                grad if background[cell, c] > 0 else np.float32(0)
            )
