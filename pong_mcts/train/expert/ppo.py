"""Training the teacher with PPO (Schulman et al., arXiv 1707.06347)."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pong_mcts.nets.checkpoint import Weights, load_weights, weights_of
from pong_mcts.ops.returns import generalised_advantages
from pong_mcts.runtime.processes import Remote
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.train.curve import Curve
from pong_mcts.train.expert.drills import Drills
from pong_mcts.train.expert.teacher import RamGames, Teacher, ram_features
from pong_mcts.train.state import restore_state, save_state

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
