"""The `points` of a batch, and what happens when the frames cannot give them."""

import warnings

import numpy as np

from pong_mcts.errors import DataError
from pong_mcts.game.points import is_unshaped


def points_or_rewards(
    found: np.ndarray | None, rewards: np.ndarray, stop_at_points: bool = False
) -> np.ndarray | None:
    """The points that were `found` in the frames; failing that, the steps with an unshaped reward.

    Args:
        stop_at_points: The caller's sums depend on the answer. So it is warned if the rewards had
            to be trusted, and refused if there is no answer.
    """
    if found is not None:
        return found
    problem = "`stop_at_points` reads points from Pong's scoreboard, which these frames do not show"
    if is_unshaped(rewards):
        if stop_at_points:
            warnings.warn(f"{problem}. Every reward of 1 or -1 counts as a point.", stacklevel=1)
        return rewards != 0
    if stop_at_points:
        raise DataError(
            f"{problem}, and the rewards are not just -1, 0 and 1. Keep the original frames and "
            "transform the batches instead, or pass stop_at_points=False."
        )
    return None
