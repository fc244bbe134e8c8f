"""Where the ball and the paddles are, from an observation's pixels or from the console's RAM."""

from typing import Any

import numpy as np

from pong_mcts.errors import ShapeError
from pong_mcts.kernels.compiled import compiled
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
_MIN_SHARE = 0.03  # And so is a smaller share of a pixel.
_INSIDE_PLAYER = 84, 85  # The columns that the player's paddle covers in full.
_TOP, _BOTTOM, _WIDTH = COURT_ROWS.start, COURT_ROWS.stop, FRAME_SHAPE[1]
_PADDLES = tuple((paddle, span.start, span.stop) for paddle, span in PADDLE_COLUMNS.items())
_, _GREEN, _BLUE = COURT_COLOUR
# From a pixel's green and blue, less the background's, to the share of it that the paddle covers.
_PADDLE_SHARE = tuple(np.linalg.inv(np.subtract([[186, 92], [236, 236]], (_GREEN, _BLUE)))[:, 0])


def ball_mass(frames: np.ndarray) -> np.ndarray:
    """`[n, 72, 96]`: how much of each pixel between the walls the ball covers, from 0 to 54."""
    court = frames[:, COURT_ROWS].astype(np.int16)
    return _ball_share.py_func(court[..., 1], court[..., 2])  # type: ignore[attr-defined]


def object_positions(frames: np.ndarray) -> np.ndarray:
    """The object positions in uint8 frames `[n, 96, 96, 3]`, as float32 `[n, 4]`.

    They are the ball's column and row, the player's row and the opponent's row. Each is a centre
    of mass in pixels, or NaN if the object is not visible.
    """
    masses, moments = _moments(_checked(frames))[:, :, :PLAYER_LENGTH]
    return (moments / np.where(masses < _MIN_MASS, np.nan, masses)).astype(np.float32)


def measure_objects(frames: np.ndarray) -> np.ndarray:
    """float32 `[n, 5]`: the object positions and the length of the player's paddle, in `UNITS`.

    A frame is the maximum of two console frames, so the player's paddle looks longer the faster it
    moves. Its length is the only sign of where it is at the end of a step. The rounding removes
    the resize's noise, which a simulation would otherwise add up from step to step.
    """
    masses, moments = _moments(_checked(frames))
    measured = moments / np.where(masses < [*[_MIN_MASS] * 4, _MIN_SHARE], np.nan, masses)
    measured[:, PLAYER], measured[:, PLAYER_LENGTH] = measured[:, -1], masses[:, -1]
    return np.rint((measured.astype(np.float32) - _ORIGINS) / UNITS) * UNITS + _ORIGINS


def read_ram(ram: np.ndarray) -> dict[str, np.ndarray]:
    """Read `[n]` columns from uint8 `[n, 128]`. From a point to the next serve, `ball_y` is 0."""
    facts = {name: ram[:, address].astype(np.int16) for name, address in RAM_FACTS.items()}
    return facts | {"ball_off_court": facts["ball_y"] == 0}


def _checked(frames: np.ndarray) -> np.ndarray:
    """Compiled code does not check bounds."""
    if frames.shape[1:] != FRAME_SHAPE:
        raise ShapeError(f"Frames must have the shape [n, 96, 96, 3], got {list(frames.shape)}.")
    return np.ascontiguousarray(frames, np.uint8)


@compiled
def _ball_share(green: Any, blue: Any) -> Any:
    return np.maximum((blue - _BLUE) - (green - _GREEN) - 1, 0)


@compiled
def _moments(frames: np.ndarray) -> np.ndarray:
    """`[2, n, 5]`: the sums of intensities, and those sums weighted by the column or the row.

    The first four are of `object_positions`. The last is of the rows that the player covers.
    """
    sums = np.zeros((2, len(frames), 5))
    for index in range(len(frames)):
        frame, masses, moments = frames[index], sums[0, index], sums[1, index]
        for y in range(_TOP, _BOTTOM):
            row, ball, across = frame[y].ravel(), 0, 0
            for x in range(_WIDTH):
                share = _ball_share(np.int32(row[3 * x + 1]), np.int32(row[3 * x + 2]))
                ball, across = ball + share, across + share * x
            masses[BALL_X] += ball
            masses[BALL_Y] += ball
            moments[BALL_X] += across
            moments[BALL_Y] += ball * y

            for paddle, first, end in _PADDLES:
                for x in range(first, end):
                    green, blue = np.int32(frame[y, x, 1]), np.int32(frame[y, x, 2])
                    of_ball = _ball_share(green, blue) * (_BALL_GREEN / _BALL_EXCESS)
                    mass = max(green - _GREEN - of_ball, 0.0)
                    masses[paddle] += mass
                    moments[paddle] += mass * y

            covered = 0.0
            for x in _INSIDE_PLAYER:  # The ball seldom hides a row of both columns.
                green, blue = np.int32(frame[y, x, 1]) - _GREEN, np.int32(frame[y, x, 2]) - _BLUE
                covered = max(covered, green * _PADDLE_SHARE[0] + blue * _PADDLE_SHARE[1])
            if covered > _MIN_SHARE:
                masses[-1] += covered
                moments[-1] += covered * y
    return sums
