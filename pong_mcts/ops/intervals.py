"""Summaries of runs, and their bootstrap intervals (Agarwal et al., arXiv 2108.13264)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 10_000


class Interval(NamedTuple):
    """An estimate, and its 95% interval."""

    value: float
    low: float
    high: float


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis: the mean without the lowest and the highest quarter, rounded down."""
    cut = scores.shape[-1] // 4
    return np.sort(scores)[..., cut : scores.shape[-1] - cut].mean(axis=-1)


def stratified_iqm(scores: Sequence[Sequence[float]]) -> Interval:
    """Of all runs' scores, given task by task. Each task's runs are resampled apart."""
    rng = np.random.default_rng(0)
    drawn = np.hstack([rng.choice(runs, (_RESAMPLES, len(runs))) for runs in scores])
    return _interval(interquartile_mean(np.concatenate(scores)), interquartile_mean(drawn))


def mean_of_runs(returns: Sequence[Sequence[float]] | np.ndarray) -> Interval:
    """Of `[runs, games]`, resampling runs and then each one's games."""
    table, rng = np.asarray(returns), np.random.default_rng(0)
    (count, games), batch = table.shape, max(1, 10**7 // table.size)
    means = [
        table[
            rng.integers(count, size=(size, count, 1)),
            rng.integers(games, size=(size, count, games)),
        ].mean(axis=(1, 2))
        for size in np.diff([*range(0, _RESAMPLES, batch), _RESAMPLES])
    ]
    return _interval(table.mean(), np.concatenate(means))


def _interval(value: np.ndarray, resampled: np.ndarray) -> Interval:
    return Interval(float(value), *np.quantile(resampled, [0.025, 0.975]).tolist())
