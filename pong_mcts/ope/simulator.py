"""The model-based estimator: each agent plays rallies in a simulator that is learned from the data.

The dynamics move the ball and the paddles, and sprites turn their positions back into frames. So
the agent itself plays, from pixels, and meets the states that its own mistakes lead to. An agent
whose probabilities change with the scoreboard plays whole simulated games, so that it sees the
scores that its own play leads to.
"""

from functools import cache

import numpy as np
import torch

from pong_mcts.dynamics import PARTS, ModelConfig, Simulation, State, sides, turned
from pong_mcts.game.emulator import scoreboard_frames
from pong_mcts.game.objects import (
    BALL_X,
    BALL_Y,
    COURT_ROWS,
    PADDLE_COLUMNS,
    PLAYER,
    PLAYER_LENGTH,
)
from pong_mcts.game.points import BOARD_ROWS
from pong_mcts.nets.mlp import draw
from pong_mcts.ope.rallies import Candidate, Rallies
from pong_mcts.spec import COURT, COURT_COLOUR, FRAME_SHAPE

RALLIES = 512
GAMES = 32  # For an agent that reads the score.
MAX_STEPS = 600  # A rally that lasts longer counts as 0.
# From fewer lost points, the dynamics learn that the paddle returns nearly any ball.
MIN_LOST = 100
_POINTS_IN_A_GAME, _POINTS_TO_WIN = 32, 21
_STACKS_PER_SCORE = 4  # That an agent is shown, to see whether it reads the score.

_GREEN = COURT[3]
_SIDE = FRAME_SHAPE[0]
_BALL_COLUMNS = 19, 77  # Between these, a sprite of the ball holds no part of a paddle.
_AROUND = np.arange(-3, 4)  # The pixels of the ball's sprite, from its centre.
_WHITE = 236
_MOST_SPRITES = 2_500
# A faster object looks longer. So the ball's and the opponent's sprites are chosen by their
# position and, with this weight, by their last move.
_MOVE_WEIGHT = 0.1


class Simulator:
    """Plays agents from pixels in the learned simulation.

    A serve depends on who won the last point, so half of the rallies start after a win, and half
    after a loss.
    """

    def __init__(self, rallies: Rallies) -> None:
        self._rallies = rallies
        self._simulation, self._sprites = Simulation(rallies, ModelConfig()), Sprites(rallies)
        reaches = _reaches(self._simulation.logged.positions)
        # With too few misses to learn from, a longer reach than any in the data is a miss.
        is_rare = (rallies.rewards < 0).sum() < MIN_LOST and not np.isnan(reaches).all()
        self._reach = np.nan_to_num(reaches).max(0) if is_rare else np.inf
        starts = rallies.starts
        # A game's first serve follows no point.
        last_point = np.where(rallies.steps[starts] > 0, rallies.rewards[starts - 1], 0)
        rng, chosen = np.random.default_rng(0), []
        for point in (1, -1):
            (fitting,) = np.nonzero(last_point == point)
            order = rng.permutation(fitting if len(fitting) else np.arange(len(starts)))
            chosen.append(np.resize(order, RALLIES // 2))
        self._starts = np.array([starts[order] for order in chosen])  # After a win; after a loss.

    def point_value(self, agent: Candidate) -> float:
        """The mean point over a game, in which each point decides the kind of the next serve."""
        if self._reads_score(agent):
            return self._play_games(agent)
        # Its rallies do not depend on the score, so they are all played at once.
        after_win, after_loss = self._play(agent, self._starts.ravel()).reshape(2, -1).mean(1)
        values = [0.0]
        for _ in range(_POINTS_IN_A_GAME):
            won = (1 + values[-1]) / 2
            values.append(won * after_win + (1 - won) * after_loss)
        return float(np.mean(values[1:]))

    def _reads_score(self, agent: Candidate) -> bool:
        """Whether any scoreboard changes its probabilities, at some logged steps."""
        if agent.takes_cropped:
            return False
        rallies, rng = self._rallies, np.random.default_rng(0)
        for boards in np.tile(scoreboards(), (_STACKS_PER_SCORE, 1, 1, 1, 1)):
            rows = rng.integers(len(rallies), size=len(boards))
            stacks = rallies.frames(rallies.history(rows), False)
            stacks[:, :, BOARD_ROWS] = self._sprites.background[BOARD_ROWS]
            unchanged = agent.probabilities(stacks)
            stacks[:, :, BOARD_ROWS] = boards[:, None]
            if not np.allclose(agent.probabilities(stacks), unchanged, rtol=0, atol=1e-6):
                return True
        return False

    def _play_games(self, agent: Candidate) -> float:
        """The mean point of whole games, in which each rally shows the score so far."""
        rng, played = np.random.default_rng(0), 0
        won, lost, lost_last = np.zeros(GAMES, int), np.zeros(GAMES, int), np.arange(GAMES) % 2
        for rally in range(2 * _POINTS_TO_WIN - 1):
            (live,) = np.nonzero(np.maximum(won, lost) < _POINTS_TO_WIN)
            if not len(live):
                break
            starts = rng.choice(self._starts, GAMES, axis=1)[lost_last[live], live]
            points = self._play(agent, starts, scoreboards()[won[live], lost[live]], seed=rally)
            won[live] += points > 0
            lost[live] += points < 0
            lost_last[live], played = points < 0, played + len(live)
        return float((won - lost).sum() / played)

    def _play(
        self, agent: Candidate, starts: np.ndarray, boards: np.ndarray | None = None, seed: int = 0
    ) -> np.ndarray:
        """The point of the rally from each of the rows `starts`, under each of `boards` if given.

        All agents get the same random numbers.
        """
        rallies, cropped = self._rallies, agent.takes_cropped
        stacks = rallies.frames(rallies.history(starts), cropped)
        state = self._simulation.start(starts)
        live, points = np.arange(len(stacks)), np.zeros(len(stacks))
        generator = torch.Generator().manual_seed(seed)
        for _ in range(MAX_STEPS):
            if boards is not None:
                stacks[:, :, BOARD_ROWS] = boards[live, None]
            noise = torch.rand(len(points), 1 + len(PARTS), generator=generator).numpy()[live]
            actions = draw(agent.probabilities(stacks), noise[:, 0])
            state, rewards = self._simulation.step(state, actions, noise[:, 1:])
            missed = (_reaches(state.positions) > self._reach).any(1)
            points[live] = np.where(missed, -1, rewards)
            (going,) = np.nonzero(points[live] == 0)
            if not len(going):
                break
            live, state = live[going], State(*(part[going] for part in state))
            frames = self._sprites.draw(state.positions[:, -1], state.positions[:, -2], cropped)
            stacks = np.concatenate([stacks[going, 1:], frames[:, None]], axis=1)
        return points


def _reaches(positions: np.ndarray) -> np.ndarray:
    """`[B, 2]`: how far the player reached, if it has just returned the ball; or else NaN.

    They are the gap between the ball and the paddle at the turn, and the least gap in the
    histories `[B, 4, 5]`.
    """
    gaps, x = abs(positions[..., BALL_Y] - positions[..., PLAYER]), positions[:, -2, BALL_X]
    reaches = np.column_stack([gaps[:, -2], gaps.min(1)])
    return np.where((turned(positions) & sides(x)[1])[:, None], reaches, np.nan)


@cache
def scoreboards() -> np.ndarray:
    """uint8 `[21, 21, 11, 96, 3]`: the top of a frame, by the points won and the points lost."""
    boards = scoreboard_frames(_POINTS_TO_WIN)[:, BOARD_ROWS]
    is_players = np.arange(_SIDE)[:, None] >= _SIDE // 2
    return np.where(is_players, boards[:, None], boards[None])


class Sprites:
    """How the three objects looked in the logged frames."""

    def __init__(self, rallies: Rallies) -> None:
        positions = rallies.positions
        moves = np.nan_to_num(np.diff(positions, axis=0, prepend=positions[:1]))
        x, y = positions[:, BALL_X], positions[:, BALL_Y]
        clear = (x > _BALL_COLUMNS[0]) & (x < _BALL_COLUMNS[1])
        self.background = rallies.frames(np.array([min(2, len(rallies) - 1)]), False)[0].copy()
        self.background[COURT_ROWS] = COURT_COLOUR

        self._paddles = {}
        for paddle, columns in PADDLE_COLUMNS.items():
            keys = _paddle_keys(positions, moves, paddle)
            rows = _commonest(keys, clear | np.isnan(x))
            self._paddles[paddle] = (
                keys[rows],
                rallies.frames(rows, False)[:, COURT_ROWS, columns].copy(),
            )

        keys = _ball_keys(positions, moves)
        rows = _commonest(keys, clear & (y > COURT_ROWS.start + 4) & (y < COURT_ROWS.stop - 4))
        cut = np.arange(len(rows))[:, None, None], *_ball_pixels(positions[rows])
        self._balls = keys[rows], rallies.frames(rows, False)[cut]

    def draw(self, positions: np.ndarray, before: np.ndarray, cropped: bool) -> np.ndarray:
        """uint8 frames `[B, 96, 96, 3]`, or `[B, 72, 96]` if `cropped`.

        Args:
            positions, before: `[B, 5]`, now and a step earlier.
        """
        channels = slice(_GREEN, _GREEN + 1) if cropped else slice(None)
        frames = np.repeat(self.background[None, ..., channels], len(positions), axis=0)
        moves = np.nan_to_num(positions - before)
        for paddle, (keys, sprites) in self._paddles.items():
            seen, nearest = _nearest(_paddle_keys(positions, moves, paddle), keys)
            frames[seen, COURT_ROWS, PADDLE_COLUMNS[paddle]] = sprites[nearest, ..., channels]
        keys, sprites = self._balls
        seen, nearest = _nearest(_ball_keys(positions, moves), keys)
        place = seen[:, None, None], *_ball_pixels(positions[seen])
        # The ball is white, so it covers a share of what lies under it.
        empty = np.array(COURT_COLOUR, np.float32)[channels]
        share = (sprites[nearest, ..., channels] - empty) / (_WHITE - empty)
        under = frames[place].astype(np.float32)
        frames[place] = np.rint(under + share * (_WHITE - under)).clip(0, 255)
        return frames[:, COURT_ROWS, :, 0] if cropped else frames


def _paddle_keys(positions: np.ndarray, moves: np.ndarray, paddle: int) -> np.ndarray:
    if paddle == PLAYER:
        return positions[:, [PLAYER, PLAYER_LENGTH]]
    return np.column_stack([positions[:, paddle], _MOVE_WEIGHT * moves[:, paddle]])


def _ball_keys(positions: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The ball looks alike wherever it has the same place within a pixel."""
    ball = positions[:, :PLAYER]
    return np.hstack([ball - np.rint(ball), _MOVE_WEIGHT * moves[:, :PLAYER]])


def _ball_pixels(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows `[B, 7, 1]` and columns `[B, 1, 7]`."""
    x, y = np.rint(positions[:, :PLAYER]).astype(int).T[:, :, None, None]
    return (y + _AROUND[:, None]).clip(0, _SIDE - 1), (x + _AROUND).clip(0, _SIDE - 1)


def _commonest(keys: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """A row for each of the commonest keys, among the `usable` rows that show the object."""
    (rows,) = np.nonzero(usable & ~np.isnan(keys).any(1))
    rounded = np.rint(keys[rows] * 8).astype(int)
    _, firsts, counts = np.unique(rounded, axis=0, return_index=True, return_counts=True)
    return rows[firsts[np.argsort(-counts, kind="stable")[:_MOST_SPRITES]]]


def _nearest(wanted: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `wanted` whose object is visible, and for each the nearest of `keys`."""
    (seen,) = np.nonzero(~np.isnan(wanted).any(1))
    known, asked = torch.from_numpy(keys), torch.from_numpy(wanted[seen])
    distances = torch.addmm(known.square().sum(1), asked, known.T, alpha=-2)
    return seen, distances.numpy().argmin(1)
