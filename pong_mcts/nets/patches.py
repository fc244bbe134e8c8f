"""Finding the patches of a stack of courts that differ from the background."""

import numpy as np
import torch
from torch import Tensor

from pong_mcts.runtime.compiled import compiled

_SIDE, _PATCH_ROWS, _PATCH_COLUMNS = 24, 3, 4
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
    room = int(len(starts) * _SIDE**2 * _MOST_CHANGED)
    indices = np.empty(room, np.int64)
    pixels = np.empty((room, starts.shape[1], _PATCH_ROWS, _PATCH_COLUMNS), np.uint8)
    packed = courts.stride()[-2:] == (_SIDE * _PATCH_COLUMNS, 1)
    if packed and not (len(memory) % 4 or (starts % 4).any()):
        words, pixel_words = memory.view(np.uint32), pixels.view(np.uint32)[..., 0]
        found = _scan_words(words, starts // 4, background * 0x01010101, indices, pixel_words)
    else:
        found = _scan(
            memory, starts, courts.stride(-2), courts.stride(-1), background, indices, pixels
        )
    return None if found < 0 else (indices[:found], torch.from_numpy(pixels[:found]).flatten(1))


@compiled
def _scan_words(
    memory: np.ndarray, starts: np.ndarray, background: int, indices: np.ndarray, pixels: np.ndarray
) -> int:
    """As `_scan`, for courts without gaps, in which a patch's row is one word."""
    changed, found, plain = np.empty(_PATCH_ROWS * _SIDE**2, np.uint32), 0, np.uint32(background)
    for stack in range(len(starts)):
        for i in range(len(changed)):
            changed[i] = 0
        for start in starts[stack]:
            court = memory[start:]
            for i in range(len(changed)):
                changed[i] |= court[i] ^ plain
        for y in range(_SIDE):
            for x in range(_SIDE):
                corner = y * _PATCH_ROWS * _SIDE + x
                if not changed[corner] | changed[corner + _SIDE] | changed[corner + 2 * _SIDE]:
                    continue
                if found == len(indices):
                    return -1
                indices[found] = (stack * _SIDE + y) * _SIDE + x
                for frame in range(starts.shape[1]):
                    for line in range(_PATCH_ROWS):
                        place = starts[stack, frame] + corner + line * _SIDE
                        pixels[found, frame, line] = memory[place]
                found += 1
    return found


@compiled
def _scan(
    memory: np.ndarray,
    starts: np.ndarray,
    down: int,
    across: int,
    background: int,
    indices: np.ndarray,
    pixels: np.ndarray,
) -> int:
    """Fill `indices` and `pixels`, and return how many there are; -1 if they do not fit."""
    width, found, plain = _SIDE * _PATCH_COLUMNS, 0, np.uint8(background)
    # A court is a strided view of frames. Whole rows under a mask are read much faster.
    mask, changed = (
        np.zeros((width - 1) * across + 1, np.uint8),
        np.zeros((width - 1) * across + 1, np.uint8),
    )
    for x in range(width):
        mask[x * across] = 255
    for stack in range(len(starts)):
        for y in range(_SIDE):
            for frame in range(starts.shape[1]):
                for line in range(_PATCH_ROWS):
                    row = memory[starts[stack, frame] + (y * _PATCH_ROWS + line) * down :]
                    for i in range(len(mask)):
                        changed[i] |= (row[i] ^ plain) & mask[i]
            for x in range(_SIDE):
                differs = 0
                for i in range(x * _PATCH_COLUMNS, (x + 1) * _PATCH_COLUMNS):
                    differs |= changed[i * across]
                if differs == 0:
                    continue
                if found == len(indices):
                    return -1
                indices[found] = (stack * _SIDE + y) * _SIDE + x
                for frame in range(starts.shape[1]):
                    corner = (
                        starts[stack, frame] + y * _PATCH_ROWS * down + x * _PATCH_COLUMNS * across
                    )
                    for line in range(_PATCH_ROWS):
                        for i in range(_PATCH_COLUMNS):
                            pixels[found, frame, line, i] = memory[
                                corner + line * down + i * across
                            ]
                found += 1
            for i in range(len(mask)):
                changed[i] = 0
    return found
