"""`compare`: runs' scores as one table."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pong_mcts.benchmark.runs import entry_of, score_run
from pong_mcts.benchmark.scores import SCORES, Score, Trial, read_score, scores_in
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.ops.intervals import Interval, mean_of_runs, stratified_iqm
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.train.run import RUN_FILE


@dataclass(frozen=True)
class Cell:
    """One method on one task. Intervals are over seeds and games."""

    seeds: int
    mean_return: Interval
    normalised_score: Interval


@dataclass(frozen=True)
class Row:
    """One method.

    Attributes:
        iqm: The interquartile mean of its runs' normalised scores, with a stratified interval over
            seeds; `None` if it lacks a task.
    """

    cells: dict[str, Cell]
    iqm: Interval | None


@dataclass(frozen=True)
class Comparison:
    """Methods' scores on the same games.

    Attributes:
        tasks: Each one's hash, by its name.
    """

    trial: Trial
    tasks: dict[str, str]
    methods: dict[str, Row]

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""

        def plain(value: Any) -> Any:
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
) -> Comparison:
    """Compare runs that were trained on the same tasks and scored on the same games.

    A run that has no score yet plays the others' games, or else the benchmark's 30 sticky ones, and
    keeps that score.

    Args:
        runs: Runs' folders, folders from `run_benchmark`, scores' files, or folders of those.
        tasks: Use only the runs of these.
        protocol: Use only scores under it; a run without one plays it.
        partial: Allow methods that lack some of the tasks.
    """
    if protocol is not None:
        check_choice("protocol", protocol, PROTOCOLS)
    given = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    found = {
        place: [score for score in scores if protocol in (None, score.trial.protocol)]
        for path in given
        for place, scores in _scores_at(Path(path).expanduser().resolve())
    }
    found = {place: scores for place, scores in found.items() if scores or place.is_dir()}
    if not found:
        raise UsageError("There is nothing to compare. Name some runs.")
    entries = {place: _entry(place, scores) for place, scores in found.items()}
    if tasks is not None:
        names = [tasks] if isinstance(tasks, str) else list(tasks)
        for name in names or [""]:
            check_choice("task", name, sorted({entry.task for entry in entries.values()}))
        found = {place: scores for place, scores in found.items() if entries[place].task in names}
        if gone := {e.method for e in entries.values()} - {entries[p].method for p in found}:
            say(f"Left out, with no run of those tasks: {', '.join(map(repr, sorted(gone)))}.")
    _check_tasks([entries[place] for place in found], partial)
    trial = _shared_trial(found, Trial(protocol or Trial().protocol))
    if trial != Trial():
        say(f"These scores are of {trial}. The benchmark's are of {Trial()}.")
    chosen = []
    for place, scores in found.items():
        if not scores:
            say(f"Scoring {place} on {trial}.")
        chosen += [s for s in scores if s.trial == trial] or [score_run(place, trial, workers)]
    table = tabulate(chosen)
    for method, row in table.methods.items():
        if row.iqm and len({cell.seeds for cell in row.cells.values()}) > 1:
            say(f"{method!r} has more seeds on some tasks, so those weigh more in its IQM.")
    return table


def _scores_at(path: Path) -> list[tuple[Path, list[Score]]]:
    """Each run at `path`, with the scores that it has."""
    if path.is_file():
        return [(path, [read_score(path)])]
    if not path.is_dir():
        raise UsageError(f"{path} does not exist.")
    if _is_run(path):
        return [(path, scores_in(path / SCORES))]
    inner = [p for p in sorted(path.glob("[!.]*")) if _is_run(p) or p.suffix == ".json"]
    if not inner:
        raise UsageError(f"{path} holds no runs and no scores.")
    return [run for place in inner for run in _scores_at(place)]


def _is_run(path: Path) -> bool:
    return (path / RUN_FILE).is_file() or (path / SCORES).is_dir()


def _entry(place: Path, scores: Sequence[Score]) -> Any:
    if scores:
        return scores[0]
    if (found := entry_of(place)) is None:
        raise UsageError(f"{place} is not a finished run of a task. Train it with `--task`.")
    return found[0]


def _check_tasks(entries: Sequence[Any], partial: bool) -> None:
    hashes, seen = dict[str, str](), set()
    tasks: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if hashes.setdefault(entry.task, entry.task_hash) != entry.task_hash:
            raise UsageError(f"The task {entry.task} has other games in some runs: hashes differ.")
        if (run := (entry.method, entry.task, entry.seed)) in seen:
            raise UsageError("Two runs are of {!r} on the task {} with the seed {}.".format(*run))
        seen.add(run)
        tasks[entry.method].add(entry.task)
    for method, own in tasks.items():
        if not partial and (missing := sorted(hashes.keys() - own)):
            raise UsageError(
                f"These runs are of unlike tasks: {method!r} has none of {', '.join(missing)}. "
                "Name the tasks to compare with --task, or pass --partial."
            )


def _shared_trial(found: dict[Path, list[Score]], standard: Trial) -> Trial:
    """The standard one if all have it, or else the largest that all have."""
    trials = {place: {score.trial for score in scores} for place, scores in found.items() if scores}
    shared = set.intersection(*trials.values()) if trials else {standard}
    if not shared:
        lines = [f"  {place}: {'; '.join(map(str, own))}" for place, own in trials.items()]
        heading = "These runs were scored under unlike protocols or on unlike games:"
        raise UsageError(
            "\n".join([heading, *lines[:10], "Score them alike with `pong-mcts eval`."])
        )
    return max(shared, key=lambda t: (t == standard, t.protocol == standard.protocol, t[1:], t))


def tabulate(scores: Sequence[Score]) -> Comparison:
    """Of scores of one trial."""
    trial, hashes = scores[0].trial, {score.task: score.task_hash for score in scores}
    check_choice("protocol", trial.protocol, PROTOCOLS)
    normalised = PROTOCOLS[trial.protocol].normalised
    tasks = {name: hashes[name] for name in (*TASKS, *hashes) if name in hashes}
    grid: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for score in sorted(scores, key=lambda score: (score.method, score.seed)):
        grid[score.method][score.task].append(score.returns)
    methods = {}
    for method, runs in grid.items():
        means = {task: mean_of_runs(runs[task]) for task in tasks if task in runs}
        cells = {
            task: Cell(len(runs[task]), mean, Interval(*map(normalised, mean)))
            for task, mean in means.items()
        }
        by_task = [[normalised(fmean(returns)) for returns in runs[task]] for task in cells]
        methods[method] = Row(cells, stratified_iqm(by_task) if len(cells) == len(tasks) else None)
    return Comparison(trial, tasks, methods)
