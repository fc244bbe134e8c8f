"""Reanalyse: the policy, value and auxiliary targets, from searching stored play again."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.expert import Planner
from pong_mcts.nets.world_model import Latent
from pong_mcts.ops.returns import retrace
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.tree import Tree
from pong_mcts.train.muzero.segments import Segments

LAMBDA = 0.9  # Of Retrace(lambda) and TD(lambda).
# The prior's exponent in the improved policy. Below 1, the policy averages the results of
# recent searches instead of becoming deterministic.
PRIOR_EXPONENT = 0.8
_ENCODED_AT_ONCE, _SEARCHED_AT_ONCE = 256, 128
# Pixels in one unit of a position's target and of a speed's; and the middle of a frame.
_POSITION, _SPEED, _MIDDLE = 20.0, 5.0, 50.0
_TOO_FAST = 20  # Pixels in a step. Nothing moves so far: the ball was served again.


class Targets(NamedTuple):
    """`[B, T + 1, ...]`, for each observation of some `Segments`."""

    policies: Tensor  # [A]
    values: Tensor
    features: Tensor  # [width]: the readout of the real frames
    auxiliary: Tensor  # [8]: positions and speeds, NaN where they do not show
    priorities: Tensor  # max Q - min Q


def improved_policy(tree: Tree, search: GumbelSettings) -> tuple[np.ndarray, np.ndarray]:
    """`[B, A]` each: the policy that the search finds at the roots, and their action values."""
    action_values, sigma_q = search.completed(tree)
    weights = np.maximum(tree.priors[:, 0], 1e-12) ** PRIOR_EXPONENT * np.exp(sigma_q)
    return weights / weights.sum(1, keepdims=True), action_values


@torch.no_grad()
def reanalyse(
    planner: Planner, segments: Segments, search: GumbelSettings, correction: float = 1
) -> Targets:
    """Search from every observation with the current weights (arXiv 2104.06294).

    Args:
        correction: 1 gives Retrace(lambda) value targets for the search's policy, and 0 gives
            TD(lambda) targets for the policy that played.
    """
    model, shape = planner.model, segments.timesteps.shape
    rows, steps = np.indices(shape).reshape(2, -1)
    pieces = [
        planner.represent(segments.stacks(*(a[i : i + _ENCODED_AT_ONCE] for a in (rows, steps))))
        for i in range(0, len(rows), _ENCODED_AT_ONCE)
    ]
    roots = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    found = [
        improved_policy(planner.grow(Latent(*root), search)[0], search)
        for root in zip(*(part.split(_SEARCHED_AT_ONCE) for part in roots), strict=True)
    ]
    policies, action_values = (
        np.concatenate(parts).reshape(*shape, -1) for parts in zip(*found, strict=True)
    )
    arrays = {
        "policies": policies,
        "values": _values(segments, policies, action_values, model.config.discount, correction),
        "auxiliary": _auxiliary(segments),
        "priorities": np.ptp(action_values, axis=2),
    }
    tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    return Targets(features=roots[1].unflatten(0, shape), **tensors)


def _values(
    segments: Segments,
    policies: np.ndarray,
    action_values: np.ndarray,
    discount: float,
    correction: float,
) -> np.ndarray:
    """A value stops at the next point. A game that was cut off bootstraps from its last step."""
    target_probs, taken = (
        np.take_along_axis(array[:, :-1], segments.actions[..., None], axis=2)[..., 0]
        for array in (policies, action_values)
    )
    rewards, values = segments.rewards, (policies * action_values).sum(2)
    known = (segments.timesteps[:, 1:] > 0) | (rewards != 0)
    ratios = correction * np.minimum(target_probs / segments.behaviour_probs, 1) + (1 - correction)
    if correction < 1:  # Retrace measures a return against its action's value, TD against V.
        taken = taken + (1 - correction) / ratios * (values[:, :-1] - taken)
    traces = LAMBDA * known * ratios
    return retrace(rewards.T, discount * (rewards.T == 0), values.T, taken.T, traces.T).T.clip(
        -1, 1
    )


def _auxiliary(segments: Segments) -> np.ndarray:
    speeds = np.diff(segments.positions, axis=1)
    speeds[(np.abs(speeds) > _TOO_FAST) | (segments.timesteps == 0)[..., None]] = np.nan
    return np.concatenate(
        [(segments.positions[:, 1:] - _MIDDLE) / _POSITION, speeds / _SPEED], axis=2
    )
