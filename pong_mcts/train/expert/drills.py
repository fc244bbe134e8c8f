"""Practice for the teacher: going back to the balls that it missed.

A good player wins most points with one shot, so long, fast rallies become too rare to learn
from, and those are where it loses.
"""

from collections import deque

import numpy as np

from pong_mcts.game.emulator import Snapshot
from pong_mcts.train.expert.teacher import ADDRESSES, RamGames

_POOL = 500
_DRILL_SHARE = 0.6
_MAX_BALL_SPEED = 24  # Pixels a step. A longer jump is a serve.


class Drills(RamGames):
    """Sticky games that, after a point, often rewind to the start of a ball that was missed.

    Their `returns` count drills as points, so they are not scores of real games.

    Args:
        delay: Steps between a point and the rewind, for a learner that must see what follows.
    """

    def __init__(
        self, count: int, rng: np.random.Generator, *, pixels: bool, delay: int = 0
    ) -> None:
        super().__init__(count, rng, pixels=pixels)
        self._delay, self._since_point = delay, np.full(count, np.inf)
        self._missed: deque[tuple[Snapshot, np.ndarray]] = deque(maxlen=_POOL)
        self._incoming: dict[int, tuple[Snapshot, np.ndarray]] = {}

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rewards, restarted = super().step(actions)
        before, now = np.diff(self.positions[:, :, 0].astype(int), axis=1).T
        for row in np.flatnonzero((before <= 0) & (now > 0) & (now <= _MAX_BALL_SPEED)).tolist():
            self._incoming[row] = self.games[row].snapshot(), self.positions[row].copy()
        self._since_point = np.where(rewards, 0, self._since_point + 1)
        for row, waited in enumerate(self._since_point):
            # A drill that is missed again is not kept twice, or hopeless balls would take over.
            if rewards[row] and (ball := self._incoming.pop(row, None)) and rewards[row] < 0:
                self._missed.append(ball)
            if waited == self._delay and self._missed and self._rng.random() < _DRILL_SHARE:
                self._rewind(row)
                restarted[row] = True
        return rewards, restarted

    def _rewind(self, row: int) -> None:
        snapshot, self.positions[row] = self._missed[self._rng.integers(len(self._missed))]
        self.games[row].rewind(snapshot)
        if self._pixels:  # A snapshot has no screen; a step draws one.
            self.games[row].step(0)
            self.positions[row, :-1] = self.positions[row, 1:]
            self.positions[row, -1] = self.games[row].ram[ADDRESSES]
