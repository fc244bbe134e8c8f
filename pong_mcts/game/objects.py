"""Where the ball and the paddles are, from an observation's pixels or from the console's RAM."""

import numpy as np

from pong_mcts.spec import COURT, COURT_COLOUR, FRAME_SHAPE

# The columns of `measure_objects`. `object_positions` has the first four.
BALL_X, BALL_Y, PLAYER, OPPONENT, PLAYER_LENGTH = range(5)

COURT_ROWS = COURT[1]
PADDLE_COLUMNS = {PLAYER: slice(82, 88), OPPONENT: slice(8, 14)}

# The addresses of AtariARI (arXiv 1906.08226).
RAM_FACTS = {
    "ball_x": 49,
    "ball_y": 54,
    "player_y": 51,
    "enemy_y": 50,
    "player_score": 14,
    "enemy_score": 13,
}

# Half a pixel of the console's 160 x 210 screen, of which each measurement is a whole multiple.
_ACROSS, _DOWN = FRAME_SHAPE[1] / 160 / 2, FRAME_SHAPE[0] / 210 / 2
UNITS = np.array([_ACROSS, _DOWN, _DOWN, _DOWN, 2 * _DOWN], np.float32)
_ORIGINS = np.array([-0.5, -0.5, -0.5, -0.5, 0], np.float32)

# After the background is subtracted, only the ball has more blue than green: 219 against 164.
_BALL_GREEN, _BALL_EXCESS = 164, 55
_MIN_MASS = 20  # A smaller sum of intensities is rounding error from the resize.
_INSIDE_PLAYER = slice(84, 86)  # The columns that the player's paddle covers in full.
# From a pixel's green and blue, less the background's, to the share of it that the paddle covers.
_PADDLE_SHARE = np.linalg.inv(np.subtract([[186, 92], [236, 236]], COURT_COLOUR[1:]))[:, 0]


def ball_mass(frames: np.ndarray) -> np.ndarray:
    """`[n, 72, 96]`: how much of each pixel between the walls the ball covers, from 0 to 54."""
    return np.maximum(_excess(frames, 2) - _excess(frames, 1) - 1, 0)


def object_positions(frames: np.ndarray) -> np.ndarray:
    """The object positions in uint8 frames `[n, 96, 96, 3]`, as float32 `[n, 4]`.

    They are the ball's column and row, the player's row and the opponent's row. Each is a centre
    of mass in pixels, or NaN if the object is not visible.
    """
    ball, top = ball_mass(frames), COURT_ROWS.start
    found = [_centre_of_mass(ball.sum(1), 0), _centre_of_mass(ball.sum(2), top)]
    for columns in PADDLE_COLUMNS.values():
        green = _excess(frames[:, :, columns], 1)
        paddle = green - ball[..., columns] * (_BALL_GREEN / _BALL_EXCESS)
        found.append(_centre_of_mass(paddle.clip(0).sum(2), top))
    return np.stack(found, axis=1, dtype=np.float32)


def measure_objects(frames: np.ndarray) -> np.ndarray:
    """float32 `[n, 5]`: the object positions and the length of the player's paddle, in `UNITS`.

    A frame is the maximum of two console frames, so the player's paddle looks longer the faster it
    moves. Its length is the only sign of where it is at the end of a step. The rounding removes
    the resize's noise, which a simulation would otherwise add up from step to step.
    """
    found = object_positions(frames)
    excess = frames[:, COURT_ROWS, _INSIDE_PLAYER, 1:] - np.array(COURT_COLOUR[1:])
    covered = (excess @ _PADDLE_SHARE).max(2)  # The ball seldom hides a row of both columns.
    covered *= covered > 0.03
    lengths, rows = covered.sum(1), np.arange(COURT_ROWS.start, COURT_ROWS.stop)
    found[:, PLAYER] = covered @ rows / np.where(lengths > 0, lengths, np.nan)
    measured = np.column_stack([found, lengths]).astype(np.float32)
    return np.rint((measured - _ORIGINS) / UNITS) * UNITS + _ORIGINS


def read_ram(ram: np.ndarray) -> dict[str, np.ndarray]:
    """Read `[n]` columns from uint8 `[n, 128]`. From a point to the next serve, `ball_y` is 0."""
    facts = {name: ram[:, address].astype(np.int16) for name, address in RAM_FACTS.items()}
    return facts | {"ball_off_court": facts["ball_y"] == 0}


def _excess(frames: np.ndarray, channel: int) -> np.ndarray:
    """One channel of the rows between the walls, less the background's."""
    return frames[:, COURT_ROWS, :, channel].astype(np.int16) - COURT_COLOUR[channel]


def _centre_of_mass(masses: np.ndarray, first: int) -> np.ndarray:
    totals = masses.sum(1)
    moments = (masses * np.arange(first, first + masses.shape[1])).sum(1)
    return moments / np.where(totals < _MIN_MASS, np.nan, totals)
