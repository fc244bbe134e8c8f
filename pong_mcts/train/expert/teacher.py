"""The teacher: a small policy that reads positions from the console's RAM, and its training.

It exists only to warm-start the expert. It never plays a game of the dataset.
"""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.game.emulator import Pong, Snapshot
from pong_mcts.game.protocols import Start
from pong_mcts.nets.checkpoint import Weights, load_weights, weights_of
from pong_mcts.ops.returns import generalised_advantages
from pong_mcts.runtime.processes import Remote
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_SKIP, MAX_NOOPS, MAX_SEED, NUM_ACTIONS
from pong_mcts.train.curve import Curve
from pong_mcts.train.state import restore_state, save_state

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


WORKERS = 2
GAMES_PER_WORKER = 32
ROLLOUT = 64
STEPS_PER_ROUND = WORKERS * GAMES_PER_WORKER * ROLLOUT

GAE_LAMBDA = 0.92
EPOCHS, MINIBATCH = 5, 512
CLIP, ENTROPY_WEIGHT = 0.2, 0.01


@dataclass(frozen=True)
class TeacherStage:
    """One stage of the teacher's training.

    Attributes:
        learning_rate: It falls linearly to zero.
        discounts: Before and after a rise from 20% to 50% of the stage. A short horizon learns
            to return the ball sooner; a longer one then plays more safely.
        drills: Whether most points start from rallies that went badly.
    """

    name: str
    learning_rate: float
    discounts: tuple[float, float]
    drills: bool


DISCOUNT = 0.995
GAMES = TeacherStage("games", 1.5e-3, (0.98, 0.99), drills=False)
DRILLS = TeacherStage("drills", 1e-3, (DISCOUNT, DISCOUNT), drills=True)


@dataclass
class Rollout:
    """`[T, B]` steps of play; `positions` has one more row, to bootstrap from."""

    positions: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    returns: list[float]


class _Player:
    def __init__(self, seed: list[int], drills: bool) -> None:
        self._rng = np.random.default_rng(seed)
        self._games = (Drills if drills else RamGames)(GAMES_PER_WORKER, self._rng, pixels=False)
        self._teacher = Teacher()

    @torch.inference_mode()
    def __call__(self, weights: Weights) -> Rollout:
        load_weights(self._teacher, weights)
        positions, actions, rewards = [self._games.positions.copy()], [], []
        for _ in range(ROLLOUT):
            logits = self._teacher(ram_features(positions[-1]))[0].numpy()
            actions.append((logits + self._rng.gumbel(size=logits.shape)).argmax(axis=1))
            rewards.append(self._games.step(actions[-1])[0])
            positions.append(self._games.positions.copy())
        returns, self._games.returns = self._games.returns, []
        return Rollout(np.stack(positions), np.stack(actions), np.stack(rewards), returns)


def train_teacher(folder: Path, steps: int, seed: int) -> Teacher:
    """Train for `steps` steps of sticky Pong: a third in whole games, the rest with drills.

    Each stage goes on from its state in `folder`, if that exists.
    """
    torch.manual_seed(seed)
    teacher = Teacher()
    _train_stage(teacher, GAMES, folder, -(-steps // 3), seed)
    torch.manual_seed(seed)
    _train_stage(teacher, DRILLS, folder, -(-steps * 2 // 3), seed + 1)
    return teacher


def _train_stage(
    teacher: Teacher, stage: TeacherStage, folder: Path, steps: int, seed: int
) -> None:
    state_path = folder / f"teacher-{stage.name}.state.safetensors"
    optimiser = torch.optim.Adam(teacher.parameters(), eps=1e-5, fused=True)
    rounds = -(-steps // STEPS_PER_ROUND)
    done = restore_state(state_path, teacher, optimiser)
    total, initial = rounds * STEPS_PER_ROUND, done * STEPS_PER_ROUND
    open_curve = partial(Curve, folder, initial, total, "steps", f"teacher-{stage.name}")
    if done >= rounds:
        with open_curve():  # A kill may have cut off its plot.
            return

    recent: deque[float] = deque(maxlen=32)
    with ExitStack() as stack:
        players = [
            stack.enter_context(Remote(_Player, [seed, done, w], stage.drills))
            for w in range(WORKERS)
        ]
        bar = stack.enter_context(
            progress_bar(f"Teacher, {stage.name}", total, "step", initial=initial)
        )
        curve = stack.enter_context(open_curve())
        for round_ in range(done, rounds):
            fraction = round_ / rounds
            for player in players:
                player.submit(weights_of(teacher))
            rollouts = [player.result() for player in players]

            optimiser.param_groups[0]["lr"] = stage.learning_rate * (1 - fraction)
            discount = float(np.interp(fraction, [0.2, 0.5], stage.discounts))
            _update(teacher, optimiser, rollouts, discount)

            recent.extend(score for rollout in rollouts for score in rollout.returns)
            if recent and not stage.drills:
                bar.set_postfix(score=f"{np.mean(recent):.1f}", refresh=False)
            reward = float(np.mean([rollout.rewards for rollout in rollouts]))
            curve.add((round_ + 1) * STEPS_PER_ROUND, {"reward a step": reward})
            bar.update(STEPS_PER_ROUND)
            if round_ % 20 == 19 or round_ == rounds - 1:
                save_state(state_path, teacher, optimiser, round_ + 1)


def _update(
    teacher: Teacher, optimiser: torch.optim.Optimizer, rollouts: list[Rollout], discount: float
) -> None:
    rewards = np.concatenate([r.rewards for r in rollouts], axis=1)
    positions = np.concatenate([r.positions for r in rollouts], axis=1)
    features = ram_features(positions.reshape(-1, *positions.shape[2:]))
    actions = torch.from_numpy(np.concatenate([r.actions for r in rollouts], 1)).flatten()
    count = len(actions)
    with torch.no_grad():
        logits, values = teacher(features)
    old_logprobs = _chosen(logits[:count].log_softmax(1), actions)

    # Each point is an episode of its own.
    discounts = (discount * (rewards == 0)).astype(np.float32)
    by_step = values.numpy().reshape(ROLLOUT + 1, -1)
    advantages = torch.from_numpy(generalised_advantages(rewards, discounts, by_step, GAE_LAMBDA))
    targets = advantages.flatten() + values[:count]
    advantages = (advantages.flatten() - advantages.mean()) / (advantages.std() + 1e-8)

    for _ in range(EPOCHS):
        for rows in torch.randperm(count).split(MINIBATCH):
            logits, values = teacher(features[rows])
            logprobs = logits.log_softmax(1)
            ratio = (_chosen(logprobs, actions[rows]) - old_logprobs[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantages[rows], clipped * advantages[rows]).mean()
            entropy = -(logprobs.exp() * logprobs).sum(1).mean()
            value_error = (values - targets[rows]).square().mean()
            optimiser.zero_grad()
            (0.5 * value_error - gain - ENTROPY_WEIGHT * entropy).backward()
            torch.nn.utils.clip_grad_norm_(teacher.parameters(), 0.5)
            optimiser.step()


def _chosen(logprobs: Tensor, actions: Tensor) -> Tensor:
    return logprobs.gather(1, actions[:, None]).squeeze(1)
