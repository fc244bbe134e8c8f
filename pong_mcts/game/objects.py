"""Object positions: the ball and the paddles, located in an observation's pixels."""

import numpy as np

from pong_mcts.spec import COURT_COLOUR

_TOP, _BOTTOM = 16, 88  # The rows between the walls.
_ENEMY, _PLAYER = slice(8, 14), slice(82, 88)  # The columns that the paddles move in.
# After the background is subtracted, only the ball has more blue than green: 219 against 164.
_BALL_GREEN, _BALL_EXCESS = 164, 55
_MIN_MASS = 20  # A smaller sum of intensities is rounding error from the resize.


def object_positions(frames: np.ndarray) -> np.ndarray:
    """The object positions in uint8 frames `[n, 96, 96, 3]`, as float32 `[n, 4]`.

    They are the ball's column and row, the player's row and the opponent's row. Each is a centre
    of mass in pixels, or NaN if the object is not visible.
    """
    green, blue = (frames[:, _TOP:_BOTTOM, :, c].astype(np.int16) - COURT_COLOUR[c] for c in (1, 2))
    ball = np.maximum(blue - green - 1, 0)
    found = [_centre_of_mass(ball.sum(1), 0), _centre_of_mass(ball.sum(2), _TOP)]
    for columns in (_PLAYER, _ENEMY):
        paddle = green[..., columns] - ball[..., columns] * (_BALL_GREEN / _BALL_EXCESS)
        found.append(_centre_of_mass(paddle.clip(0).sum(2), _TOP))
    return np.stack(found, axis=1, dtype=np.float32)


def _centre_of_mass(masses: np.ndarray, first: int) -> np.ndarray:
    totals = masses.sum(1)
    moments = (masses * np.arange(first, first + masses.shape[1])).sum(1)
    return moments / np.where(totals < _MIN_MASS, np.nan, totals)
