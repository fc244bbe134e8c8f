"""Recovering game boundaries and rewards from frames alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pong_mcts.dataset.points import BOARD_ROWS, COURT_ROWS, RESET_COLOUR, locate_ball
from pong_mcts.game.emulator import scoreboard_frames
from pong_mcts.spec import COURT_COLOUR

_WINNING_SCORE = 21
_SCORES = _WINNING_SCORE + 1
_SIDES = slice(6, 48), slice(48, 90)  # The opponent's score, then the player's.
_MAX_MISFIT = 6.0  # The root of the mean squared difference from the nearest score, in levels.

_OPPONENT_COLUMNS = slice(9, 12)
_CENTRE, _MIDDLE_HALF_WIDTH, _GOAL_DISTANCE = 48.0, 16, 33

# The scoreboard is drawn a frame late, so it leaves open which of two steps held a point. The
# serve settles that. It shows 16 steps later if the ball has only just left the centre, else 17.
_SERVE_STEPS, _JUST_SERVED = 16, 0.8


class UnreadableError(Exception):
    """The frames do not show games of Pong from start to end."""


@dataclass
class Game:
    """Rows `first` to `end` of a file. `points` maps a row to its reward."""

    first: int
    end: int
    points: dict[int, float] = field(default_factory=dict)
    terminated: bool = False

    def __len__(self) -> int:
        return self.end - self.first


class _Sightings(NamedTuple):
    scores: np.ndarray  # [N, 2], the opponent's and ours; from `_look`, their templates
    ball: np.ndarray  # [N], its distance right of the centre in pixels; NaN if it is not seen
    waiting: np.ndarray  # [N], true until a game's first serve: no ball and no opponent


def find_games(slices: Iterable[np.ndarray]) -> list[Game]:
    """From uint8 `[n, 96, 96, 3]` slices of games that lie end to end."""
    parts, rows = [], 0
    for frames in slices:
        parts.append(_look(frames, rows))
        rows += len(frames)
    seen = _Sightings(*map(np.concatenate, zip(*parts, strict=True)))
    seen = seen._replace(scores=np.transpose([_scores(seen.scores[:, i], i) for i in (0, 1)]))

    scoreless = seen.scores.sum(axis=1) == 0
    fresh = scoreless & seen.waiting
    starts = (scoreless[1:] & ~scoreless[:-1]) | (fresh[1:] & ~fresh[:-1])
    edges = [0, *(np.flatnonzero(starts) + 1).tolist(), rows]
    return [_read_game(seen, first, end) for first, end in pairwise(edges)]


@cache
def _templates(side: int) -> np.ndarray:
    """A side's scores, flattened; then each score mixed with the one before, as it first shows."""
    frames = np.concatenate(scoreboard_frames(_SCORES))
    return frames[:, BOARD_ROWS, _SIDES[side]].reshape(len(frames), -1).astype(np.float64)


def _misfits(found: np.ndarray, side: int) -> np.ndarray:
    """`[n, templates]` mean squared differences."""
    known = _templates(side)
    return ((found**2).sum(1)[:, None] - 2 * found @ known.T + (known**2).sum(1)) / known.shape[1]


def _scores(matches: np.ndarray, side: int) -> list[int]:
    """From each row's nearest template. A mix can look like another score: 3 with 4 is a 9."""
    lookalikes = _misfits(_templates(side), side).argmin(axis=1).tolist()
    first_shows = dict(enumerate(lookalikes[_SCORES:]))
    scores = [0]
    for match in matches.tolist():
        last = scores[-1]
        if match == lookalikes[last]:
            scores.append(last)
        else:
            scores.append(last + 1 if match == first_shows.get(last + 1) else match % _SCORES)
    return scores[1:]


def _look(frames: np.ndarray, first_row: int) -> _Sightings:
    court_row = np.median(frames[:, COURT_ROWS.start], axis=1)
    reset = (abs(court_row - RESET_COLOUR) < 8).all(axis=1)
    matches = np.zeros((len(frames), 2), int)
    for side, columns in enumerate(_SIDES):
        found = frames[:, BOARD_ROWS, columns].reshape(len(frames), -1)
        misfits = _misfits(found.astype(np.float64), side)
        misfits[reset, 0] = -1
        if (odd := misfits.min(axis=1) > _MAX_MISFIT**2).any():
            raise UnreadableError(f"row {first_row + odd.argmax()} shows no score that Pong has")
        matches[:, side] = misfits.argmin(axis=1)

    ball = locate_ball(frames)[0] - _CENTRE
    ball[reset] = np.nan
    opponent = (frames[:, COURT_ROWS, _OPPONENT_COLUMNS, 0] > COURT_COLOUR[0] + 8).any(
        axis=(1, 2)
    ) & ~reset
    return _Sightings(matches, ball, np.isnan(ball) & ~opponent)


def _read_game(seen: _Sightings, first: int, end: int) -> Game:
    game, scores = Game(first, end), seen.scores[first:end]
    for row in (first + np.flatnonzero(np.diff(scores, axis=0).any(axis=1))).tolist():
        before, after = seen.scores[row : row + 2].tolist()
        change = after[0] - before[0], after[1] - before[1]
        if change not in ((0, 1), (1, 0)):
            raise UnreadableError(f"the score jumps from {before} to {after} at row {row + 1}")
        game.points[_row_of_point(seen.ball, row, first, end)] = change[1] - change[0]

    # No frame follows a game's last point. It was scored if the ball is last seen at a goal.
    last_seen = seen.ball[max(first, end - 2) : end]
    ball = next((x for x in last_seen[::-1] if not np.isnan(x)), 0.0)
    winner = int(ball < 0)
    game.terminated = bool(scores[-1].max() == _WINNING_SCORE)
    just_scored = end - 2 in game.points or end - 3 in game.points
    if abs(ball) > _GOAL_DISTANCE and scores[-1, winner] == _WINNING_SCORE - 1 and not just_scored:
        game.points[end - 1], game.terminated = 2 * winner - 1, True
    return game


def _row_of_point(ball: np.ndarray, row: int, first: int, end: int) -> int:
    """`row` or the one before it, where the score first differs in the frame after `row`."""
    soon = range(row + _SERVE_STEPS - 2, min(row + _SERVE_STEPS + 2, end))
    serve = next((at for at in soon if abs(ball[at]) < _MIDDLE_HALF_WIDTH), None)
    if serve is None:
        return row
    scored = serve - _SERVE_STEPS - (abs(ball[serve]) > _JUST_SERVED)
    return int(np.clip(scored, max(row - 1, first), row))
