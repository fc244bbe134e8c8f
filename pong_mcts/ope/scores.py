"""`score_estimator`: an estimator's row of the off-policy evaluation benchmark.

Its metrics are those of DOPE (Fu et al., arXiv 2103.16596).
"""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pong_mcts.benchmark.formats import check_plot_path
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import check_choice
from pong_mcts.ope.estimators import (
    NOT_VALUES,
    Estimator,
    Problem,
    check_estimator,
    estimate,
    name_of,
)
from pong_mcts.ope.policies import POLICIES
from pong_mcts.ope.rallies import as_candidates, load_rallies
from pong_mcts.ops.intervals import Interval, expected_best
from pong_mcts.runtime.files import StrPath, new_file
from pong_mcts.runtime.progress import aligned
from pong_mcts.spec import POLICY_FOLDER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ESTIMATES_FILE = POLICY_FOLDER / "estimates.json"
SPLITS = "test", "development"
HEADING = "Estimator", "Rank correlation", "Regret at 1", "Regret at 5", "Absolute error"

_RESAMPLES = 1_000


@dataclass(frozen=True)
class EstimatorScore:
    """An estimator's results on one task. Printing it gives its row beside our estimators' rows.

    Regrets and errors are in point values, which run from -1 to 1. They are not normalised.

    Attributes:
        rank_correlation: Spearman's, between the estimates and the truth.
        regret_at_1, regret_at_5: The best true value, minus the best among the policies with the 1
            or 5 highest estimates.
        absolute_error: The mean distance between an estimate and the truth.
        intervals: For each of those four, its `value`, and the `low` and `high` of a 95% bootstrap
            interval over the policies.
        estimates: By the policy's name.
        baselines: Our estimators' stored scores on the same task and policies, by name.
    """

    estimator: str
    task: str
    split: str
    rank_correlation: float
    regret_at_1: float
    regret_at_5: float
    absolute_error: float
    intervals: dict[str, Interval] = field(repr=False)
    estimates: dict[str, float] = field(repr=False)
    baselines: dict[str, "EstimatorScore"] = field(default_factory=dict, repr=False)

    def row(self) -> list[str]:
        """Its name, and each figure with its interval."""
        cells = ["{:.2f} ({:.2f} to {:.2f})".format(*self.intervals[name]) for name in METRICS]
        return [self.estimator, *cells[:-1], "" if self.estimator in NOT_VALUES else cells[-1]]

    def __str__(self) -> str:
        name, *cells = self.row()
        rows = [score.row() for score in self.baselines.values()]
        caption = f"{len(self.estimates)} {self.split} policies on {self.task}, with 95% intervals."
        return f"{aligned([[*HEADING], *rows, [f'{name} (this run)', *cells]])}\n\n{caption}"

    def to_dict(self) -> dict[str, Any]:
        """Everything but the baselines, ready for JSON."""
        intervals = {name: [low, high] for name, (_, low, high) in self.intervals.items()}
        return {k: v for k, v in vars(self).items() if k != "baselines"} | {"intervals": intervals}

    def plot(self, path: StrPath) -> None:
        """Draw estimate against truth, beside the baselines, into a new .png, .pdf or .svg."""
        check_plot_path(path := Path(path).expanduser())
        figure = scatter_plots([[*self.baselines.values(), self]])
        with new_file(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def score_estimator(
    estimator: Estimator,
    task: str,
    *,
    split: str = "test",
    name: str | None = None,
    plot: StrPath | None = None,
    source: StrPath | None = None,
) -> EstimatorScore:
    """Run an estimator on the bundled policies, and compare its estimates with their true values.

    An estimator that reads `POLICIES` or uses the emulator is not doing off-policy evaluation.

    Args:
        estimator, task, source: As for `estimate`.
        split: `test`, the policies to report on, or `development`, those to make choices on.
        name: Its row's name; the function's if left out.
        plot: A new .png, .pdf or .svg, for a plot of estimate against truth.
    """
    check_choice("split", split, SPLITS)
    if plot is not None:
        check_plot_path(Path(plot).expanduser())
    agents = {name: policy for name, policy in POLICIES.items() if policy.split == split}
    if isinstance(estimator, str):  # A row needs a number for each policy, even a worthless one.
        check_estimator(estimator, source)
        estimates = Problem(load_rallies(task, source), as_candidates(agents)).estimates(estimator)
    else:
        estimates = estimate(agents, task, estimator=estimator, source=source)
    score = score_of(name_of(estimator) if name is None else str(name), task, split, estimates)
    score = replace(score, baselines=stored_scores(task, split))
    if plot is not None:
        score.plot(plot)
    return score


def score_of(estimator: str, task: str, split: str, found: Mapping[str, float]) -> EstimatorScore:
    estimates = {name: found[name] for name, policy in POLICIES.items() if policy.split == split}
    truth = np.array([POLICIES[name].point_value for name in estimates])
    intervals = with_intervals(np.array([*estimates.values()]), truth)
    values = {name: interval.value for name, interval in intervals.items()}
    return EstimatorScore(
        estimator, task, split, **values, intervals=intervals, estimates=estimates, baselines={}
    )


def stored_scores(task: str, split: str = "test") -> dict[str, EstimatorScore]:
    """Our estimators' scores, from the estimates in the package. Empty for a task without any."""
    found = {name: stored_score(name, task, split) for name in _stored_estimates(task)}
    return {name: score for name, score in found.items() if score}


@cache
def stored_score(estimator: str, task: str, split: str = "test") -> EstimatorScore | None:
    """One estimator's score, or `None` if the package has no estimates by it on this task."""
    estimates = _stored_estimates(task).get(estimator)
    return score_of(estimator, task, split, estimates) if estimates else None


def _stored_estimates(task: str) -> dict[str, dict[str, float]]:
    stored = json.loads(ESTIMATES_FILE.read_bytes()).get(task, {})
    return stored["estimates"] if stored.get("task_hash") == find_task(task).hash else {}


def rank_correlation(estimates: np.ndarray, truth: np.ndarray) -> float:
    """Spearman's, with tied values at their mean rank. Constant estimates get 0."""
    x, y = (np.sign(np.subtract.outer(values, values)).sum(1) for values in (estimates, truth))
    return float(x @ y / np.sqrt((x @ x) * (y @ y))) if x.any() and y.any() else 0.0


def regret(estimates: np.ndarray, truth: np.ndarray, k: int) -> float:
    """The best true value, minus the best among the `k` highest estimates.

    It is the mean over all ways to break ties, so the policies' order does not matter.
    """
    k = min(k, len(truth))
    last = np.sort(estimates)[-k]
    sure, tied = truth[estimates > last], truth[estimates == last]
    shortfalls = np.maximum(tied, sure.max(initial=-np.inf)) - truth.max()
    return abs(float(expected_best(shortfalls.tolist())[k - len(sure) - 1]))


def absolute_error(estimates: np.ndarray, truth: np.ndarray) -> float:
    return float(abs(estimates - truth).mean())


METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "rank_correlation": rank_correlation,
    "regret_at_1": partial(regret, k=1),
    "regret_at_5": partial(regret, k=5),
    "absolute_error": absolute_error,
}


def with_intervals(estimates: np.ndarray, truth: np.ndarray) -> dict[str, Interval]:
    """Each metric, with a 95% percentile bootstrap interval over the policies."""
    samples = np.random.default_rng(0).integers(len(truth), size=(_RESAMPLES, len(truth)))
    found = {}
    for name, metric in METRICS.items():
        value = metric(estimates, truth)
        resampled = [metric(estimates[sample], truth[sample]) for sample in samples]
        low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
        found[name] = Interval(value, min(low, value), max(high, value))
    return found


def scatter_plots(rows: Sequence[Sequence[EstimatorScore]]) -> "Figure":
    """A panel for each score, with a point for each policy. A row's scores are of one task."""
    from matplotlib.figure import Figure

    figure = Figure((0.8 + 2.2 * len(rows[0]), 0.4 + 2.3 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), sharex=True, squeeze=False)
    for panels, scores in zip(grid, rows, strict=True):
        panels[0].set_ylabel(f"Estimate on {scores[0].task}")
        for panel, score in zip(panels, scores, strict=True):
            truth = [POLICIES[name].point_value for name in score.estimates]
            errors = [1.96 * POLICIES[name].point_value_error for name in score.estimates]
            if score.estimator not in NOT_VALUES:
                panel.plot([-1, 1], [-1, 1], color="grey", linewidth=0.8, linestyle="--")
            panel.errorbar(truth, [*score.estimates.values()], xerr=errors, fmt="o", markersize=4)
            name = textwrap.shorten(score.estimator, 28, placeholder="...")
            title = f"{name}\nrank correlation {score.rank_correlation:.2f}"
            panel.set_title(title, fontsize="medium", parse_math=False)
            panel.grid(alpha=0.3)
    figure.supxlabel("True point value", fontsize="medium")
    return figure
