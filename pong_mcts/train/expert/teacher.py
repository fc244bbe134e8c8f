"""The teacher: a small policy that reads positions from the console's RAM.

It exists only to warm-start the expert. It never plays a game of the dataset.
"""

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.game.emulator import Pong, Start
from pong_mcts.spec import MAX_NOOPS, MAX_SEED, NUM_ACTIONS

# Ball x, ball y, our paddle's y, the opponent's y.
ADDRESSES = [49, 54, 51, 50]
FEATURES = 15


class Teacher(nn.Module):
    """Two MLPs over positions, velocities and offsets: all things that four frames show too."""

    def __init__(self) -> None:
        super().__init__()
        self.policy = _mlp(NUM_ACTIONS, last_gain=0.01)
        self.value = _mlp(1, last_gain=0.1)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, A]` and values `[B]` from `RamGames.positions`, `[B, 3, 4]`."""
        features = ram_features(positions)
        return self.policy(features), self.value(features).squeeze(1)


def _mlp(outputs: int, last_gain: float) -> nn.Sequential:
    layers = nn.Linear(FEATURES, 128), nn.Linear(128, 128), nn.Linear(128, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def ram_features(positions: Tensor) -> Tensor:
    """uint8 `[B, 3, 4]` to `[B, FEATURES]`, each of about unit size."""
    positions = positions.float()
    now = positions[:, -1]
    # Clamped, because a serve makes the ball jump.
    velocities = positions.diff(dim=1).flatten(1).clamp(-24, 24) / 8
    offsets = now[:, 1:2] - now[:, 2:] - 6
    fine_offset = torch.tanh(offsets[:, :1] / 10)
    return torch.cat([(now - 125) / 50, velocities, offsets / 40, fine_offset], dim=1)


class RamGames:
    """Sticky games side by side, each replaced as it ends.

    Attributes:
        positions: uint8 `[B, 3, 4]`, the RAM positions at the last three steps, oldest first.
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
