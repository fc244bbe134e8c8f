"""The expert's replay buffer: recent steps of games side by side, with their targets."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pong_mcts.nets.world_model import PREFIX_HORIZON
from pong_mcts.spec import FRAME_STACK

UNROLL = PREFIX_HORIZON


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
