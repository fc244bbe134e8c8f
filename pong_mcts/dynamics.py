"""A model of Pong that is learned from logged games, for the method `dyna` and for `ope`.

It predicts how the ball and the paddles move, and when a point is scored. A task has only a few
thousand hits of the ball, and a network that reads everything memorises them. So a paddle does not
see the other paddle, the ball sees a paddle only when it is near, and heights are given relative to
the other object or to a nearby wall. How anything moves is learned.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from operator import call
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.errors import DataError
from pong_mcts.game.objects import (
    BALL_X,
    BALL_Y,
    COURT_ROWS,
    OPPONENT,
    PLAYER,
    PLAYER_LENGTH,
    UNITS,
    measure_objects,
)
from pong_mcts.nets.mlp import (
    LEARNING_RATE,
    TYPICAL_MOVE,
    Sampler,
    joined,
    mlp,
    one_hot,
    train,
    waves,
)
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.spec import FRAME_SHAPE

# A softmax gives every outcome some probability. Over a rally's hundreds of draws that would make
# the ball swerve, so outcomes below this fraction of the likeliest one's are never drawn.
MIN_RATIO = 0.03
NEAR_WEIGHT = 5.0  # For the ball's parts, of the steps near a paddle, where rallies are decided.

_MIDDLE = FRAME_SHAPE[1] / 2
_SIGHT = 12.0  # In pixels. A wall or a paddle that is further above or below looks this far away.
_NEAR = 24.0  # The ball is near a paddle when it is this far from the middle.
_MOST_HITS = 12
_DECAY = 0.1
_IS_PLAYER = np.isin(np.arange(5), [PLAYER, PLAYER_LENGTH])
_BATCH = 256


@dataclass(frozen=True, eq=False)
class LoggedRallies:
    """`N` logged steps, in the order of play. A rally ends at each step that has a reward.

    The public subclass `Rallies` documents the fields.
    """

    actions: np.ndarray
    rewards: np.ndarray
    behaviour_probs: np.ndarray
    steps: np.ndarray
    frames: Callable[[np.ndarray, bool], np.ndarray] = field(repr=False)

    @classmethod
    def from_store(cls, store: FrameStore) -> Self:
        """The finished rallies of the store's games. A shaped reward counts only by its sign."""
        rewards = np.sign(store.columns["reward"]) * store.all_points(stop_at_points=True)
        games = []
        for first, end in store.bounds:
            if len(points := np.flatnonzero(rewards[first:end])):
                games.append(first + np.arange(points[-1] + 1))
        if not games:
            raise DataError("No rally in these games is finished. Use games that have points.")
        kept = np.concatenate(games)
        logprobs = store.columns.get("behaviour_logprob", np.full(len(rewards), np.nan))
        return cls(
            actions=store.columns["action"][kept],
            rewards=rewards[kept],
            behaviour_probs=np.exp(logprobs[kept], dtype=np.float64),
            steps=np.concatenate([game - game[0] for game in games]),
            frames=lambda rows, cropped: store.frames(kept[rows], cropped),
        )

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def ends(self) -> np.ndarray:
        """The row of each rally's last step."""
        return np.flatnonzero(self.rewards)

    @cached_property
    def starts(self) -> np.ndarray:
        """The row of each rally's first step."""
        return np.concatenate([[0], self.ends[:-1] + 1])

    @cached_property
    def positions(self) -> np.ndarray:
        """`[N, 5]`: the ball's x and y, the two paddles' y, and the player's visible length."""
        batches = np.array_split(np.arange(len(self)), -(-len(self) // _BATCH))
        return np.concatenate([measure_objects(self.frames(rows, False)) for rows in batches])

    def history(self, rows: np.ndarray) -> np.ndarray:
        """`[n, 4]`: the rows of the frame stacks at `rows`. A game's first row repeats."""
        return stack_rows(rows, self.steps[rows])


class Step(NamedTuple):
    """A batch of steps.

    Attributes:
        positions, actions: `[B, 4, 5]` and `[B, 4]`, of the last four steps, ending with this one.
        hits: `[B]`, how often the ball has turned round in this rally.
        following: `[B, 5]`, the next positions. A part reads only those that are drawn before it.
    """

    positions: np.ndarray
    actions: np.ndarray
    hits: np.ndarray
    following: np.ndarray


def sides(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether a ball at `x` is near the opponent, and whether it is near the player."""
    return x < _MIDDLE - _NEAR, x > _MIDDLE + _NEAR


def _for_player(step: Step) -> np.ndarray:
    y, length = step.positions[:, -1, [PLAYER, PLAYER_LENGTH]].T
    moves, actions = _moves(step, PLAYER, PLAYER_LENGTH), one_hot(step.actions)
    return joined(y / _MIDDLE - 1, _walls(y), length / 2 - TYPICAL_MOVE, moves, actions)


def _for_length(step: Step) -> np.ndarray:
    return waves(_drawn(step, PLAYER) / TYPICAL_MOVE)


def _for_reward(step: Step) -> np.ndarray:
    return _ball(step, step.positions[:, -1])


def _for_ball_x(step: Step) -> np.ndarray:
    return _ball(step, step.following)


def _for_ball_y(step: Step) -> np.ndarray:
    return waves(_drawn(step, BALL_X) / _SIGHT)


def _for_opponent(step: Step) -> np.ndarray:
    ball, y = step.positions[:, -1, [BALL_Y, OPPONENT]].T
    moves = _moves(step, OPPONENT, BALL_Y), _drawn(step, BALL_Y) / TYPICAL_MOVE
    return joined(_walls(y), _walls(ball), _gap(ball - y), *moves)


def _ball(step: Step, later: np.ndarray) -> np.ndarray:
    x, y, _, opponent, _ = step.positions[:, -1].T
    heights = step.positions[:, -1], later
    edges = [p[:, PLAYER] + end * p[:, PLAYER_LENGTH] for p in heights for end in (-0.5, 0.5)]
    player = joined(_gap(*(y - edge for edge in edges)), one_hot(step.actions[:, -2:]))
    other = joined(_gap(y - opponent), _moves(step, OPPONENT))
    left, right = (near[:, None] for near in sides(x))
    hits = (step.hits > np.arange(_MOST_HITS)[:, None]).T
    across = waves(np.maximum(abs(x - _MIDDLE) - _NEAR, 0) / _SIGHT - 1)
    own = x / _MIDDLE - 1, across, _walls(y), _moves(step, BALL_X, BALL_Y)
    return joined(*own, left, right, left * other, right * player, (left | right) * hits)


def _moves(step: Step, *columns: int) -> np.ndarray:
    return np.diff(step.positions[:, :, columns], axis=1) / TYPICAL_MOVE


def _drawn(step: Step, column: int) -> np.ndarray:
    return step.following[:, column] - step.positions[:, -1, column]


def _gap(*distances: np.ndarray) -> np.ndarray:
    return waves((np.array(distances).T / _SIGHT).clip(-1, 1))


def _walls(y: np.ndarray) -> np.ndarray:
    return _gap(y - COURT_ROWS.start, COURT_ROWS.stop - y)


class Part(NamedTuple):
    """A network that draws the change in one column of the positions, or else the reward."""

    column: int | None
    inputs: Callable[[Step], np.ndarray]
    updates: int
    extends: bool = False  # Whether it also reads all that the part before it reads.

    def read(self, step: Step, before: np.ndarray) -> np.ndarray:
        """`[B, D]`, given what the part before it read."""
        own = self.inputs(step)
        return joined(before, own) if self.extends else own


# In the order in which they are drawn.
PARTS = (
    Part(None, _for_reward, 400),
    Part(PLAYER, _for_player, 1_200),
    Part(PLAYER_LENGTH, _for_length, 600, extends=True),
    Part(BALL_X, _for_ball_x, 1_500),
    Part(BALL_Y, _for_ball_y, 2_000, extends=True),
    Part(OPPONENT, _for_opponent, 1_200),
)


class ModelConfig(NamedTuple):
    """How the dynamics are learned and drawn from.

    Attributes:
        haste: Each network gets this many times fewer updates, at as many times the learning rate.
        members: The size of the ensemble that moves the ball. Each member moves an equal share of
            a batch.
        min_ratio: `MIN_RATIO` for all but the player's paddle, which sticky actions make random.
        hit_weight: `NEAR_WEIGHT` for the steps near the player's paddle.
        ball_decay: The weight decay of the ball's networks. Hits are few, and easily memorised.
    """

    width: int = 96
    haste: float = 1.0
    members: int = 1
    min_ratio: float = MIN_RATIO
    hit_weight: float = NEAR_WEIGHT
    ball_decay: float = 0.8


class State(NamedTuple):
    """`B` simulated rallies.

    Attributes:
        positions: `[B, 4, 5]`, at the last four steps.
        actions: `[B, 3]`, those that were taken between them.
        hits: `[B]`, how often the ball has turned round.
        rows: `[B]`, the logged row that each rally began at.
        ages: `[B]`, the steps that it has taken since then.
    """

    positions: np.ndarray
    actions: np.ndarray
    hits: np.ndarray
    rows: np.ndarray
    ages: np.ndarray


class Simulation:
    """Pong as the logged rallies show it. Making one learns the dynamics.

    Each of `PARTS` is a categorical distribution over the outcomes that occur in the data. A serve
    depends on what the frames do not show. So until the ball has been served, it and the opponent
    follow the logged rally, and only the player's paddle is simulated.

    Attributes:
        logged: Every logged step. `following` is NaN where a rally ended.
        served: `[N]`, for each row the second one that shows its rally's ball, by which the ball's
            velocity is known.
    """

    def __init__(self, rallies: LoggedRallies, config: ModelConfig) -> None:
        history = rallies.history(np.arange(len(rallies)))
        positions, following = rallies.positions[history], np.roll(rallies.positions, -1, axis=0)
        following[rallies.ends] = np.nan
        turns, lengths = turned(positions).cumsum(), rallies.ends + 1 - rallies.starts
        hits = turns - turns[rallies.starts].repeat(lengths)
        self.logged = Step(positions, rallies.actions[history], hits, following)

        seen = ~np.isnan(rallies.positions[:, BALL_X])
        (appearances,) = np.nonzero(seen[1:] & ~seen[:-1])
        firsts = np.append(appearances, len(rallies))[appearances.searchsorted(rallies.starts)]
        self.served = np.minimum(firsts + 2, rallies.ends).repeat(lengths)

        self._bounds = [pick.reduce(rallies.positions) for pick in (np.fmin, np.fmax)]
        self._samplers, given = [], np.empty(0)
        for part in PARTS:
            given = part.read(self.logged, given)
            members = range(config.members if part.column in (BALL_X, BALL_Y) else 1)
            data = given, self.logged, rallies.rewards
            self._samplers.append([_fitted(part, *data, config) for _ in members])

    def start(self, rows: np.ndarray) -> State:
        """The rallies as they stood at the logged `rows`."""
        positions, actions, hits, _ = self.logged
        return State(positions[rows], actions[rows, :-1], hits[rows], rows, np.zeros_like(rows))

    def step(
        self, state: State, actions: np.ndarray, noise: np.ndarray
    ) -> tuple[State, np.ndarray]:
        """The state and the rewards after `actions` `[B]`, from uniform `noise` `[B, parts]`."""
        past, recent = np.asfortranarray(state.positions), np.column_stack([state.actions, actions])
        step, given = Step(past, recent, state.hits, past[:, -1].copy("F")), np.empty(0)
        for part, members, uniform in zip(PARTS, self._samplers, noise.T, strict=True):
            given = part.read(step, given)
            shares = (np.array_split(x, len(members)) for x in (given, uniform))
            outcomes = np.concatenate([*map(call, members, *shares)])
            if part.column is None:
                rewards = outcomes
            else:
                step.following[:, part.column] += outcomes

        ages, served = state.ages + 1, self.served[state.rows]
        rows, following = state.rows + ages, step.following.clip(*self._bounds)
        (waiting,) = np.nonzero(rows <= served)
        logged = self.logged.positions[rows[waiting], -1]
        following[waiting], rewards[waiting] = np.where(_IS_PLAYER, following[waiting], logged), 0

        positions = np.concatenate([past[:, 1:], following[:, None]], axis=1)
        hits = state.hits + turned(positions)
        return State(positions, recent[:, 1:], hits, state.rows, ages), rewards


def turned(positions: np.ndarray) -> np.ndarray:
    """`[B]`: whether the ball has just turned round, in the histories `[B, 4, 5]`."""
    first, second, third = positions[:, -3:, BALL_X].T
    return ((second - first) * (third - second) <= 0) & (second != first)


def _fitted(
    part: Part, given: np.ndarray, steps: Step, rewards: np.ndarray, config: ModelConfig
) -> Sampler:
    now, outcomes, unit = steps.positions[:, -1], rewards, np.float32(1)
    if part.column is not None:
        outcomes, unit = (steps.following - now)[:, part.column], UNITS[part.column]
    multiples, indices = np.unique(np.rint(np.nan_to_num(outcomes) / unit), return_inverse=True)
    weights = (~np.isnan(outcomes)).astype(float)
    if part.column not in (PLAYER, PLAYER_LENGTH):
        weights *= ~np.isnan(now[:, BALL_X])  # Until the serve, a simulated rally follows the data.
    if part.column in (None, BALL_X, BALL_Y):  # Weights that depend on the inputs add no bias.
        weights *= np.select(sides(now[:, BALL_X]), (NEAR_WEIGHT, config.hit_weight), 1)
    if not weights.any():
        raise DataError(
            "No step of these games shows the ball or the paddles moving, so their dynamics cannot "
            "be learned. Use whole games, with Pong's own frames."
        )
    inputs, classes = torch.from_numpy(given).contiguous(), torch.from_numpy(indices)
    trunk = mlp(given.shape[1], config.width, config.width)
    network = nn.Sequential(trunk, nn.Linear(config.width, len(multiples)))

    def loss(rows: Tensor) -> Tensor:
        return F.cross_entropy(network(inputs.index_select(0, rows)), classes[rows])

    decay, haste = config.ball_decay if part.column in (BALL_X, BALL_Y) else _DECAY, config.haste
    schedule = round(part.updates / haste), decay / haste, LEARNING_RATE * haste
    train(network, loss, torch.from_numpy(weights), "Learning the dynamics", *schedule)
    is_player = part.column in (PLAYER, PLAYER_LENGTH)
    return Sampler(network, multiples * unit, MIN_RATIO if is_player else config.min_ratio)
