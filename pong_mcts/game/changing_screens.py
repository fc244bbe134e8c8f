"""`Screens` that resize only what changed.

They save a third of a step's time, but Numba takes seconds to compile them and 100 MB to load. So
only long work asks for them.
"""

from typing import Any

import numpy as np

from pong_mcts.game.screen import (
    AREA,
    COLUMNS_IN,
    COLUMNS_OUT,
    ROWS_IN,
    ROWS_OUT,
    SCREEN_SHAPE,
    resize_screen,
)
from pong_mcts.runtime.compiled import compiled
from pong_mcts.spec import FRAME_SHAPE


class ChangingScreens:
    """Two frames as the console's colour numbers. Only pixels that changed are resized again."""

    def __init__(self, ale: Any) -> None:
        self._ale, self._new = ale, np.empty(SCREEN_SHAPE[:2], np.uint8)
        self._palette = np.full((256, 3), -1, np.int16)  # Learned as the colours appear.
        self._numbers = np.stack([ale.getScreen()] * 2)
        self._palette[self._numbers[0]] = first = ale.getScreenRGB()
        self._frame, self._stale = resize_screen(first), np.zeros(FRAME_SHAPE[:2], bool)

    def take(self, slot: int) -> None:
        """Read the console's screen as frame 0 or 1."""
        self._ale.getScreen(self._new)
        words = self._new.view(np.uint64), self._numbers[slot].view(np.uint64)
        if not _absorb(self._new, *words, self._palette, self._stale):
            self._palette[self._new] = self._ale.getScreenRGB()

    def maximum(self) -> np.ndarray:
        """uint8 `[210, 160, 3]`."""
        return np.maximum(*self._palette.astype(np.uint8).take(self._numbers, axis=0))

    def observation(self) -> np.ndarray:
        """`resize_screen` of the maximum."""
        _refresh(self._numbers, self._palette, self._stale, self._frame)
        return self._frame.copy()


@compiled
def _absorb(
    new: np.ndarray, words: np.ndarray, old: np.ndarray, palette: np.ndarray, stale: np.ndarray
) -> bool:
    """Copy `new`, seen as 8-pixel `words`, over `old`. Returns whether its colours are known."""
    known = True
    for y in range(len(words)):
        for word in range(words.shape[1]):
            if words[y, word] != old[y, word]:
                old[y, word] = words[y, word]
                for x in range(8 * word, 8 * word + 8):
                    known = known and palette[new[y, x], 0] >= 0
                    for row in (y * ROWS_OUT, (y + 1) * ROWS_OUT - 1):
                        stale[row // ROWS_IN, x * COLUMNS_OUT // COLUMNS_IN] = True
                        stale[row // ROWS_IN, ((x + 1) * COLUMNS_OUT - 1) // COLUMNS_IN] = True
    return known


@compiled
def _refresh(
    numbers: np.ndarray, palette: np.ndarray, stale: np.ndarray, frame: np.ndarray
) -> None:
    for row in range(len(stale)):
        for column in range(stale.shape[1]):
            if not stale[row, column]:
                continue
            stale[row, column] = False
            top, left, red, green, blue = row * ROWS_IN, column * COLUMNS_IN, 0, 0, 0
            for y in range(top // ROWS_OUT, (top + ROWS_IN - 1) // ROWS_OUT + 1):
                height = min(top + ROWS_IN, (y + 1) * ROWS_OUT) - max(top, y * ROWS_OUT)
                for x in range(left // COLUMNS_OUT, (left + COLUMNS_IN - 1) // COLUMNS_OUT + 1):
                    width = min(left + COLUMNS_IN, (x + 1) * COLUMNS_OUT) - max(
                        left, x * COLUMNS_OUT
                    )
                    one, other = numbers[0, y, x], numbers[1, y, x]
                    red += height * width * max(palette[one, 0], palette[other, 0])
                    green += height * width * max(palette[one, 1], palette[other, 1])
                    blue += height * width * max(palette[one, 2], palette[other, 2])
            frame[row, column, 0] = (red + AREA // 2) // AREA
            frame[row, column, 1] = (green + AREA // 2) // AREA
            frame[row, column, 2] = (blue + AREA // 2) // AREA
