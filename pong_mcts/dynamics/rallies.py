"""Logged games as rallies of object positions, which is what the dynamics are learned from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.errors import DataError
from pong_mcts.game.objects import measure_objects
from pong_mcts.ops.stacks import stack_rows

_BATCH = 256


@dataclass(frozen=True, eq=False)
class LoggedRallies:
    """`N` logged steps, in the order of play. A rally ends at each step that has a reward.

    The public subclass `Rallies` documents the fields.
    """

    actions: np.ndarray
    rewards: np.ndarray
    behaviour_probs: np.ndarray
    steps: np.ndarray
    frames: Callable[[np.ndarray, bool], np.ndarray] = field(repr=False)

    @classmethod
    def from_store(cls, store: FrameStore) -> Self:
        """The finished rallies of the store's games. A shaped reward counts only by its sign."""
        rewards = np.sign(store.columns["reward"]) * store.all_points(stop_at_points=True)
        games = []
        for first, end in store.bounds:
            if len(points := np.flatnonzero(rewards[first:end])):
                games.append(first + np.arange(points[-1] + 1))
        if not games:
            raise DataError("No rally in these games is finished. Use games that have points.")
        kept = np.concatenate(games)
        logprobs = store.columns.get("behaviour_logprob", np.full(len(rewards), np.nan))
        return cls(
            actions=store.columns["action"][kept],
            rewards=rewards[kept],
            behaviour_probs=np.exp(logprobs[kept], dtype=np.float64),
            steps=np.concatenate([game - game[0] for game in games]),
            frames=lambda rows, cropped: store.frames(kept[rows], cropped),
        )

    def __len__(self) -> int:
        return len(self.actions)

    @cached_property
    def ends(self) -> np.ndarray:
        """The row of each rally's last step."""
        return np.flatnonzero(self.rewards)

    @cached_property
    def starts(self) -> np.ndarray:
        """The row of each rally's first step."""
        return np.concatenate([[0], self.ends[:-1] + 1])

    @cached_property
    def positions(self) -> np.ndarray:
        """`[N, 5]`: the ball's x and y, the two paddles' y, and the player's visible length."""
        batches = np.array_split(np.arange(len(self)), -(-len(self) // _BATCH))
        return np.concatenate([measure_objects(self.frames(rows, False)) for rows in batches])

    def history(self, rows: np.ndarray) -> np.ndarray:
        """`[n, 4]`: the rows of the frame stacks at `rows`. A game's first row repeats."""
        return stack_rows(rows, self.steps[rows])
