"""Finding the steps at which a point was scored, whatever was done to the rewards.

The scoreboard shows that a point was scored. It is drawn one console frame late, so the point
belongs to one of the two steps before it changes. The ball's position and speed tell which, and
whether the last two steps scored, since no frame shows their result.
"""

from collections.abc import Callable

import numpy as np
import xxhash

from pong_mcts.spec import COURT_COLOUR, FRAME_SHAPE

BOARD_ROWS, COURT_ROWS = slice(0, 11), slice(17, 88)
RESET_COLOUR = 109, 118, 43  # The background in the first frame after the console is reset.

_NO_BOARD, _AFTER_RESET = 0, 1  # In place of a scoreboard's hash.
_DIGIT_ROW, _BLANK_COLUMNS = 5, [0, 48, 95]
_OPPONENT_GREEN, _PLAYER_GREEN = 130, 186
_SHORTEST_RALLY = 16  # In steps. The serve alone takes this long.

# Distances are in pixels, and were measured on replayed games.
_MIDDLE = 48.35  # The x halfway between the two goal lines.
_GOAL_LINE = 45.55  # Its distance from there.
_SPEED_UNIT = 2.4  # The ball moves a whole multiple of this in a step.
_LOOKAHEAD = 0.875  # The share of a step's movement that counts towards a point in that step.
# A frame is the maximum of two console frames, so a faster ball looks wider. These standard
# deviations of its pixels' x separate the four speeds.
_WIDTHS = 0.69, 0.85, 1.15
# The ball scored in the step before if it is this far out and cut this narrow, or further out.
_OUT, _OUT_WIDTH, _FAR_OUT = 45.75, 0.485, 47.0
_PADDLES = 36  # Their distance from the middle.


def scoreboard_hashes(frames: np.ndarray) -> np.ndarray:
    """uint64 `[n]` from frames `[n, 96, 96, 3]`; 0 where a frame does not show Pong's score."""
    blank, green = frames[:, _DIGIT_ROW, _BLANK_COLUMNS], frames[:, _DIGIT_ROW, :, 1]
    shown = (blank == COURT_COLOUR).all(axis=(1, 2))
    shown &= (green == _OPPONENT_GREEN).any(axis=1) & (green == _PLAYER_GREEN).any(axis=1)
    boards = (board.tobytes() for board in frames[:, BOARD_ROWS])
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, boards), np.uint64, len(frames))
    hashes[~shown] = _NO_BOARD
    hashes[(blank == RESET_COLOUR).all(axis=(1, 2))] = _AFTER_RESET
    return hashes


def locate_ball(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[n]` each: the mean and standard deviation of the x of the ball's pixels; NaN if unseen."""
    red, green, blue = (
        frames[:, COURT_ROWS, :, channel].astype(np.int16) - level
        for channel, level in enumerate(COURT_COLOUR)
    )
    # Only the ball differs from the background more in blue than in red and in green.
    weights = (blue * ((blue > 8) & (blue > red) & (blue > green))).sum(axis=1)
    # A fast ball that leaves on the right wraps around to the left edge.
    columns = np.arange(FRAME_SHAPE[1])
    x = columns + 0.5 + len(columns) * (weights[:, -8:].any(axis=1, keepdims=True) & (columns < 8))
    with np.errstate(invalid="ignore"):
        shares = weights / weights.sum(axis=1, keepdims=True)
    mean = (shares * x).sum(axis=1)
    return mean, np.sqrt((shares * (x - mean[:, None]) ** 2).sum(axis=1))


def find_points(
    rewards: np.ndarray, boards: np.ndarray, frames: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """bool `[T]`: the steps that ended a rally; `None` if the frames do not show the score.

    Args:
        rewards: `[T]`, of consecutive steps of one game. Where they are the game's own, they
            settle a point's step, which spares looking at the ball.
        boards: `[T]`, from `scoreboard_hashes`.
        frames: Gives the frames of some of those steps.
    """
    steps = len(rewards)
    changed = (boards[1:] != boards[:-1]) & (boards[:-1] != _AFTER_RESET)
    # A new score may first show blended with the old one, which makes two changes in a row.
    changes = np.flatnonzero(changed) + 1
    gaps = np.diff(changes, prepend=-_SHORTEST_RALLY)
    shown = changes[gaps > 1]
    if (boards == _NO_BOARD).any() or len(changes) > 2 * len(shown):
        return None
    if (np.diff(shown) < _SHORTEST_RALLY).any():
        return None

    rewarded = np.flatnonzero(rewards[:-2])
    follows = np.isin(rewarded + 1, shown) | np.isin(rewarded + 2, shown)
    points = rewards != 0 if is_unshaped(rewards) and follows.all() else np.zeros(steps, bool)
    for step in shown.tolist():
        if not points[max(step - 2, 0) : step].any():
            before, last = _scores(frames, np.array([max(step - 2, 0), step - 1]))
            if step > 1:
                points[step - 2 if before or not last else step - 1] = True
            else:  # The point may belong to the step before the first.
                points[0] = last
    if not points[-_SHORTEST_RALLY:].any():
        tail = np.arange(max(steps - 2, 0), steps)
        points[tail[_scores(frames, tail)][:1]] = True
    return points


def points_of_single_steps(rewards: np.ndarray, frames: np.ndarray) -> np.ndarray | None:
    """As `find_points`, for steps that are not consecutive: each is judged by its own frame."""
    if (scoreboard_hashes(frames) == _NO_BOARD).any():
        return None
    x, width = locate_ball(frames)
    in_play = abs(x - _MIDDLE) < _PADDLES
    rewarded = (rewards != 0) & is_unshaped(rewards) & ~in_play
    return rewarded | _crosses(x, width, np.full(len(x), np.nan))


def is_unshaped(rewards: np.ndarray) -> bool:
    """Whether every reward is -1, 0 or 1, as the game's own are."""
    return bool(((rewards == 0) | (abs(rewards) == 1)).all())


def _scores(frames: Callable[[np.ndarray], np.ndarray], steps: np.ndarray) -> np.ndarray:
    """Whether the ball crosses a goal line during each of some consecutive `steps`."""
    x, width = locate_ball(frames(np.concatenate([[max(steps[0] - 1, 0)], steps])))
    return _crosses(x[1:], width[1:], np.where(steps > 0, abs(np.diff(x)), np.nan))


def _crosses(x: np.ndarray, width: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """`moved` is the distance since the last frame. Where it is NaN, the width gives the speed."""
    units = np.where(np.isnan(moved), 1 + np.digitize(width, _WIDTHS), np.rint(moved / _SPEED_UNIT))
    distance = abs(x - _MIDDLE)
    already_out = ((distance > _OUT) & (width < _OUT_WIDTH)) | (distance > _FAR_OUT)
    return (distance + _LOOKAHEAD * _SPEED_UNIT * units.clip(0, 4) > _GOAL_LINE) & ~already_out
