"""The teacher: a small policy that reads positions from the console's RAM, and its training.

It exists only to warm-start the expert. It never plays a game of the dataset.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.game.emulator import Pong, Snapshot
from pong_mcts.game.protocols import Start
from pong_mcts.nets.checkpoint import Weights, load_weights, weights_of
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.processes import Remote
from pong_mcts.spec import FRAME_SKIP, MAX_NOOPS, MAX_SEED, NUM_ACTIONS
from pong_mcts.train.actor import Round, over_rounds
from pong_mcts.train.method import Method, Training, Update
from pong_mcts.train.ppo import Samples, ppo_losses

# Ball x, ball y, our paddle's y, the opponent's y, and the ball's x and y velocities.
ADDRESSES = [49, 54, 51, 50, 58, 56]
FEATURES = 28
_WIDTH = 192

# In the RAM's coordinates: where the ball turns, and from a paddle's y to its middle.
_WALLS = 44, 207
_PADDLE_COLUMNS = 187, 69
_PADDLE_MIDDLE = 6

_POOL = 500
_DRILL_SHARE = 0.6
_MAX_BALL_SPEED = 24  # Pixels a step. A longer jump is a serve.

DISCOUNT = 0.995
WORKERS, GAMES_PER_WORKER, ROLLOUT = 2, 32, 64
STEPS_PER_ROUND = WORKERS * GAMES_PER_WORKER * ROLLOUT
GAE_LAMBDA, EPOCHS = 0.92, 5
VALUE_WEIGHT, ENTROPY_WEIGHT = 0.5, 0.01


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

    Args:
        drills: After a point, often rewind to the start of a ball that was missed. A good player
            wins most points with one shot, so the long, fast rallies that it loses are too rare.
        delay: Steps between a point and the rewind, for a learner that must see what follows.

    Attributes:
        positions: uint8 `[B, 3, 6]`, the bytes at `ADDRESSES` at the last three steps, in order.
    """

    def __init__(
        self, count: int, rng: np.random.Generator, *, pixels: bool, drills: bool, delay: int = 0
    ) -> None:
        self._rng, self._pixels, self._drills = rng, pixels, drills
        self._delay, self._since_point = delay, np.full(count, np.inf)
        self._missed: deque[tuple[Snapshot, np.ndarray]] = deque(maxlen=_POOL)
        self._incoming: dict[int, tuple[Snapshot, np.ndarray]] = {}
        self.positions = np.zeros((count, 3, len(ADDRESSES)), np.uint8)
        self.games = [self._new_game(row) for row in range(count)]

    def _new_game(self, row: int) -> Pong:
        seed, noops = self._rng.integers([0, 1], [MAX_SEED, MAX_NOOPS + 1]).tolist()
        game = Pong(Start(seed, noops, "sticky"), pixels=self._pixels)
        self.positions[row] = game.ram[ADDRESSES]
        return game

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Advance every game. Returns rewards `[B]`, and `[B]` true where play restarted."""
        rewards = np.zeros(len(self.games), np.float32)
        restarted = np.zeros(len(self.games), bool)
        self.positions[:, :-1] = self.positions[:, 1:]
        for row, game in enumerate(self.games):
            rewards[row] = game.step(actions[row]).reward
            self.positions[row, -1] = game.ram[ADDRESSES]
            if game.over:
                self.games[row] = self._new_game(row)
                restarted[row] = True
        if self._drills:
            restarted[self._drill(rewards)] = True
        return rewards, restarted

    def _drill(self, rewards: np.ndarray) -> list[int]:
        """Remember the balls that come and are missed, and return the games that were rewound."""
        rewound = []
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
                rewound.append(row)
        return rewound

    def _rewind(self, row: int) -> None:
        snapshot, self.positions[row] = self._missed[self._rng.integers(len(self._missed))]
        self.games[row].rewind(snapshot)
        if self._pixels:  # A snapshot has no screen; a step draws one.
            self.games[row].step(0)
            self.positions[row, :-1] = self.positions[row, 1:]
            self.positions[row, -1] = self.games[row].ram[ADDRESSES]


class _Player:
    def __init__(self, seed: list[int], drills: bool) -> None:
        self._rng = np.random.default_rng(seed)
        self._games = RamGames(GAMES_PER_WORKER, self._rng, pixels=False, drills=drills)
        self._teacher = Teacher()

    @torch.inference_mode()
    def __call__(self, weights: Weights) -> tuple[np.ndarray, ...]:
        """Positions `[T + 1, B, 3, 6]`, actions `[T, B]` and rewards `[T, B]`."""
        load_weights(self._teacher, weights)
        positions, actions, rewards = [self._games.positions.copy()], [], []
        for _ in range(ROLLOUT):
            logits = self._teacher(ram_features(positions[-1]))[0].numpy()
            actions.append((logits + self._rng.gumbel(size=logits.shape)).argmax(axis=1))
            rewards.append(self._games.step(actions[-1])[0])
            positions.append(self._games.positions.copy())
        return np.stack(positions), np.stack(actions), np.stack(rewards)


class TeacherGames(Method):
    """The teacher's first stage: PPO on whole games."""

    CONFIG = None
    UNIT = "step"
    DRILLS: ClassVar[bool] = False
    # Before and after a rise from 20% to 50% of the stage. A short horizon learns to return the
    # ball sooner; a longer one then plays more safely.
    DISCOUNTS: ClassVar[tuple[float, float]] = 0.98, 0.99

    batch: int = 512
    learning_rate: float = 1.5e-3
    max_grad_norm: float = 0.5

    def steps_per_batch(self) -> int:
        return STEPS_PER_ROUND

    def save_interval(self) -> int:
        return 20

    def _progress(self, step: int) -> float:
        return step // STEPS_PER_ROUND / -(-self.steps // STEPS_PER_ROUND)

    def optimiser(self, network: Teacher) -> torch.optim.Optimizer:
        return torch.optim.Adam(network.parameters(), self.learning_rate, eps=1e-5, fused=True)

    def rate(self, step: int) -> float:
        return self.learning_rate * (1 - self._progress(step))

    def updater(self, training: Training) -> Update:
        return over_rounds(super().updater(training))

    def batches(self, training: Training) -> Iterator[Round]:
        if training.step >= self.steps:
            return
        with ExitStack() as stack:
            seeds = ([self.seed, training.step // STEPS_PER_ROUND, w] for w in range(WORKERS))
            players = [stack.enter_context(Remote(_Player, seed, self.DRILLS)) for seed in seeds]
            for step in range(training.step, self.steps, STEPS_PER_ROUND):
                for player in players:
                    player.submit(weights_of(training.network))
                parts = zip(*(player.result() for player in players), strict=True)
                positions, actions, rewards = (np.concatenate(part, axis=1) for part in parts)
                discount = float(np.interp(self._progress(step), [0.2, 0.5], self.DISCOUNTS))
                samples = _samples(training.network, positions, actions, rewards, discount)
                minibatches = [
                    samples.select(rows)
                    for _ in range(EPOCHS)
                    for rows in torch.randperm(actions.size).split(self.batch)
                ]
                yield Round(minibatches, {"reward a step": float(rewards.mean())})

    def losses(self, network: Teacher, batch: Samples, step: int) -> dict[str, Term]:
        logits, values = network(batch.features)
        return ppo_losses(logits, values, batch, VALUE_WEIGHT, ENTROPY_WEIGHT)


class TeacherDrills(TeacherGames):
    """The teacher's second stage, in which most points start from a ball that it missed."""

    DRILLS = True
    DISCOUNTS = DISCOUNT, DISCOUNT

    learning_rate: float = 1e-3


@torch.no_grad()
def _samples(
    teacher: Teacher,
    positions: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    discount: float,
) -> Samples:
    """From what `_Player` returns. Each point is an episode of its own."""
    features = ram_features(positions.reshape(-1, *positions.shape[2:]))
    logits, values = teacher(features)
    taken, discounts = torch.from_numpy(actions), (discount * (rewards == 0)).astype(np.float32)
    return Samples.of(features, logits, values, taken, rewards, discounts, GAE_LAMBDA)
