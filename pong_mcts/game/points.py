"""Finding the points, and the games that they belong to, in frames alone.

The scoreboard shows that a point was scored. It is drawn one console frame late, so the point
belongs to one of the two steps before it changes, and the time of the next serve tells which. Where
the frames end too soon for that, the ball's position and speed tell whether it crosses a goal line.
That misplaces about 1 point in 250 by a step, when the ball meets a wall as it leaves.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from pong_mcts.game.objects import BALL_X, OPPONENT, ball_mass, object_positions
from pong_mcts.spec import COURT_COLOUR, FRAME_SHAPE

BOARD_ROWS = slice(0, 11)

# The digits, each of 5 x 3 blocks.
_FONT = (
    "### .#. ### ### #.# ### #.. ### ### ###",
    "#.# .#. ..# ..# #.# #.. #.. ..# #.# #.#",
    "#.# .#. ### .## ### ### ### ..# ### ###",
    "#.# .#. #.. ..# ..# ..# #.# ..# #.# ..#",
    "### .#. ### ### ..# ### ### ..# ### ..#",
)
# A pixel in each block of the two digits of the opponent's score, and then of the player's.
_BLOCK_ROWS = np.array([1, 3, 5, 6, 8])[:, None]
_BLOCK_COLUMNS = np.array([13, 15, 18, 22, 25, 27]) + np.array([0, 48])[:, None, None]
_LIT = np.array([101, 129])[:, None, None]  # Halfway from the background's green to each side's.
_BLANK = 5, [0, 48, 95]  # Pixels beside the digits.
_RESET_COLOUR = 109, 118, 43  # The background in the first frame after the console is reset.
_NOISE = 2  # The levels by which another program's rounding may have changed a pixel.

_WINNING_SCORE = 21  # The game ends before it is drawn.
# A scoreboard is one number: one of these two, or `_NIL_NIL + 21 * opponent + player`.
_NO_BOARD, _AFTER_RESET, _NIL_NIL = range(3)
# The steps from a point to the frame of the next serve, or one more if the ball has then left the
# centre by more than `_JUST_SERVED`. No rally is shorter.
_SERVE_STEPS = 16

# Distances are in pixels, and were measured on replayed games.
_CENTRE, _JUST_SERVED, _MIDFIELD = 48.0, 0.8, 16  # Where a serve starts, and distances from there.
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


class UnreadableError(Exception):
    """The frames do not show games of Pong from start to end."""


@dataclass
class FoundGame:
    """Rows `first` to `end` of a file. `points` maps a row to its reward."""

    first: int
    end: int
    points: dict[int, float] = field(default_factory=dict)
    terminated: bool = False

    def __len__(self) -> int:
        return self.end - self.first


def _patterns(blocks: np.ndarray) -> np.ndarray:
    """A bit for each of a score's blocks, from bool `[..., 5, 6]`."""
    return blocks.reshape(*blocks.shape[:-2], 30) @ 2 ** np.arange(30)


def _known_scores() -> dict[int, int]:
    """The score that each pattern stands for.

    A new score may first show blended with the old one. Where that looks like a third score, as 3
    with 4 looks like 9, it is read as that for the one frame.
    """
    digits = np.array([[[*digit] for digit in row.split()] for row in _FONT]).swapaxes(0, 1) == "#"
    tens, units = np.divmod(np.arange(_WINNING_SCORE), 10)
    alone = _patterns(np.dstack([digits[tens] & (tens > 0)[:, None, None], digits[units]])).tolist()
    blended = {old | new: score for score, (old, new) in enumerate(pairwise(alone), 1)}
    return blended | {pattern: score for score, pattern in enumerate(alone)}


_PATTERNS, _SCORES = np.transpose(sorted(_known_scores().items()))


def read_scoreboards(frames: np.ndarray) -> np.ndarray:
    """uint64 `[n]`, a number for the score in each of `[n, 96, 96, 3]`; 0 if it shows none."""
    patterns = _patterns(frames[:, _BLOCK_ROWS, _BLOCK_COLUMNS, 1] > _LIT)
    known = _PATTERNS.searchsorted(patterns).clip(max=len(_PATTERNS) - 1)
    boards = _NIL_NIL + _SCORES[known] @ (_WINNING_SCORE, 1)
    on_court, after_reset = (
        (abs(frames[:, *_BLANK] - np.array(colour)) <= _NOISE).all(axis=(1, 2))
        for colour in (COURT_COLOUR, _RESET_COLOUR)
    )
    boards[~on_court | (_PATTERNS[known] != patterns).any(axis=1)] = _NO_BOARD
    boards[after_reset] = _AFTER_RESET
    return boards.astype(np.uint64)


def find_points(
    rewards: np.ndarray, boards: np.ndarray, frames: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """bool `[T]`: the steps that ended a rally; `None` if the frames do not show the score.

    Args:
        rewards: `[T]`, of consecutive steps of one game. Where they are the game's own, they
            settle a point's step, which spares looking at the ball.
        boards: `[T]`, from `read_scoreboards`.
        frames: Gives the frames of some of those steps.
    """
    return _find_points(rewards, boards, lambda steps: _ball_extent(frames(steps)))


def points_of_single_steps(rewards: np.ndarray, frames: np.ndarray) -> np.ndarray | None:
    """As `find_points`, for steps that are not consecutive: each is judged by its own frame."""
    if (read_scoreboards(frames) == _NO_BOARD).any():
        return None
    x, width = _ball_extent(frames).T
    in_play = abs(x - _MIDDLE) < _PADDLES
    rewarded = (rewards != 0) & is_unshaped(rewards) & ~in_play
    return rewarded | _crosses(x, width, np.full(len(x), np.nan))


def is_unshaped(rewards: np.ndarray) -> bool:
    """Whether every reward is -1, 0 or 1, as the game's own are."""
    return bool(((rewards == 0) | (abs(rewards) == 1)).all())


def find_games(slices: Iterable[np.ndarray]) -> list[FoundGame]:
    """The games that lie end to end in uint8 `[n, 96, 96, 3]` slices, with their rewards."""
    parts, rows = [], 0
    for frames in slices:
        boards = read_scoreboards(frames)
        for row in rows + np.flatnonzero(boards == _NO_BOARD)[:1]:
            raise UnreadableError(f"row {row} shows no score that Pong has")
        # Until a game's first serve, there is no ball and no opponent.
        waiting = boards == _AFTER_RESET
        nil = boards == _NIL_NIL
        waiting[nil] = np.isnan(object_positions(frames[nil])[:, [BALL_X, OPPONENT]]).all(axis=1)
        parts.append((boards, waiting, _ball_extent(frames)))
        rows += len(frames)
    boards, waiting, ball = map(np.concatenate, zip(*parts, strict=True))
    scoreless = boards <= _NIL_NIL
    starts = (scoreless[1:] & ~scoreless[:-1]) | (waiting[1:] & ~waiting[:-1])
    edges = [0, *(np.flatnonzero(starts) + 1).tolist(), rows]
    return [_read_game(first, boards[first:end], ball[first:end]) for first, end in pairwise(edges)]


def _read_game(first: int, boards: np.ndarray, ball: np.ndarray) -> FoundGame:
    end = first + len(boards)
    if (points := _find_points(np.zeros(len(boards)), boards, ball.__getitem__)) is None:
        raise UnreadableError(f"the score changes too often in rows {first} to {end - 1}")
    shown = np.column_stack(np.divmod(boards.clip(_NIL_NIL).astype(int) - _NIL_NIL, _WINNING_SCORE))
    # The ball's last known x at each step. Whoever is on the other side gets that step's point.
    x = ball[np.maximum.accumulate(np.arange(len(ball)) * ~np.isnan(ball[:, 0])), 0]
    # A game ends with its last point, so a ball that is then past the loser's paddle has scored.
    at_match_point = (shown[-4:, int(x[-1] < _MIDDLE)] == _WINNING_SCORE - 1).all()
    if at_match_point and abs(x[-1] - _MIDDLE) > _PADDLES and not points[-_SERVE_STEPS:-2].any():
        points[-2:-1], points[-1] = False, True
    won = points & (x < _MIDDLE)
    scored = np.column_stack([points & ~won, won])
    # The score less the points so far must stay the same, except while a new score is being drawn.
    unexplained = shown - (scored.cumsum(axis=0) - scored)
    settled = np.flatnonzero(~points[:-1]) + 1
    for row in settled[1:][np.diff(unexplained[settled], axis=0).any(axis=1)][:1]:
        raise UnreadableError(f"the score jumps to {shown[row].tolist()} at row {first + row}")
    rewards = {first + step: 1.0 if won[step] else -1.0 for step in np.flatnonzero(points).tolist()}
    return FoundGame(first, end, rewards, bool((shown[-1] + scored[-1]).max() == _WINNING_SCORE))


def _find_points(
    rewards: np.ndarray, boards: np.ndarray, ball: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """As `find_points`. `ball` gives the `_ball_extent` of some of the steps."""
    steps = len(rewards)
    changed = (boards[1:] != boards[:-1]) & (boards[:-1] != _AFTER_RESET)
    # A new score may first show blended with the old one, which makes two changes in a row.
    changes = np.flatnonzero(changed) + 1
    gaps = np.diff(changes, prepend=-_SERVE_STEPS)
    shown = changes[gaps > 1]
    if (boards == _NO_BOARD).any() or len(changes) > 2 * len(shown):
        return None
    if (np.diff(shown) < _SERVE_STEPS).any():
        return None

    rewarded = np.flatnonzero(rewards[:-2])
    follows = np.isin(rewarded + 1, shown) | np.isin(rewarded + 2, shown)
    points = rewards != 0 if is_unshaped(rewards) and follows.all() else np.zeros(steps, bool)
    for step in shown.tolist():
        if not points[max(step - 2, 0) : step].any():
            point = _step_of_point(ball, step, steps)
            points[max(point, 0)] = point >= 0  # It may belong to the step before the first.
    if not points[-_SERVE_STEPS:].any():
        tail = np.arange(max(steps - 2, 0), steps)
        points[tail[_crosses_during(ball, tail)][:1]] = True
    return points


def _step_of_point(ball: Callable[[np.ndarray], np.ndarray], shown: int, steps: int) -> int:
    """`shown - 1` or `shown - 2`, for a score that first shows in the frame of the step `shown`."""
    soon = np.arange(shown + _SERVE_STEPS - 3, shown + _SERVE_STEPS + 1)
    if soon[-1] < steps:
        from_centre = abs(ball(soon)[:, 0] - _CENTRE)
        for serve in np.flatnonzero(from_centre < _MIDFIELD)[:1]:
            point = soon[serve] - _SERVE_STEPS - (from_centre[serve] > _JUST_SERVED)
            return int(np.clip(point, shown - 2, shown - 1))
    before, last = _crosses_during(ball, np.array([max(shown - 2, 0), shown - 1]))
    return shown - 1 if last and not (before and shown > 1) else shown - 2


def _ball_extent(frames: np.ndarray) -> np.ndarray:
    """`[n, 2]`: the mean and the standard deviation of the ball's x; NaN if it is not seen."""
    mass = ball_mass(frames)
    weights = (mass * (mass >= 2 * _NOISE)).sum(axis=1)
    # A fast ball that leaves on the right wraps around to the left edge.
    columns = np.arange(FRAME_SHAPE[1])
    x = columns + 0.5 + len(columns) * (weights[:, -8:].any(axis=1, keepdims=True) & (columns < 8))
    with np.errstate(invalid="ignore"):
        shares = weights / weights.sum(axis=1, keepdims=True)
    mean = (shares * x).sum(axis=1)
    return np.column_stack([mean, np.sqrt((shares * (x - mean[:, None]) ** 2).sum(axis=1))])


def _crosses_during(ball: Callable[[np.ndarray], np.ndarray], steps: np.ndarray) -> np.ndarray:
    """Whether the ball crosses a goal line during each of some consecutive `steps`."""
    x, width = ball(np.concatenate([[max(steps[0] - 1, 0)], steps])).T
    return _crosses(x[1:], width[1:], np.where(steps > 0, abs(np.diff(x)), np.nan))


def _crosses(x: np.ndarray, width: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """`moved` is the distance since the last frame. Where it is NaN, the width gives the speed."""
    units = np.where(np.isnan(moved), 1 + np.digitize(width, _WIDTHS), np.rint(moved / _SPEED_UNIT))
    distance = abs(x - _MIDDLE)
    already_out = ((distance > _OUT) & (width < _OUT_WIDTH)) | (distance > _FAR_OUT)
    return (distance + _LOOKAHEAD * _SPEED_UNIT * units.clip(0, 4) > _GOAL_LINE) & ~already_out
