"""Returns and advantages along a trajectory."""

import numpy as np
import torch
from torch import Tensor

from pong_mcts.errors import ShapeError, UsageError, check_fraction
from pong_mcts.ops.losses import as_tensor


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
    rewards: np.ndarray, discount: float | np.ndarray, stops: np.ndarray | None = None
) -> np.ndarray:
    """float32 `[T]`: the discounted sum of `rewards` `[T]` from each step to the last.

    Args:
        discount: One number, or `[T]`.
        stops: bool `[T]`. A sum ends with the first of these steps that it reaches.
    """
    # Rewards are sparse, so only the steps that have one, or that end a sum, take a turn in Python.
    is_event = rewards != 0 if stops is None else (rewards != 0) | stops
    is_event[-1] = True
    events = is_event.nonzero()[0]
    coming = is_event.cumsum() - is_event  # For each step, the index of the first event from it on.
    decays = np.float64(discount) ** (events[coming] - np.arange(len(rewards)))
    carries = discount * np.append(decays[1:], 0) * (True if stops is None else ~stops)
    backwards = events[::-1]
    total, turns = 0.0, zip(rewards[backwards].tolist(), carries[backwards].tolist(), strict=True)
    totals = np.array([total := reward + carry * total for reward, carry in turns])[::-1]
    return (decays * totals[coming]).astype(np.float32)


@torch.no_grad()
def vtrace(
    log_rhos: Tensor,
    discounts: Tensor,
    rewards: Tensor,
    values: Tensor,
    bootstrap_value: Tensor,
    clip_rho_threshold: float | None = 1.0,
    clip_pg_rho_threshold: float | None = 1.0,
    *,
    trace: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Compute V-trace's value targets and policy-gradient advantages, without gradients.

    V-trace is IMPALA's off-policy correction (Espeholt et al., arXiv 1802.01561). This function
    also takes NumPy arrays, and always gives tensors.

    Args:
        log_rhos: `[T, B]`, the target policy's log-probability of each action minus the
            behaviour's. At minus infinity a step's target is its own value, and nothing after it
            reaches the steps before it.
        discounts: `[T, B]`, zero where the step ended the episode.
        rewards: `[T, B]`, what the action at `t` led to.
        values: `[T, B]`, before acting.
        bootstrap_value: `[B]`, the value after the last step.
        clip_rho_threshold, clip_pg_rho_threshold: Caps on the importance weights in the targets
            and in the advantages; `None` for no cap.
        trace: The paper's lambda.

    Returns:
        `vs` and `pg_advantages`, each `[T, B]`.
    """
    given = log_rhos, discounts, rewards, values, bootstrap_value
    device = next((part.device for part in given if isinstance(part, Tensor)), None)
    log_rhos, discounts, rewards, values, bootstrap_value = (as_tensor(p, device) for p in given)
    check_fraction("trace", trace)
    for cap in (clip_rho_threshold, clip_pg_rho_threshold):
        if cap is not None and not cap >= 0:
            raise UsageError(f"A threshold must be 0 or more, or None; got {cap!r}.")
    shapes = [list(part.shape) for part in (log_rhos, discounts, rewards, values)]
    if shapes != shapes[:1] * 4 or values.ndim == 0 or bootstrap_value.shape != values.shape[1:]:
        raise ShapeError(
            "log_rhos, discounts, rewards and values must all be [T, B] and bootstrap_value [B]; "
            f"got {', '.join(map(str, shapes))} and {list(bootstrap_value.shape)}."
        )
    rhos = log_rhos.exp()

    def weighted_errors(estimates: Tensor, cap: float | None) -> Tensor:
        following = torch.cat([estimates, bootstrap_value[None]])[1:]
        weights = rhos if cap is None else rhos.clamp(max=cap)
        return weights * (rewards + discounts * following - values)

    corrections = weighted_errors(values, clip_rho_threshold)
    carries = trace * discounts * rhos.clamp(max=1)
    for t in reversed(range(len(values) - 1)):
        corrections[t].addcmul_(carries[t], corrections[t + 1])
    vs = values + corrections
    return vs, weighted_errors(vs, clip_pg_rho_threshold)
