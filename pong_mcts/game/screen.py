"""The area resize from the console's screen to an observation.

Pillow's box filter ignores partly covered pixels, so it is not this resize. All sums here are
whole numbers that float32 holds exactly, so every machine computes the same frame.
"""

from typing import Any

import numpy as np

from pong_mcts.spec import FRAME_SHAPE

SCREEN_SHAPE = (210, 160, 3)


def _overlaps(source: int, target: int) -> np.ndarray:
    """`[target, source]`: how much of each source pixel lies in each target pixel."""
    fine = np.repeat(np.eye(source, dtype=np.float32), target, axis=0)
    return fine.reshape(target, source, source).sum(axis=1)


# The weights repeat: every 35 rows become 16, and every 5 columns become 3.
ROWS_IN, ROWS_OUT, COLUMNS_IN, COLUMNS_OUT = 35, 16, 5, 3
_ROWS = _overlaps(ROWS_IN, ROWS_OUT)
_COLUMNS = np.kron(_overlaps(COLUMNS_IN, COLUMNS_OUT).T, np.eye(3, dtype=np.float32))
AREA = ROWS_IN * COLUMNS_IN  # Odd, so rounding never meets a tie.


def resize_screen(screen: np.ndarray) -> np.ndarray:
    """Average uint8 `[210, 160, 3]` down to `[96, 96, 3]`, as OpenCV's `INTER_AREA` does."""
    rows = _ROWS @ screen.reshape(6, ROWS_IN, -1).astype(np.float32)
    sums = rows.reshape(12, -1, 15) @ _COLUMNS
    sums *= 1 / AREA
    return np.rint(sums, out=sums).astype(np.uint8).reshape(FRAME_SHAPE)


class Screens:
    """The console's last two frames."""

    def __init__(self, ale: Any) -> None:
        self._ale, self._frames = ale, np.stack([ale.getScreenRGB()] * 2)

    def take(self, slot: int) -> None:
        """Read the console's screen as frame 0 or 1."""
        self._ale.getScreenRGB(self._frames[slot])

    def maximum(self) -> np.ndarray:
        """uint8 `[210, 160, 3]`."""
        return np.maximum(self._frames[0], self._frames[1])

    def observation(self) -> np.ndarray:
        return resize_screen(self.maximum())
