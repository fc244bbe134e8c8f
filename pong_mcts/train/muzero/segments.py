"""Stretches of play, in the form that the MuZero learner reads."""

from typing import NamedTuple

import numpy as np
import torch

from pong_mcts.spec import COURT_SHAPE, FRAME_STACK


class Segments(NamedTuple):
    """`B` stretches of `T` steps. One game may follow another in a stretch."""

    courts: np.ndarray  # uint8 [B, T + 4, 72, 96]: three earlier frames, then each observation
    timesteps: np.ndarray  # [B, T + 1], each observation's step in its game
    positions: np.ndarray  # [B, T + 2, 4], of ball and paddles: one earlier frame, then the rest
    actions: np.ndarray  # [B, T]
    behaviour_probs: np.ndarray  # [B, T], of the actions that were played
    rewards: np.ndarray  # [B, T]

    def stacks(self, rows: np.ndarray, steps: np.ndarray) -> torch.Tensor:
        """uint8 `[n, 4, 72, 96]`: the stacks of frames at those `n` steps."""
        back = np.maximum(np.arange(1 - FRAME_STACK, 1), -self.timesteps[rows, steps, None])
        places = (rows * self.courts.shape[1] + steps + FRAME_STACK - 1)[:, None] + back
        return torch.from_numpy(self.courts.reshape(-1, *COURT_SHAPE).take(places, axis=0))
