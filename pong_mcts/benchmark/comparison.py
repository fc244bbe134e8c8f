"""`Comparison`: scores of the same games, summarised by method and task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from pong_mcts.benchmark import formats
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.ops.intervals import (
    Interval,
    mean_of_runs,
    probability_of_improvement,
    stratified_iqm,
)
from pong_mcts.run.scores import MAX_RETURN, Score, Trial
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.train.methods import METHODS

PUBLISHED = " (published)"  # Ends the name of one of our rows if a user's row has that name too.
_BASELINES = {*METHODS, *(f"{name} tuned" for name in METHODS)}
# With their default settings these methods learn from more than pixels and actions.
PRIVILEGED = {
    "bc": "learns the search's visit counts",
    "pc": "learns the search's visit counts and hidden states",
    "muzero": "has an auxiliary loss on object positions",
    "dyna": "is given object positions",
}

_Returns = dict[str, dict[int, list[float]]]  # One method's, by task and then by seed.


@dataclass(frozen=True)
class Cell:
    """One method on one task. With one seed, the intervals cover only the choice of games.

    Attributes:
        normalised_score: It is `None` if `max_steps` cut any game in the table short.
        difference: The mean return minus that of the row `Comparison.against`. Runs are paired by
            their seeds, so it is `None` if the two rows share no seed.
    """

    seeds: int
    mean_return: Interval
    normalised_score: Interval | None
    difference: Interval | None = None


@dataclass(frozen=True)
class Row:
    """One method.

    Attributes:
        cells: By task.
        iqm: The interquartile mean of its runs' normalised scores, with equal weight for each
            task. It is `None` if the method lacks a task or games were cut short, and has no bounds
            if a task has one seed.
        improvement: By the other method's name, the probability that a run of this method beats a
            run of that one on a random task. Only methods that have every task are compared.
        difference: As for a `Cell`, over all tasks and the seeds that both rows have on all.
    """

    cells: dict[str, Cell]
    iqm: Interval | None
    improvement: dict[str, float] = field(default_factory=dict)
    difference: Interval | None = None


@dataclass(frozen=True)
class Comparison:
    """Methods' scores on the same games. It prints as a table, and shows as one in a notebook.

    Attributes:
        tasks: Each task's hash, by its name.
        versions: Every version of pong-mcts that trained or scored one of the runs.
        against: The row that the differences are from, if one was chosen.
        left_out: The reason for each path that was found and is not in the table.
        baselines: The names of the rows that are our methods with our settings.
        privileged: What each of those uses beside pixels and actions, if anything. They come last.
    """

    trial: Trial
    tasks: dict[str, str]
    methods: dict[str, Row]
    versions: list[str]
    against: str | None = None
    left_out: dict[str, str] = field(default_factory=dict, compare=False)
    baselines: list[str] = field(default_factory=list, compare=False)
    privileged: dict[str, str] = field(default_factory=dict, compare=False)
    _scores: Sequence[Score] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return formats.as_text(self)

    def _repr_html_(self) -> str:
        return formats.as_html(self)

    def renamed(self, names: Mapping[str, str]) -> "Comparison":
        """This comparison, with new names for the rows whose old ones are the keys of `names`."""
        for old, name in names.items():
            check_choice("row", old, self.methods)
            if not (isinstance(name, str) and name.strip()):
                raise UsageError(f"The new name of {old!r} must be some text, got {name!r:.80}.")
        new = {old: names.get(old, old) for old in self.methods}
        if len({*new.values()}) < len(new):
            raise UsageError("Two rows would have one name. Give each a name of its own.")
        scores = [score.model_copy(update={"method": new[score.method]}) for score in self._scores]
        against = self.against and new[self.against]
        return replace(
            self,
            methods=_rows(scores, [*self.tasks], against),
            against=against,
            baselines=[new[name] for name in self.baselines],
            privileged={new[name]: what for name, what in self.privileged.items()},
            _scores=scores,
        )

    def differences_from(self, row: str) -> "Comparison":
        """This comparison, with each other row's paired differences from `row`."""
        check_choice("row", row, self.methods)
        return replace(self, methods=_rows(self._scores, [*self.tasks], row), against=row)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as plain values, ready for JSON."""

        def plain(value: Any) -> Any:
            if isinstance(value, Interval) and not value.has_bounds:
                return {"value": value.value, "low": None, "high": None}
            if isinstance(value, Interval | Trial):
                return value._asdict()
            fields = vars(value) if isinstance(value, Cell | Row) else value
            return {k: plain(v) for k, v in fields.items()} if isinstance(fields, dict) else fields

        return plain({name: value for name, value in vars(self).items() if name != "_scores"})

    def to_markdown(self) -> str:
        """The tables and their captions."""
        return formats.as_markdown(self)

    def to_latex(self) -> str:
        """A `table` for a paper, and one of the differences. They need the package `booktabs`."""
        return formats.as_latex(self)

    def to_csv(self) -> str:
        """A row for each run, with the columns `method`, `task`, `seed`, `mean_return` and more."""
        return formats.as_csv(self, self._scores)

    def plot(self, path: StrPath | None = None) -> Any:
        """The table as a Matplotlib `Figure`. It also replaces the file `path`, if one is given."""
        return formats.saved(formats.scores_figure(self), path)

    def plot_curves(self, path: StrPath | None = None, metric: str = "mean_return") -> Any:
        """As `plot`, for each method's learning curve on each task, with a band over its seeds.

        Args:
            metric: A loss, or `mean_return`, which runs record if they are given `eval_every`.
        """
        return formats.saved(formats.curves_figure(self, self._scores, metric), path)


def tabulate(scores: Sequence[Score]) -> Comparison:
    """Summarise scores that are all of the same games."""
    # `bc` has nothing more to learn from on a task that withholds the search's results.
    searched = {name for name, task in TASKS.items() if "visit_counts" in task.columns}
    privileged = {
        score.method: what
        for name, what in PRIVILEGED.items()
        for score in scores
        if score.method.removesuffix(PUBLISHED) == name and (name != "bc" or score.task in searched)
    }
    places = {name: place for place, name in enumerate(privileged, 1)}
    scores, seen = sorted(scores, key=lambda s: (places.get(s.method, 0), s.method, s.seed)), set()
    for score in scores:
        run = score.method, score.task, *score.returns
        if run in seen and len({*score.returns}) > 2:
            say(
                f"Seed {score.seed} of {score.method!r} on {score.task} has the same return in "
                "every game as an earlier seed. Check that the method uses its seed."
            )
        seen.add(run)
    hashes = {score.task: score.task_hash for score in scores}
    tasks = {name: hashes[name] for name in (*TASKS, *sorted(hashes)) if name in hashes}
    rows = _rows(scores, [*tasks], None)
    versions = sorted({version for score in scores for version in score.versions})
    ours = [name for name in rows if name.removesuffix(PUBLISHED) in _BASELINES]
    return Comparison(scores[0].trial, tasks, rows, versions, None, {}, ours, privileged, scores)


def _rows(scores: Sequence[Score], tasks: Sequence[str], against: str | None) -> dict[str, Row]:
    # The scale is that of whole games. On it, random play scores about 50 in a game of no steps.
    normalised = PROTOCOLS[scores[0].trial.protocol].normalised
    is_whole = all(score.is_whole for score in scores)
    returns: dict[str, _Returns] = defaultdict(dict)
    for score in scores:
        returns[score.method].setdefault(score.task, {})[score.seed] = score.returns
    complete = {
        method: [[normalised(fmean(games)) for games in own[task].values()] for task in tasks]
        for method, own in returns.items()
        if len(own) == len(tasks)
    }

    def difference(method: str, on: Sequence[str]) -> Interval | None:
        if against is None or against == method:
            return None
        return _paired_difference(returns[method], returns[against], on)

    def cell(method: str, task: str) -> Cell:
        runs = [*returns[method][task].values()]
        mean = mean_of_runs(runs).clipped(-MAX_RETURN, MAX_RETURN)
        scaled = Interval(*map(normalised, mean if mean.has_bounds else [mean.value]))
        return Cell(len(runs), mean, scaled if is_whole else None, difference(method, [task]))

    def row(method: str) -> Row:
        cells = {task: cell(method, task) for task in tasks if task in returns[method]}
        if (own := complete.get(method)) is None:
            return Row(cells, None)
        iqm = stratified_iqm(own).clipped(normalised(-MAX_RETURN), normalised(MAX_RETURN))
        rivals = (other for other in complete if other != method)
        improvement = {o: probability_of_improvement(own, complete[o]) for o in rivals}
        return Row(cells, iqm if is_whole else None, improvement, difference(method, tasks))

    return {method: row(method) for method in returns}


def _paired_difference(own: _Returns, other: _Returns, tasks: Sequence[str]) -> Interval | None:
    """The mean difference between runs with the same task and seed, taken game by game."""
    seeds = set.intersection(*({*runs.get(task, ())} for runs in (own, other) for task in tasks))
    gaps = [
        np.concatenate([np.subtract(own[task][seed], other[task][seed]) for task in tasks])
        for seed in sorted(seeds)
    ]
    return mean_of_runs(np.array(gaps)).clipped(-2 * MAX_RETURN, 2 * MAX_RETURN) if gaps else None
