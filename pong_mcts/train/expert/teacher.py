"""The teacher: a small policy that reads positions from the console's RAM.

It exists only to warm-start the expert. It never plays a game of the dataset.
"""

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.game.emulator import Pong
from pong_mcts.game.protocols import Start
from pong_mcts.spec import FRAME_SKIP, MAX_NOOPS, MAX_SEED, NUM_ACTIONS

# Ball x, ball y, our paddle's y, the opponent's y, and the ball's x and y velocities.
ADDRESSES = [49, 54, 51, 50, 58, 56]
FEATURES = 28
_WIDTH = 192

# In the RAM's coordinates: where the ball turns, and from a paddle's y to its middle.
_WALLS = 44, 207
_PADDLE_COLUMNS = 187, 69
_PADDLE_MIDDLE = 6


class Teacher(nn.Module):
    """Two MLPs over where ball and paddles are and are heading: things that frames show too."""

    def __init__(self) -> None:
        super().__init__()
        self.policy = _mlp(NUM_ACTIONS, last_gain=0.01)
        self.value = _mlp(1, last_gain=0.1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, A]` and values `[B]` from `ram_features`."""
        return self.policy(features), self.value(features).squeeze(1)


def _mlp(outputs: int, last_gain: float) -> nn.Sequential:
    layers = nn.Linear(FEATURES, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def ram_features(positions: np.ndarray) -> Tensor:
    """`RamGames.positions`, uint8 `[B, 3, 6]`, to `[B, FEATURES]`, each of about unit size."""
    places = positions[:, :, :4].astype(np.float32)
    x, y, ours, theirs = places[:, -1].T
    in_play = y > 0
    dx, dy = positions[:, -1, 4:].view(np.int8).T.astype(np.float32) * in_play
    dx, dy = -FRAME_SKIP * dx, FRAME_SKIP * dy
    features = [in_play, dx / 8, dy / 8, *(places[:, -1].T - 125) / 50]
    features += [*np.diff(places[:, :, 2:], axis=1).reshape(-1, 4).T.clip(-24, 24) / 12]
    features += [np.tanh((y - ours - _PADDLE_MIDDLE) / 10) * in_play]

    # Where and when the ball reaches each paddle. This is what carries over to rare fast balls.
    top, height = _WALLS[0], _WALLS[1] - _WALLS[0]
    sides = zip(_PADDLE_COLUMNS, (ours, theirs), (dx > 0, dx < 0), strict=True)
    for column, paddle, nearing in sides:
        steps = ((column - x) / np.where(nearing, dx, np.inf)).clip(-2, 40)
        bounces, along = np.divmod(y - top + dy * steps, height)
        turned = bounces % 2 == 1
        arrival = top + np.where(turned, height - along, along)
        offset = arrival - paddle - _PADDLE_MIDDLE
        forecast = (
            *(steps / 12, 2 * np.exp(-np.abs(steps) / 4)),
            *((arrival - 125) / 50, np.where(turned, -dy, dy) / 8),
            *(offset / 40, 1.5 * np.tanh(offset / 12), np.tanh(offset / (10 * np.abs(steps) + 10))),
            np.tanh((np.abs(offset) - 7 * steps) / 30),
        )
        features += [part * nearing for part in forecast]
    return torch.from_numpy(np.stack(features, axis=1, dtype=np.float32))


class RamGames:
    """Sticky games side by side, each replaced as it ends.

    Attributes:
        positions: uint8 `[B, 3, 6]`, the bytes at `ADDRESSES` at the last three steps, in order.
        returns: The score of each game that has ended since the list was last cleared.
    """

    def __init__(self, count: int, rng: np.random.Generator, *, pixels: bool) -> None:
        self._rng, self._pixels = rng, pixels
        self._scores = np.zeros(count)
        self.positions = np.zeros((count, 3, len(ADDRESSES)), np.uint8)
        self.returns: list[float] = []
        self.games = [self._new_game(row) for row in range(count)]

    def _new_game(self, row: int) -> Pong:
        seed, noops = self._rng.integers([0, 1], [MAX_SEED, MAX_NOOPS + 1]).tolist()
        game = Pong(Start(seed, noops, "sticky"), pixels=self._pixels)
        self.positions[row] = game.ram[ADDRESSES]
        self._scores[row] = 0
        return game

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Advance every game. Returns rewards `[B]`, and `[B]` true where play restarted."""
        rewards = np.zeros(len(self.games), np.float32)
        restarted = np.zeros(len(self.games), bool)
        self.positions[:, :-1] = self.positions[:, 1:]
        for row, game in enumerate(self.games):
            rewards[row] = game.step(actions[row]).reward
            self._scores[row] += rewards[row]
            self.positions[row, -1] = game.ram[ADDRESSES]
            if game.over:
                self.returns.append(float(self._scores[row]))
                self.games[row] = self._new_game(row)
                restarted[row] = True
        return rewards, restarted
