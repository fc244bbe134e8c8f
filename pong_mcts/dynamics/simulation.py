"""Rallies that go on in the learned dynamics from logged steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pong_mcts.dynamics.model import Dynamics, Step, turned
from pong_mcts.dynamics.rallies import LoggedRallies
from pong_mcts.game.objects import BALL_X, PLAYER, PLAYER_LENGTH

_IS_PLAYER = torch.isin(torch.arange(5), torch.tensor([PLAYER, PLAYER_LENGTH]))


class State(NamedTuple):
    """`B` simulated rallies.

    Attributes:
        positions: `[B, 4, 5]`, at the last four steps.
        actions: `[B, 3]`, those that were taken between them.
        hits: `[B]`, how often the ball has turned round.
        rows: `[B]`, the logged row that each rally began at.
        ages: `[B]`, the steps that it has taken since then.
    """

    positions: Tensor
    actions: Tensor
    hits: Tensor
    rows: Tensor
    ages: Tensor


class Simulation:
    """Pong as the logged rallies show it. Making one learns the dynamics.

    A serve depends on what the frames do not show. So until the ball has been served, it and the
    opponent follow the logged rally, and only the player's paddle is simulated.

    Attributes:
        logged: Every logged step.
        served: `[N]`, for each row the one at which its rally's ball has been served.
    """

    def __init__(self, rallies: LoggedRallies) -> None:
        self.logged = _logged_steps(rallies)
        self.served = torch.from_numpy(_per_row(rallies, _served(rallies)))
        self._dynamics = Dynamics(self.logged, torch.from_numpy(rallies.rewards))

    def start(self, rows: Tensor) -> State:
        """The rallies as they stood at the logged `rows`."""
        positions, actions, hits, _ = self.logged
        return State(positions[rows], actions[rows, :-1], hits[rows], rows, torch.zeros_like(rows))

    def step(self, state: State, actions: Tensor, noise: Tensor) -> tuple[State, Tensor]:
        """The state and the rewards after `actions` `[B]`, from uniform `noise` `[B, parts]`."""
        recent, ages = torch.cat([state.actions, actions[:, None]], dim=1), state.ages + 1
        following, rewards = self._dynamics.step(state.positions, recent, state.hits, noise)

        rows, served = state.rows + ages, self.served[state.rows]
        logged, waiting = self.logged.positions[rows.minimum(served), -1], rows <= served
        following = logged.where(waiting[:, None] & ~_IS_PLAYER, following)

        positions = torch.cat([state.positions[:, 1:], following[:, None]], dim=1)
        hits = state.hits + turned(positions)
        return State(positions, recent[:, 1:], hits, state.rows, ages), rewards.where(~waiting, 0)


def _per_row(rallies: LoggedRallies, per_rally: np.ndarray) -> np.ndarray:
    return np.repeat(per_rally, rallies.ends + 1 - rallies.starts)


def _logged_steps(rallies: LoggedRallies) -> Step:
    history = rallies.history(np.arange(len(rallies)))
    positions = torch.from_numpy(rallies.positions[history])
    following = positions[:, -1].roll(-1, 0)
    following[rallies.ends] = torch.nan  # A simulated rally stops there.
    turns = turned(positions).cumsum(0)
    hits = turns - turns[_per_row(rallies, rallies.starts)]
    return Step(positions, torch.from_numpy(rallies.actions[history]), hits, following)


def _served(rallies: LoggedRallies) -> np.ndarray:
    """For each rally, the second row that shows its ball, by which the ball's velocity is known."""
    seen = ~np.isnan(rallies.positions[:, BALL_X])
    (appearances,) = np.nonzero(seen[1:] & ~seen[:-1])
    firsts = np.append(appearances, len(rallies))[appearances.searchsorted(rallies.starts)]
    return np.minimum(firsts + 2, rallies.ends)
