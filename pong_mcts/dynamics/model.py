"""A learned model of how the ball and the paddles move, and of when a point is scored.

A task has only a few thousand hits of the ball, and a network that reads everything memorises them.
So a paddle does not see the other paddle, the ball sees a paddle only when it is near, and heights
are given relative to the other object or to a nearby wall. How anything moves is learned.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.dynamics.networks import TYPICAL_MOVE, Schedule, joined, mlp, train, waves
from pong_mcts.errors import DataError
from pong_mcts.game.objects import (
    BALL_X,
    BALL_Y,
    COURT_ROWS,
    OPPONENT,
    PLAYER,
    PLAYER_LENGTH,
    UNITS,
)
from pong_mcts.spec import FRAME_SHAPE, NUM_ACTIONS

_MIDDLE = FRAME_SHAPE[1] / 2
# In pixels.
_SIGHT = 12.0  # A wall or a paddle that is further above or below looks this far away.
_NEAR = 24.0  # The ball is near a paddle when it is this far from the middle.
_MOST_HITS = 12

WIDTH = 96
# A softmax gives every outcome some probability. Over a rally's hundreds of draws that would make
# the ball swerve, so outcomes below this fraction of the likeliest one's are never drawn.
MIN_RATIO = 0.03
NEAR_WEIGHT = 5.0  # For the ball's parts, of the steps near a paddle, where rallies are decided.


class Step(NamedTuple):
    """A batch of steps.

    Attributes:
        positions, actions: `[B, 4, 5]` and `[B, 4]`, of the last four steps, ending with this one.
        hits: `[B]`, how often the ball has turned round in this rally.
        following: `[B, 5]`, the next positions. A part reads only those that are drawn before it.
    """

    positions: Tensor
    actions: Tensor
    hits: Tensor
    following: Tensor


def sides(x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a ball at `x` is near the opponent, and whether it is near the player."""
    return x < _MIDDLE - _NEAR, x > _MIDDLE + _NEAR


def _for_player(step: Step) -> Tensor:
    y, length = step.positions[:, -1, [PLAYER, PLAYER_LENGTH]].T
    actions = F.one_hot(step.actions, NUM_ACTIONS)
    moves = _moves(step, PLAYER, PLAYER_LENGTH)
    return joined(y / _MIDDLE - 1, _walls(y), length / 2 - TYPICAL_MOVE, moves, actions)


def _for_length(step: Step) -> Tensor:
    return waves(_drawn(step, PLAYER) / TYPICAL_MOVE)


def _for_reward(step: Step) -> Tensor:
    return _ball(step, step.positions[:, -1])


def _for_ball_x(step: Step) -> Tensor:
    return _ball(step, step.following)


def _for_ball_y(step: Step) -> Tensor:
    return waves(_drawn(step, BALL_X) / _SIGHT)


def _for_opponent(step: Step) -> Tensor:
    ball, y = step.positions[:, -1, [BALL_Y, OPPONENT]].T
    moves = _moves(step, OPPONENT, BALL_Y), _drawn(step, BALL_Y) / TYPICAL_MOVE
    return joined(_walls(y), _walls(ball), _gap(ball - y), *moves)


def _ball(step: Step, later: Tensor) -> Tensor:
    x, y, _, opponent, _ = step.positions[:, -1].T
    heights = step.positions[:, -1], later
    edges = [p[:, PLAYER] + end * p[:, PLAYER_LENGTH] for p in heights for end in (-0.5, 0.5)]
    actions = F.one_hot(step.actions[:, -2:], NUM_ACTIONS)
    player = joined(*(_gap(y - edge) for edge in edges), actions)
    other = joined(_gap(y - opponent), _moves(step, OPPONENT))
    left, right = (near[:, None] for near in sides(x))
    hits = step.hits[:, None] > torch.arange(_MOST_HITS)
    across = waves((abs(x - _MIDDLE) - _NEAR).clamp(min=0) / _SIGHT - 1)
    own = x / _MIDDLE - 1, across, _walls(y), _moves(step, BALL_X, BALL_Y)
    return joined(*own, left, right, left * other, right * player, (left | right) * hits)


def _moves(step: Step, *columns: int) -> Tensor:
    return step.positions[:, :, columns].diff(dim=1) / TYPICAL_MOVE


def _drawn(step: Step, column: int) -> Tensor:
    return step.following[:, column] - step.positions[:, -1, column]


def _gap(distance: Tensor) -> Tensor:
    return waves((distance / _SIGHT).clamp(-1, 1))


def _walls(y: Tensor) -> Tensor:
    return joined(_gap(y - COURT_ROWS.start), _gap(COURT_ROWS.stop - y))


class Part(NamedTuple):
    """A network that draws the change in one column of the positions, or else the reward."""

    column: int | None
    inputs: Callable[[Step], Tensor]
    schedule: Schedule
    extends: bool = False  # Whether it also reads all that the part before it reads.

    def read(self, step: Step, before: Tensor) -> Tensor:
        """`[B, D]`, given what the part before it read."""
        own = self.inputs(step)
        return joined(before, own) if self.extends else own


# In the order in which they are drawn. Hits are few, so the ball's parts are regularised more.
PARTS = (
    Part(None, _for_reward, Schedule(400)),
    Part(PLAYER, _for_player, Schedule(1_200)),
    Part(PLAYER_LENGTH, _for_length, Schedule(600), extends=True),
    Part(BALL_X, _for_ball_x, Schedule(1_500, weight_decay=0.8)),
    Part(BALL_Y, _for_ball_y, Schedule(2_000, weight_decay=0.8), extends=True),
    Part(OPPONENT, _for_opponent, Schedule(1_200)),
)


class Dynamics:
    """Each part is a categorical distribution over the outcomes that occur in the data.

    Args:
        steps, rewards: The data. `steps.following` is NaN where a rally ended.
    """

    def __init__(self, steps: Step, rewards: Tensor) -> None:
        extremes = [pick.reduce(steps.positions[:, -1].numpy()) for pick in (np.fmin, np.fmax)]
        self._lowest, self._highest = torch.from_numpy(np.array(extremes))
        self._networks, given = [], torch.empty(0)
        for part in PARTS:
            given = part.read(steps, given)
            self._networks.append(_fitted(part, given.contiguous(), steps, rewards))

    def step(
        self, positions: Tensor, actions: Tensor, hits: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next positions and the rewards of a `Step`, from uniform `noise` `[B, parts]`."""
        step, given = Step(positions, actions, hits, positions[:, -1].clone()), torch.empty(0)
        for part, (network, values), uniform in zip(PARTS, self._networks, noise.T, strict=True):
            given = part.read(step, given)
            probabilities = network(given.contiguous()).float().softmax(1)
            probabilities *= probabilities >= MIN_RATIO * probabilities.amax(1, keepdim=True)
            outcomes = values[draw(probabilities, uniform)]
            if part.column is None:
                rewards = outcomes
            else:
                step.following[:, part.column] += outcomes
        return step.following.clamp(self._lowest, self._highest), rewards


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """An index for each row of `weights`, by inverting its distribution at uniform `noise`."""
    sums = weights.cumsum(1)
    return (sums[:, :-1] <= noise[:, None] * sums[:, -1:]).sum(1)


def turned(positions: Tensor) -> Tensor:
    """`[B]`: whether the ball has just turned round, in the histories `[B, 4, 5]`."""
    before, last = (positions[:, -3:, BALL_X].diff(dim=1)).T
    return (before * last <= 0) & (before != 0)


def _fitted(part: Part, given: Tensor, steps: Step, rewards: Tensor) -> tuple[nn.Module, Tensor]:
    """A network that gives logits, and the outcome that each stands for."""
    now, outcomes, unit = steps.positions[:, -1], rewards, 1.0
    if part.column is not None:
        outcomes, unit = (steps.following - now)[:, part.column], float(UNITS[part.column])
    multiples, classes = (outcomes.nan_to_num() / unit).round().unique(return_inverse=True)
    weights = (~outcomes.isnan()).double()
    if part.column not in (PLAYER, PLAYER_LENGTH):
        weights *= ~now[:, BALL_X].isnan()  # Until the serve, a simulated rally follows the data.
    if part.column in (None, BALL_X, BALL_Y):  # Weights that depend on the inputs add no bias.
        weights[torch.logical_or(*sides(now[:, BALL_X]))] *= NEAR_WEIGHT
    if not weights.any():
        raise DataError(
            "No step of these games shows the ball or the paddles moving, so their dynamics cannot "
            "be learned. Use whole games, with Pong's own frames."
        )
    network = nn.Sequential(mlp(given.shape[1], WIDTH, WIDTH), nn.Linear(WIDTH, len(multiples)))

    def loss(rows: Tensor) -> Tensor:
        return F.cross_entropy(network(given[rows]), classes[rows])

    train(network, loss, weights, part.schedule, "Learning the dynamics")
    return network, multiples * unit
