"""Where the ball and the paddles are, read from an observation's pixels."""

import numpy as np

from pong_mcts.spec import COURT_COLOUR

_TOP, _BOTTOM = 16, 88  # The rows between the walls.
_ENEMY, _PLAYER = slice(8, 14), slice(82, 88)  # The columns that the paddles move in.
# Above the court's colour, only the ball has more blue than green: 219 against 164.
_BALL_GREEN, _BALL_EXCESS = 164, 55
_FAINTEST = 20  # A sum below this is rounding.


def sight(frames: np.ndarray) -> np.ndarray:
    """float32 `[n, 4]` from uint8 `[n, 96, 96, 3]`: centres in pixels, NaN where nothing shows.

    They are the ball's column and row, the player's row and the enemy's.
    """
    green, blue = (frames[:, _TOP:_BOTTOM, :, c].astype(np.int16) - COURT_COLOUR[c] for c in (1, 2))
    ball = np.maximum(blue - green - 1, 0)
    found = [_centre(ball.sum(1), 0), _centre(ball.sum(2), _TOP)]
    for columns in (_PLAYER, _ENEMY):
        paddle = green[..., columns] - ball[..., columns] * (_BALL_GREEN / _BALL_EXCESS)
        found.append(_centre(paddle.clip(0).sum(2), _TOP))
    return np.stack(found, axis=1, dtype=np.float32)


def _centre(masses: np.ndarray, first: int) -> np.ndarray:
    totals = masses.sum(1)
    moments = (masses * np.arange(first, first + masses.shape[1])).sum(1)
    return moments / np.where(totals < _FAINTEST, np.nan, totals)
