"""Measure how often the 95% intervals cover the truth, and compare the summaries with rliable's.

    python scripts/results/check_intervals.py [--tables 2000]

The comparison needs `pip install --no-deps rliable`, and is left out without it.
"""

from importlib.util import find_spec

import numpy as np
import typer
from scipy import stats

from pong_mcts.ops.intervals import mean_of_runs, probability_of_improvement, stratified_iqm

GAMES, GAME_SPREAD = 30, 5
# For each task, the mean return and the standard deviation between training seeds.
METHODS: dict[str, list[tuple[float, float]]] = {
    "like bc": [(19.6, 0.5), (0, 3), (18.5, 0.5), (-3.4, 2.5), (-4.9, 2.5), (-3.1, 0.5)],
    "like muzero": [(-19, 1), (-17, 1), (8, 3), (-2.5, 2), (12.3, 1.4), (1, 2.8)],
    "level on all tasks": [(0, 2.5)] * 6,
    "one noisy task": [(-10, 0.5), (-2, 0.5), (0, 6), (2, 0.5), (10, 0.5), (19, 0.5)],
}


def returns(rng: np.random.Generator, mean: float, spread: float, seeds: int) -> np.ndarray:
    """`[seeds, games]`. Near the limits of -21 and 21 they are skewed."""
    skill = rng.normal(mean, spread, (seeds, 1))
    return rng.normal(skill, GAME_SPREAD, (seeds, GAMES)).round().clip(-21, 21)


def coverage(tasks: list[tuple[float, float]], seeds: int, tables: int) -> tuple[float, float]:
    """Of the IQM's interval, and of the task whose interval covers least often."""
    rng = np.random.default_rng(1)
    population = np.array([returns(rng, *task, 50_000).mean(axis=1) for task in tasks])
    truths = np.array([stats.trim_mean(population, 0.25, None), *population.mean(axis=1)])
    covered = np.zeros(len(truths))
    for _ in range(tables):
        table = np.array([returns(rng, *task, seeds) for task in tasks])
        _, low, high = np.array([stratified_iqm(table.mean(axis=2)), *map(mean_of_runs, table)]).T
        covered += (low <= truths) & (truths <= high)
    return covered[0] / tables, covered[1:].min() / tables


def largest_difference_from_rliable() -> float:
    from rliable import metrics

    rng, differences = np.random.default_rng(0), []
    for _ in range(200):
        x, y = rng.integers(-5, 6, (2, rng.integers(1, 7), rng.integers(1, 6))).astype(float)
        differences += [
            stratified_iqm(x).value - metrics.aggregate_iqm(x.T),
            probability_of_improvement(x, y) - metrics.probability_of_improvement(x.T, y.T),
        ]
    return float(np.abs(differences).max())


def main(tables: int = 2000) -> None:
    if find_spec("rliable"):
        print(f"Largest difference from rliable: {largest_difference_from_rliable():.1e}")
    for name, tasks in METHODS.items():
        for count, seeds in [(3, 3), (6, 3), (6, 5)]:
            iqm, worst = coverage(tasks[:count], seeds, tables)
            sizes = f"{name}, {count} tasks, {seeds} seeds"
            print(f"{sizes}: IQM {iqm:.1%}, worst task {worst:.1%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
