"""The games that the expert's world model learns from, their targets, and their replay buffer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.expert import SEARCH, Expert
from pong_mcts.nets.checkpoint import Weights, load_weights
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.ops.returns import discounted_sums
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.search.mcts import SearchResult, SearchSettings
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.actor import EARLIER, SegmentWriter
from pong_mcts.train.expert.teacher import RamGames, Teacher, ram_features
from pong_mcts.train.methods.muzero import UNROLL

GAMES, FRAGMENT = 16, 128
# A rate of random actions for each game, so that the dynamics also learn what bad moves do.
_EPSILONS = np.linspace(0, 1, GAMES) ** 3 * 0.3
_TEACHER_PLAYS_UNTIL = 0.2  # The teacher's share of the actions falls to 0 by this progress.

SIMULATIONS = 16
LAMBDA = 0.9  # Of the lambda-returns.
# The search's share of each target; the rest is the teacher's. It has seen ten times as many
# steps as self-play will, and visit counts alone would give no weight to actions that a short
# search never tries.
SEARCH_SHARE = 0.5
_ROWS_AT_ONCE = 8


class Steps(NamedTuple):
    """`[T, B, ...]` arrays. Row `t` is what was seen, then done, then received."""

    courts: np.ndarray  # uint8 [72, 96]
    actions: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray  # true if the next row starts another game
    policies: np.ndarray  # [A], the target
    values: np.ndarray  # the target
    features: np.ndarray  # the teacher's inputs, which the auxiliary head predicts


class Unrolls(NamedTuple):
    """`[K + 1, B, ...]` from `Steps`; `courts` is `[B, K + 4, 72, 96]`, from 3 steps earlier."""

    courts: Tensor
    actions: Tensor
    rewards: Tensor
    policies: Tensor
    values: Tensor
    features: Tensor


class ReplayBuffer:
    """A ring of `capacity` fragments of play, each of the same length.

    Sampling is prioritised towards steps just before the value jumps. These are the hits and the
    misses, where an action matters most.
    """

    def __init__(self, capacity: int) -> None:
        self.fragments: list[Steps] = []
        self._weights: list[np.ndarray] = []
        self._capacity = capacity

    def add(self, steps: Steps) -> None:
        self.fragments = [*self.fragments, steps][-self._capacity :]
        self._weights = [*self._weights, _sampling_weights(steps)][-self._capacity :]

    def replace(self, index: int, steps: Steps) -> None:
        self.fragments[index], self._weights[index] = steps, _sampling_weights(steps)

    def sample(self, count: int, rng: np.random.Generator) -> Unrolls:
        span = FRAME_STACK + UNROLL
        columns: list[list[np.ndarray]] = []
        for index in rng.integers(len(self.fragments), size=count):
            steps, cumulative = self.fragments[index], self._weights[index]
            spot = cumulative.searchsorted(rng.random() * cumulative[-1], side="right")
            first, game = divmod(int(spot), steps.actions.shape[1])
            rows = slice(first + FRAME_STACK - 1, first + span)
            labels = [getattr(steps, name)[rows, game] for name in Unrolls._fields[1:]]
            columns.append([steps.courts[first : first + span, game], *labels])
        courts, *rest = zip(*columns, strict=True)
        labelled = (torch.from_numpy(np.stack(column, axis=1)) for column in rest)
        return Unrolls(torch.from_numpy(np.stack(courts)), *labelled)


def _sampling_weights(steps: Steps) -> np.ndarray:
    """Cumulative weights over (first frame, game); zero where a window would cross games."""
    windows = np.lib.stride_tricks.sliding_window_view
    transitions = FRAME_STACK - 1 + UNROLL
    jumps = np.abs(np.diff(steps.values, axis=0)) * (steps.rewards[:-1] == 0)
    ahead = windows(jumps, transitions, axis=0)[..., FRAME_STACK - 1 :].sum(axis=-1)
    crosses = windows(steps.ended[:-1], transitions, axis=0).any(axis=-1)
    return np.cumsum((0.15 + np.minimum(ahead, 0.6)) * ~crosses, dtype=np.float64)


class DaggerActor:
    """Plays sticky games with drills, and labels them with the teacher's outputs (DAgger)."""

    def __init__(self, teacher: Weights, config: WorldModelConfig, seed: list[int]) -> None:
        self._rng = np.random.default_rng(seed)
        self._games = RamGames(GAMES, self._rng, pixels=True, drills=True, delay=UNROLL)
        self._teacher, self._model = Teacher(), WorldModel(config)
        load_weights(self._teacher, teacher)
        self._timesteps = np.zeros(GAMES, np.int64)  # Since a game began, or was rewound.
        self._frames = [[game.observation()] * FRAME_STACK for game in self._games.games]

    @torch.inference_mode()
    def __call__(
        self, weights: Weights, progress: float, old: Steps | None
    ) -> tuple[Steps, Steps | None]:
        """Play a fragment with `weights`, when `progress` of the stage is done, and renew `old`."""
        load_weights(self._model, weights)

        def policy(stacks: Tensor, teacher_logits: Tensor) -> np.ndarray:
            if self._rng.random() >= progress / _TEACHER_PLAYS_UNTIL:
                return teacher_logits.numpy()
            return self._model.predict(self._model.represent(stacks))[0].numpy()

        return self._play(policy), old  # The teacher's targets do not go stale.

    def _play(self, policy: Callable[[Tensor, Tensor], np.ndarray]) -> Steps:
        """`policy` gives the logits to sample from, given the stacks and the teacher's logits."""
        writer, labels = SegmentWriter(self._frames, FRAGMENT), []
        stacks = self._observe(writer)
        for _ in range(FRAGMENT):
            features = ram_features(self._games.positions)
            teacher_logits, values = self._teacher(features)
            labels.append((teacher_logits.softmax(1), values, features))
            logits = policy(stacks, teacher_logits)
            sampled = (logits + self._rng.gumbel(size=logits.shape)).argmax(axis=1)
            noise = self._rng.integers(NUM_ACTIONS, size=GAMES)
            actions = np.where(self._rng.random(GAMES) < _EPSILONS, noise, sampled)
            rewards, ended = self._games.step(actions)
            self._timesteps = np.where(ended, 0, self._timesteps + 1)
            writer.record(actions, np.nan, rewards)  # No target needs the probabilities.
            stacks = self._observe(writer)
        self._frames, (courts, timesteps, actions, _, rewards, _) = writer.frames, writer.segments
        by_game = courts[:, EARLIER:-1], actions, rewards, timesteps[:, 1:] == 0
        return Steps(
            *(array.swapaxes(0, 1) for array in by_game),
            *(torch.stack(column).numpy() for column in zip(*labels, strict=True)),
        )

    def _observe(self, writer: SegmentWriter) -> Tensor:
        frames = (game.observation() for game in self._games.games)
        return writer.observe(zip(frames, self._timesteps, strict=True))


class SelfPlayer(DaggerActor):
    """Draws its actions from the search's visit counts, and mixes the search into the targets."""

    @torch.inference_mode()
    def __call__(
        self, weights: Weights, progress: float, old: Steps | None
    ) -> tuple[Steps, Steps | None]:
        load_weights(self._model, weights)
        settings = SearchSettings(SIMULATIONS, min_value_range=SEARCH.min_value_range)
        think, searches = Expert(self._model, settings, plain_puct=True).think, []

        def policy(stacks: Tensor, teacher_logits: Tensor) -> np.ndarray:
            searches.append(think(stacks))
            return 2 * np.log(searches[-1].visit_counts + 1e-3)  # A temperature of 0.5.

        played = self._label(self._play(policy), searches)
        if old is None:
            return played, None
        # A stack that reaches before the fragment or its game is wrong, and is never a target.
        stacks = (
            torch.from_numpy(old.courts[stack_rows(rows, rows)].swapaxes(1, 2)).flatten(0, 1)
            for rows in np.split(np.arange(FRAGMENT), range(_ROWS_AT_ONCE, FRAGMENT, _ROWS_AT_ONCE))
        )
        return played, self._label(old, [*map(think, stacks)])

    def _label(self, steps: Steps, searches: Sequence[SearchResult]) -> Steps:
        shape = steps.actions.shape
        counts = np.concatenate([found.visit_counts for found in searches]).reshape(*shape, -1)
        root_values = np.concatenate([found.root_values for found in searches]).reshape(shape)
        visits = counts / SIMULATIONS
        values = value_targets(steps, visits, root_values, self._model.config.discount)
        logits, teacher_values = self._teacher(torch.from_numpy(steps.features).flatten(0, 1))

        def blend(teachers: torch.Tensor, own: np.ndarray) -> np.ndarray:
            kept = (1 - SEARCH_SHARE) * teachers.view(own.shape).numpy()
            return (kept + SEARCH_SHARE * own).astype(np.float32)

        policies = blend(logits.softmax(1), visits)
        return steps._replace(policies=policies, values=blend(teacher_values, values))


def value_targets(
    steps: Steps, visits: np.ndarray, root_values: np.ndarray, discount: float
) -> np.ndarray:
    """`[T, B]` lambda-returns over the search's `root_values` `[T, B]`.

    A return stops at a point. It falls back on the root value at a restart, at the fragment's
    end, and at an action that has no share in the search's `visits` `[T, B, A]`.
    """
    rewards = steps.rewards[:-1]
    tried = np.take_along_axis(visits, steps.actions[..., None], axis=2)[:-1, :, 0] > 0
    followed = tried & ((rewards != 0) | ~steps.ended[:-1])
    discounts = discount * (rewards == 0)
    errors = rewards + discounts * root_values[1:] - root_values[:-1]
    advantages = discounted_sums(errors * followed, discounts * LAMBDA * followed)
    return root_values + np.pad(advantages, ((0, 1), (0, 0)))
