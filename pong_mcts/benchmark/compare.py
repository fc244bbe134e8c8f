"""`compare`: the scores of many runs as one table."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pong_mcts.benchmark.comparison import Comparison, tabulate
from pong_mcts.benchmark.finding import Found, LeftOut, find_runs, in_rows
from pong_mcts.errors import CheckpointError, UsageError, check_choice
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.run.run import Run
from pong_mcts.run.scores import Trial
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.train.method import Method
from pong_mcts.train.methods import METHODS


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
        score.model_copy(update={"method": one.name})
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
    if lost := {one.name for one in found} - {one.name for one in kept}:
        say(f"Left out, with no run of {wanted}: {', '.join(map(repr, sorted(lost)))}.")
    return kept


def _check_duplicates(found: Sequence[Found]) -> None:
    places: dict[tuple[object, ...], Path] = {}
    for one in found:
        run = one.name, one.task, one.identity.settings["seed"]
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
        other = first.setdefault(one.task, one)
        if other.identity.settings.get("task_hash") != one.identity.settings.get("task_hash"):
            raise UsageError(
                f"The task {one.task} has different games in {other.place} and in "
                f"{one.place}: the hashes differ. Leave one of them out."
            )
        tasks[one.name].add(one.task)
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
    trials = {one.place: {s.trial for s in one.scores.values()} for one in found if one.scores}
    shared = set.intersection(*trials.values()) if trials else {standard}
    if not shared:
        examples = {"; ".join(sorted(map(str, own))): place for place, own in trials.items()}
        lines = [f"  {place}: {games}" for games, place in examples.items()]
        heading = "These runs were scored under unlike protocols or on unlike games:"
        advice = "Choose a protocol with --protocol, or score them alike with `pong-mcts eval`."
        raise UsageError("\n".join([heading, *lines[:10], advice]))
    return max(shared, key=lambda t: (t == standard, t.protocol == standard.protocol, t[1:], t))
