"""Self-play and reanalysis: the model's own search plays, and makes the targets."""

import numpy as np
import torch

from pong_mcts.agents.expert import SEARCH, Expert
from pong_mcts.nets.checkpoint import Weights
from pong_mcts.nets.world_model import WorldModelConfig
from pong_mcts.ops.returns import discounted_sums
from pong_mcts.search.mcts import SearchSettings
from pong_mcts.spec import FRAME_STACK
from pong_mcts.train.expert.actor import DaggerActor
from pong_mcts.train.expert.buffer import Steps

SIMULATIONS = 16
LAMBDA = 0.9  # Of the lambda-returns.
# The search's share of each target; the rest is the teacher's. It has seen ten times as many
# steps as self-play will, and visit counts alone would give no weight to actions that a short
# search never tries.
SEARCH_SHARE = 0.5
_ROWS_AT_ONCE = 8


class SelfPlayer(DaggerActor):
    """Draws its actions from the search's visit counts."""

    def __init__(self, teacher: Weights, config: WorldModelConfig, seed: list[int]) -> None:
        super().__init__(teacher, config, seed)
        settings = SearchSettings(SIMULATIONS, min_value_range=SEARCH.min_value_range)
        self._expert = Expert(self._model, settings)
        self._results: list[tuple[np.ndarray, np.ndarray]] = []

    @torch.inference_mode()
    def __call__(
        self, weights: Weights, progress: float, old: Steps | None
    ) -> tuple[Steps, Steps | None]:
        played, _ = super().__call__(weights, progress, None)
        return self._label(played), old and self._reanalyse(old)

    def _logits(self, teacher_logits: np.ndarray, progress: float) -> np.ndarray:
        counts = self._search(self._stacks[None])
        return 2 * np.log(counts + 1e-3)  # A temperature of 0.5.

    def _search(self, stacks: np.ndarray) -> np.ndarray:
        """Search from `[T, B, 4, 72, 96]`, and keep the results for `_label`."""
        found = self._expert.think(torch.tensor(stacks).flatten(0, 1))
        shape = stacks.shape[:2]
        result = found.visit_counts.reshape(*shape, -1), found.root_values.reshape(shape)
        self._results.append(result)
        return found.visit_counts

    def _reanalyse(self, steps: Steps) -> Steps:
        # A stack that reaches before the fragment or its game is wrong, and is never a target.
        offsets = np.arange(1 - FRAME_STACK, 1)
        for first in range(0, len(steps.courts), _ROWS_AT_ONCE):
            rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(steps.courts)))
            self._search(steps.courts[(rows[:, None] + offsets).clip(0)].swapaxes(1, 2))
        return self._label(steps)

    def _label(self, steps: Steps) -> Steps:
        counts, root_values = map(np.concatenate, zip(*self._results, strict=True))
        self._results = []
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
