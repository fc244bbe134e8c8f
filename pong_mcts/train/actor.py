"""What the methods that learn from their own games share: segments of play, and rounds."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pong_mcts.ops.stacks import stack_rows
from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_STACK

if TYPE_CHECKING:  # An actor's process has no use for the loaders that it imports.
    from pong_mcts.train.method import Update

MAX_PARALLEL_GAMES = 1024
EARLIER = FRAME_STACK - 1  # The frames that a segment holds from before its first observation.
# The hooks of `Method` that only a dataset's batches go through.
DATA_HOOKS = (
    *("needs", "adapted", "for_gumbel", "for_games", "loader", "calibrate"),
    *("to_device", "prepare", "validation_batches", "logits", "targets"),
)


class Segments(NamedTuple):
    """`B` stretches of `T` steps. One game may follow another in a stretch."""

    courts: np.ndarray  # uint8 [B, T + 4, 72, 96]: three earlier frames, then each observation
    timesteps: np.ndarray  # [B, T + 1], each observation's step in its game
    actions: np.ndarray  # [B, T]
    behaviour_probs: np.ndarray  # [B, T], of the actions that were played
    rewards: np.ndarray  # [B, T]
    # [B, T + 2, 4], of ball and paddles: one earlier frame, then the rest. Only MuZero has them.
    positions: np.ndarray = np.empty(0)

    def stacks(self, rows: np.ndarray, steps: np.ndarray) -> Tensor:
        """uint8 `[..., 4, 72, 96]`: the stacks of frames at `rows` and `steps`, each `[...]`."""
        newest = rows * self.courts.shape[1] + steps + EARLIER
        places = stack_rows(newest, self.timesteps[rows, steps])
        return torch.from_numpy(self.courts.reshape(-1, *COURT_SHAPE).take(places, axis=0))


class SegmentWriter:
    """Records `steps` steps of `B` games as they are played, and one more observation.

    Args:
        frames: Each game's frames so far, or at least the last four.

    Attributes:
        frames: For each game, the whole frames behind the `courts` of `segments`.
    """

    def __init__(self, frames: Iterable[Sequence[np.ndarray]], steps: int) -> None:
        self.frames = [list(own[-FRAME_STACK:-1]) for own in frames]
        count, self._step = len(self.frames), 0
        self.segments = Segments(
            courts=np.empty((count, steps + FRAME_STACK, *COURT_SHAPE), np.uint8),
            timesteps=np.empty((count, steps + 1), np.int64),
            actions=np.empty((count, steps), np.int64),
            behaviour_probs=np.empty((count, steps)),
            rewards=np.empty((count, steps), np.float32),
        )
        self.segments.courts[:, :EARLIER] = np.array(self.frames)[COURT]

    def observe(self, observations: Iterable[tuple[np.ndarray, int]]) -> Tensor:
        """Record each game's newest frame and its step in that game. Returns the stacks."""
        played, step, count = self.segments, self._step, len(self.frames)
        for row, (frame, timestep) in enumerate(observations):
            self.frames[row].append(frame)
            played.courts[row, EARLIER + step], played.timesteps[row, step] = frame[COURT], timestep
        return played.stacks(np.arange(count), np.full(count, step))

    def record(self, actions: Any, behaviour_probs: Any, rewards: Any) -> None:
        """Record what was done after the last observation. Each argument is `[B]`."""
        self.segments.actions[:, self._step] = actions
        self.segments.behaviour_probs[:, self._step] = behaviour_probs
        self.segments.rewards[:, self._step] = rewards
        self._step += 1


class Round(NamedTuple):
    """What a round of play gives to learn from.

    Attributes:
        minibatches: One for each update. They may be made one at a time.
        statistics: Numbers about the play, for the learning curve.
    """

    minibatches: Iterable[Any]
    statistics: dict[str, float]


def over_rounds(update: "Update") -> "Update":
    """An updater that calls `update` on each minibatch of a `Round`, and averages the losses."""

    def learn(played: Round, step: int) -> dict[str, float]:
        losses = [update(minibatch, step) for minibatch in played.minibatches]
        with torch.no_grad():
            means = {name: fmean(float(each[name]) for each in losses) for name in losses[0]}
        return played.statistics | means

    return learn
