from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pong_mcts.ops import intervals
from pong_mcts.ops.intervals import (
    expected_best,
    mean_of_runs,
    probability_of_improvement,
    stratified_iqm,
    t_quantile,
)

# Each task's mean return, and the standard deviation of its seeds: much as in our results.
TASKS = [(-3, 2.5), (12, 1.5), (1, 3), (19, 0.5), (-10, 4), (17, 1)]
runs = st.lists(st.integers(-4, 4), min_size=1, max_size=4)


def simulated(rng, mean, spread, seeds):
    """`[seeds, 30]` whole returns. Near the limits of -21 and 21 they are skewed."""
    skill = rng.normal(mean, spread, (seeds, 1))
    return rng.normal(skill, 5, (seeds, 30)).round().clip(-21, 21)


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("task", [*TASKS[:5], (0, 0), (0, 8)])
def test_a_tasks_interval_covers_the_truth(task, seeds):
    rng = np.random.default_rng(0)
    truth = simulated(rng, *task, 20_000).mean()
    found = [mean_of_runs(simulated(rng, *task, seeds)) for _ in range(400)]
    assert fmean(low <= truth <= high for _, low, high in found) >= 0.92


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("count", range(1, 7))
def test_the_iqms_interval_covers_the_truth(count, seeds, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 50)
    rng = np.random.default_rng(0)

    def means(seeds):
        return [simulated(rng, *task, seeds).mean(axis=1) for task in TASKS[:count]]

    truth = stats.trim_mean(np.concatenate(means(5000)), 0.25)
    found = np.array([stratified_iqm(means(seeds)) for _ in range(250)])
    assert np.mean((found[:, 1] <= truth) & (truth <= found[:, 2])) >= 0.92
    # A very wide interval would cover it too. Three seeds' t interval is about 7 errors wide.
    assert np.median(found[:, 2] - found[:, 1]) < 8 * np.sqrt(np.mean((found[:, 0] - truth) ** 2))


@pytest.mark.parametrize("degrees", [1, 1.3, 2, 4.5, 29, 10_000])
def test_the_t_quantile_is_scipys(degrees):
    assert t_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-4)


def test_a_tasks_interval_is_the_wider_of_the_seeds_and_the_games():
    def t_interval(sample):
        return pytest.approx(tuple(stats.ttest_1samp(sample, 0).confidence_interval()), rel=1e-4)

    assert mean_of_runs([[0, 2], [9, 11], [5, 7]])[1:] == t_interval([1, 10, 6])
    assert mean_of_runs([[0, 8], [2, 6]])[1:] == t_interval([0, 8, 2, 6])
    assert mean_of_runs([[0, 8, 3]] * 3)[1:] == t_interval([0, 8, 3])


@given(st.integers(0, 2**31), st.integers(1, 6), st.integers(1, 5))
def test_the_iqm_is_the_trimmed_mean(seed, tasks, seeds):
    scores = np.random.default_rng(seed).normal(0, 30, (tasks, seeds))
    assert stratified_iqm(scores).value == pytest.approx(stats.trim_mean(scores, 0.25, None))


def test_a_task_with_more_seeds_weighs_no_more():
    for seeds in range(1, 6):
        assert stratified_iqm([[0], [10], [40], [90] * seeds]).value == pytest.approx(25)


def test_an_interval_without_width_is_withheld():
    for found in (
        mean_of_runs([[0.1]]),
        mean_of_runs([[-21] * 30] * 3),
        stratified_iqm([[1], [2, 3, 4]]),
        stratified_iqm([[0.1] * 3, [0.7] * 3]),
    ):
        assert np.isnan(found[1:]).all() and np.isfinite(found.value) and not found.has_bounds


@given(st.lists(st.tuples(runs, runs), min_size=1, max_size=3))
def test_the_probability_of_improvement_counts_pairs(tasks):
    wanted = fmean(fmean((x > y) + (x == y) / 2 for x, y in product(*task)) for task in tasks)
    assert probability_of_improvement(*zip(*tasks, strict=True)) == pytest.approx(wanted)


@given(runs)
def test_the_expected_best_is_a_mean_over_subsets(scores):
    wanted = [fmean(map(max, combinations(scores, k + 1))) for k in range(len(scores))]
    assert expected_best(scores) == pytest.approx(wanted)
