"""`Comparison`: scores of the same games, summarised by method and task."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from pong_mcts.dataset.tasks import TASKS
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.ops.intervals import (
    Interval,
    mean_of_runs,
    probability_of_improvement,
    stratified_iqm,
)
from pong_mcts.run.scores import MAX_RETURN, Score, Trial
from pong_mcts.runtime.progress import say


@dataclass(frozen=True)
class Cell:
    """One method on one task. With one seed, the intervals cover only the choice of games."""

    seeds: int
    mean_return: Interval
    normalised_score: Interval


@dataclass(frozen=True)
class Row:
    """One method.

    Attributes:
        cells: By task.
        iqm: The interquartile mean of its runs' normalised scores, with equal weight for each
            task. It is `None` if the method lacks a task, and has no bounds if a task has one seed.
        improvement: By the other method's name, the probability that a run of this method beats a
            run of that one on a random task. Only methods that have every task are compared.
    """

    cells: dict[str, Cell]
    iqm: Interval | None
    improvement: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """Methods' scores on the same games.

    Attributes:
        tasks: Each task's hash, by its name.
        left_out: The reason for each path that was found and is not in the table.
    """

    trial: Trial
    tasks: dict[str, str]
    methods: dict[str, Row]
    left_out: dict[str, str] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as plain values, ready for JSON."""

        def plain(value: Any) -> Any:
            if isinstance(value, Interval) and not value.has_bounds:
                return {"value": value.value, "low": None, "high": None}
            if isinstance(value, Interval | Trial):
                return value._asdict()
            fields = vars(value) if isinstance(value, Cell | Row | Comparison) else value
            return {k: plain(v) for k, v in fields.items()} if isinstance(fields, dict) else fields

        return plain(self)


def tabulate(scores: Sequence[Score]) -> Comparison:
    """Summarise scores that are all of the same games."""
    trial, hashes = scores[0].trial, {score.task: score.task_hash for score in scores}
    normalised = PROTOCOLS[trial.protocol].normalised
    tasks = {name: hashes[name] for name in (*TASKS, *sorted(hashes)) if name in hashes}
    returns: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for score in sorted(scores, key=lambda score: (score.method, score.seed)):
        runs = returns[score.method][score.task]
        if score.returns in runs and len({*score.returns}) > 2:
            say(
                f"Seed {score.seed} of {score.method!r} on {score.task} has the same return in "
                "every game as an earlier seed. Check that the method uses its seed."
            )
        runs.append(score.returns)
    complete = {
        method: [[normalised(fmean(games)) for games in own[task]] for task in tasks]
        for method, own in returns.items()
        if len(own) == len(tasks)
    }

    def cell(runs: list[list[float]]) -> Cell:
        mean = mean_of_runs(runs).clipped(-MAX_RETURN, MAX_RETURN)
        scaled = Interval(*map(normalised, mean if mean.has_bounds else [mean.value]))
        return Cell(len(runs), mean, scaled)

    def row(method: str) -> Row:
        cells = {task: cell(returns[method][task]) for task in tasks if task in returns[method]}
        if (own := complete.get(method)) is None:
            return Row(cells, None)
        iqm = stratified_iqm(own).clipped(normalised(-MAX_RETURN), normalised(MAX_RETURN))
        rivals = (other for other in complete if other != method)
        return Row(cells, iqm, {o: probability_of_improvement(own, complete[o]) for o in rivals})

    return Comparison(trial, tasks, {method: row(method) for method in returns})
