"""Returns and advantages along a trajectory."""

from itertools import accumulate, islice

import numpy as np


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """`out[t] = terms[t] + discounts[t] * out[t + 1]`, with zero after the end.

    Args:
        terms: `[T, ...]` float.
        discounts: `[T, ...]` float; zero cuts the sum after that step.
    """
    sums = np.zeros_like(terms)
    following = np.zeros(terms.shape[1:])
    for t in reversed(range(len(terms))):
        following = terms[t] + discounts[t] * following
        sums[t] = following
    return sums


def generalised_advantages(
    rewards: np.ndarray, discounts: np.ndarray, values: np.ndarray, trace: float
) -> np.ndarray:
    """Generalised advantage estimates (Schulman et al., arXiv 1506.02438).

    Args:
        rewards: `[T, B]`, what the action at `t` led to.
        discounts: `[T, B]`, zero where the episode ended.
        values: `[T + 1, B]`; the last row bootstraps.
        trace: Lambda.

    Returns:
        `[T, B]`.
    """
    errors = rewards + discounts * values[1:] - values[:-1]
    return discounted_sums(errors, discounts * trace)


def retrace(
    rewards: np.ndarray,
    discounts: np.ndarray,
    values: np.ndarray,
    action_values: np.ndarray,
    traces: np.ndarray,
) -> np.ndarray:
    """`[T + 1, B]` targets for state values, from off-policy play (arXiv 1606.02647).

    Args:
        rewards, discounts: `[T, B]`, what the action at `t` led to.
        values: `[T + 1, B]`, the target policy's mean action value; the last row bootstraps.
        action_values: `[T, B]`, of the actions taken.
        traces: `[T, B]`, lambda times the clipped ratio of the action's probabilities.
    """
    errors = traces * (rewards + discounts * values[1:] - action_values)
    return values + np.pad(discounted_sums(errors, traces * discounts), ((0, 1), (0, 0)))


def returns_to_go(
    rewards: np.ndarray, discount: float, stops: np.ndarray | None = None
) -> np.ndarray:
    """float32 `[T]`: the discounted sum of `rewards` `[T]` from each step to the last.

    Args:
        stops: bool `[T]`. A sum ends with the first of these steps that it reaches.
    """

    def step_back(following: float, step: tuple[float, bool]) -> float:
        reward, stop = step
        return reward if stop else reward + discount * following

    stops = np.zeros(len(rewards), bool) if stops is None else stops
    steps = zip(rewards[::-1].tolist(), stops[::-1].tolist(), strict=True)
    backwards = islice(accumulate(steps, step_back, initial=0.0), 1, None)
    return np.fromiter(backwards, np.float32, len(rewards))[::-1]
