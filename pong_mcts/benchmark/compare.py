"""`compare`: the scores of many runs as one table."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pong_mcts.benchmark.finding import Found, LeftOut, find_runs, in_rows
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import CheckpointError, UsageError, check_choice
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.ops.intervals import (
    Interval,
    mean_of_runs,
    probability_of_improvement,
    stratified_iqm,
)
from pong_mcts.run.run import Run
from pong_mcts.run.scores import MAX_RETURN, Score, Trial
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.train.method import Method
from pong_mcts.train.methods import METHODS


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


def compare(
    runs: Iterable[StrPath] | StrPath,
    *,
    tasks: Iterable[str] | str | None = None,
    protocol: str | None = None,
    partial: bool = False,
    workers: int = 1,
    method: Iterable[type[Method]] | type[Method] | None = None,
) -> Comparison:
    """Compare runs that were trained on the same tasks and scored on the same games.

    A run that has no score yet plays the same games as the others, or else the benchmark's 30
    sticky games, and keeps that score. Every score that is found is checked, and is then either
    used or named as left out. Runs share a row only if their code, settings and players agree.

    Args:
        runs: Runs, folders from `run_benchmark`, score files, or folders with those at any depth.
        tasks: Use only the runs on these tasks.
        protocol: Use only the scores under this protocol. A run that has none plays it.
        partial: Allow methods that lack some of the tasks.
        method: Your own subclass of `Method`, or several, for their runs that must still play.
            Each run takes the class of its name.
    """
    if protocol is not None:
        check_choice("protocol", protocol, PROTOCOLS)
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    names = None if tasks is None else [tasks] if isinstance(tasks, str) else list(tasks)
    classes, left_out = _by_name(method), LeftOut()
    try:
        found = find_runs((Path(path).expanduser() for path in paths), left_out)
        if protocol is not None:
            found = _under_protocol(found, protocol, left_out)
        if not found:
            raise UsageError("There is nothing to compare. Name some runs or scores.")
        if names is not None:
            found = _on_tasks(found, names, left_out)
        found = in_rows(found)
        _check_duplicates(found)
        _check_tasks(found, partial, tasks_named=names is not None)
        trial = _shared_trial(found, Trial(protocol or Trial().protocol))
        others = (path for one in found for path, s in one.scores.items() if s.trial != trial)
        left_out.add(others, "scores of other games than the table's")
    finally:
        left_out.report()
    if trial != Trial():
        say(f"These scores are of {trial}. The benchmark's are of {Trial()}.")

    unscored = [(one, one.run) for one in found if one.run and not one.scores]
    for _, run in unscored:  # Refuse a run that cannot be loaded before any games are played.
        _check_can_play(run, classes)
    for number, (one, run) in enumerate(unscored, 1):
        say(f"Scoring run {number} of {len(unscored)}, {run.folder}, on {trial}.")
        kind = classes.get(run.identity.settings.get("method", ""))
        one.scores[one.place] = run.score(trial, run.player(kind), kind, workers)
    scores = [
        score if one.row == one.name else score.model_copy(update={"method": one.row})
        for one in found
        for score in one.scores.values()
        if score.trial == trial
    ]
    return replace(tabulate(scores), left_out=dict(left_out))


def _by_name(given: Iterable[type[Method]] | type[Method] | None) -> dict[str, type[Method]]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Method)
    classes: dict[str, type[Method]] = {}
    for kind in given if is_list else [] if given is None else [given]:  # type: ignore[union-attr]
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise UsageError(f"method must be a subclass of `Method`, got {kind!r:.80}.")
        if classes.setdefault(kind.__name__, kind) is not kind:
            raise UsageError(f"Two of the methods are named {kind.__name__}. Give only one.")
    return classes


def _check_can_play(run: Run, classes: Mapping[str, type[Method]]) -> None:
    name = run.identity.settings.get("method", "")
    try:
        run.agent(classes.get(name))
    except CheckpointError as error:
        if name in classes or name in METHODS:
            raise
        raise CheckpointError(
            f"A run has no score yet, and cannot play. {error} `compare` takes `method` too."
        ) from None


def _under_protocol(found: list[Found], protocol: str, left_out: LeftOut) -> list[Found]:
    for one in found:
        others = [path for path, score in one.scores.items() if score.trial.protocol != protocol]
        left_out.add(others, f"not scored under {protocol}")
        one.scores = {path: score for path, score in one.scores.items() if path not in others}
    return _without_lost(found, [one for one in found if one.run or one.scores], "that protocol")


def _on_tasks(found: list[Found], names: list[str], left_out: LeftOut) -> list[Found]:
    for name in names or [""]:
        check_choice("task", name, sorted({one.task for one in found}))
    for one in found:
        if one.task not in names:
            left_out.add(one.scores or [one.place], "other tasks")
    return _without_lost(found, [one for one in found if one.task in names], "those tasks")


def _without_lost(found: list[Found], kept: list[Found], wanted: str) -> list[Found]:
    """Return `kept`, after naming the methods that no longer have a row."""
    if lost := {one.row for one in found} - {one.row for one in kept}:
        say(f"Left out, with no run of {wanted}: {', '.join(map(repr, sorted(lost)))}.")
    return kept


def _check_duplicates(found: Sequence[Found]) -> None:
    places: dict[tuple[object, ...], Path] = {}
    for one in found:
        run = one.row, one.task, one.seed
        of_scores = (((*run, score.trial), path) for path, score in one.scores.items())
        for key, path in [(run, one.place), *of_scores]:
            if places.setdefault(key, path) != path:
                raise UsageError(
                    "Two runs are of {!r} on the task {} with the seed {}".format(*run)
                    + f": {places[key]} and {path}. Leave one of them out. If they are different "
                    "methods, give each its own `name` in `run_benchmark`."
                )


def _check_tasks(found: Sequence[Found], partial: bool, tasks_named: bool) -> None:
    first: dict[str, Found] = {}
    tasks: dict[str, set[str]] = defaultdict(set)
    for one in found:
        if (other := first.setdefault(one.task, one)).task_hash != one.task_hash:
            raise UsageError(
                f"The task {one.task} has different games in {other.place} and in "
                f"{one.place}: the hashes differ. Leave one of them out."
            )
        tasks[one.row].add(one.task)
    for method, own in tasks.items():
        if not partial and (missing := sorted(first.keys() - own)):
            advice = "Pass --partial to leave those cells empty"
            if shared := sorted(set.intersection(*tasks.values())):
                only = " ".join(f"--task {task}" for task in shared)
                advice += f", or keep only {', '.join(shared)}" if tasks_named else f", or {only}"
            raise UsageError(
                f"These runs are of unlike tasks: {method!r} has no run on {', '.join(missing)}. "
                f"{advice}."
            )


def _shared_trial(found: Sequence[Found], standard: Trial) -> Trial:
    """The standard games if every scored run has played them, or else the most that all have."""
    trials = {one.place: one.trials for one in found if one.scores}
    shared = set.intersection(*trials.values()) if trials else {standard}
    if not shared:
        examples = {"; ".join(sorted(map(str, own))): place for place, own in trials.items()}
        lines = [f"  {place}: {games}" for games, place in examples.items()]
        heading = "These runs were scored under unlike protocols or on unlike games:"
        advice = "Choose a protocol with --protocol, or score them alike with `pong-mcts eval`."
        raise UsageError("\n".join([heading, *lines[:10], advice]))
    return max(shared, key=lambda t: (t == standard, t.protocol == standard.protocol, t[1:], t))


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
