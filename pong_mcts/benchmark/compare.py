"""`compare`: finding the runs and scores under some paths, and sorting them into a table's rows."""

import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pong_mcts.benchmark import TUNING_MARK
from pong_mcts.benchmark.comparison import PRIVILEGED, PUBLISHED, Comparison, tabulate
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import CheckpointError, UsageError, check_choice
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.run.run import Run
from pong_mcts.run.scores import (
    NO_TASK,
    SCORES,
    Identity,
    NotAScore,
    Score,
    Trial,
    check_task_hash,
    read_score,
)
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say, say_if_slow
from pong_mcts.spec import ASSETS, MODEL_FILE, RUN_FILE
from pong_mcts.train.method import Method
from pong_mcts.train.methods import METHODS

# The scores of our published table, in the repository's `results`, which a wheel has in its assets.
_PUBLISHED_FILES = "tuned/*.json", *(f"benchmark/{name}.*.json" for name in PRIVILEGED)
_NAMED = 10  # A message counts more paths than this by folder. The JSON names them all.
_PER_RUN = "seed", "data"


@dataclass
class Found:
    """One player of one training run, known by the run's folder, by its scores, or by both.

    Attributes:
        player: How it differs from the run's own player.
        run: Set if its folder was found, so that it can play more games.
        scores: By file.
    """

    name: str
    identity: Identity
    player: list[str]
    place: Path
    run: Run | None = None
    scores: dict[Path, Score] = field(default_factory=dict)

    @property
    def task(self) -> str:
        return str(self.identity.settings.get("task", NO_TASK))

    def differences(self, other: "Found") -> str:
        """Why the two cannot share a row. A method may have other settings on another task."""
        every = {"task", "init", *self.identity.settings}
        ignored = _PER_RUN if self.task == other.task else every - {"method", "network"}
        if self.player != other.player:
            return f"the player {' '.join(self.player) or 'that it was trained for'}"
        return self.identity.differences(other.identity, ignored)


class LeftOut(dict[str, str]):
    """The reason why each path is not in the table."""

    def add(self, paths: Iterable[Path], reason: str) -> None:
        self.update(dict.fromkeys(map(str, paths), reason))

    def report(self) -> None:
        by_reason = defaultdict(list)
        for path, reason in self.items():
            by_reason[reason].append(path)
        for reason, paths in by_reason.items():
            if len(paths) > _NAMED:
                folders = Counter(Path(path).parent for path in paths)
                paths = [f"{count} in {folder}" for folder, count in folders.items()]
            say(f"Left out ({reason}): {', '.join(paths)}")


def compare(
    runs: Iterable[StrPath] | StrPath = (),
    *,
    baselines: bool = False,
    tasks: Iterable[str] | str | None = None,
    protocol: str | None = None,
    partial: bool = False,
    workers: int = 1,
    device: str | None = None,
    method: Iterable[type[Method]] | type[Method] | None = None,
) -> Comparison:
    """Compare runs that were trained on the same tasks and scored on the same games.

    A run that has no score yet plays the same games as the others, or else the benchmark's 30
    sticky games, and keeps that score. Every score that is found is checked, and is then either
    used or named as left out, as are unfinished runs and the folders of `tune`. Runs share a row
    only if their code, settings and players agree.

    Args:
        runs: Runs, folders from `run_benchmark`, score files, or folders with those at any depth.
        baselines: Add our published scores on the runs' tasks, or with no runs on all tasks.
        tasks: Use only the runs on these tasks.
        protocol: Use only the scores under this protocol. A run that has none plays it.
        partial: Allow methods that lack some of the tasks.
        workers, device: As for `evaluate`, for the runs that must still play.
        method: Your own subclass of `Method`, or several, for their runs that must still play.
            Each run takes the class of its name.
    """
    if protocol is not None:
        check_choice("protocol", protocol, PROTOCOLS)
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    names = None if tasks is None else [tasks] if isinstance(tasks, str) else list(tasks)
    classes, left_out = _by_name(method), LeftOut()
    try:
        found = _find_runs((Path(path).expanduser() for path in paths), left_out)
        if baselines:
            _check_can_join_baselines(found, protocol, names)
        for name in () if names is None else names or [""]:
            check_choice("task", name, sorted({one.task for one in found}) or TASKS)
        found = _chosen(found, names, Trial() if baselines else protocol, left_out)
        if not (found or (baselines and not paths)):
            raise UsageError("There is nothing to compare. Name some runs or scores.")
        found = _in_rows(found)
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
        one.scores[one.place] = run.score(trial, run.player(kind), kind, workers, device)
    scores = [
        score.model_copy(update={"method": one.name})
        for one in found
        for score in one.scores.values()
        if score.trial == trial
    ]
    if baselines:
        scores += _baselines(found, {one.task for one in found} or names or TASKS)
    return replace(tabulate(scores), left_out=dict(left_out))


def published_scores() -> dict[Path, Score]:
    """The scores of the benchmark's table, by file."""
    folder = ASSETS / "results" if (ASSETS / "results").exists() else ASSETS.parents[1] / "results"
    return {path: read_score(path) for name in _PUBLISHED_FILES for path in folder.glob(name)}


def _baselines(found: Sequence[Found], tasks: Collection[str]) -> list[Score]:
    """Our scores on `tasks`. They never share a row with the user's, whose seeds are the same."""
    if not any(task in TASKS for task in tasks):
        raise UsageError(f"We have baselines only on the tasks {', '.join(TASKS)}.")
    used, taken = {path for one in found for path in one.scores}, {one.name for one in found}
    return [
        score.model_copy(update={"method": score.method + PUBLISHED * (score.method in taken)})
        for path, score in published_scores().items()
        if score.task in tasks and path.resolve() not in used
    ]


def _check_can_join_baselines(
    found: Sequence[Found], protocol: str | None, tasks: list[str] | None
) -> None:
    if protocol not in (None, Trial().protocol):
        raise UsageError(f"The baselines were scored on {Trial()}. Leave out `protocol`.")
    for one in found:
        has_played = any(score.trial == Trial() for score in one.scores.values())
        if not (has_played or one.run) and (tasks is None or one.task in tasks):
            raise UsageError(
                f"The baselines were scored on {Trial()}, and {one.place} was not. Run its "
                "benchmark again, with the default protocol, episodes and max_steps."
            )


def _by_name(given: Iterable[type[Method]] | type[Method] | None) -> dict[str, type[Method]]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Method)
    classes: dict[str, type[Method]] = {}
    for kind in given if is_list else [] if given is None else [given]:  # type: ignore[union-attr]
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise UsageError(f"method must be a subclass of `Method`, got {kind!r:.80}.")
        if classes.setdefault(kind.__name__, kind) is not kind:
            raise UsageError(f"Two of the methods are named {kind.__name__}. Give only one.")
    return classes


def _find_runs(paths: Iterable[Path], left_out: LeftOut) -> list[Found]:
    """The runs at any depth under `paths`. What is reached twice, as by a link, counts once."""
    given = list(paths)
    named = {path.resolve() for path in given}
    runs: dict[Path, Run] = {}
    files: dict[Path, Run | None] = {}  # Each JSON file, and the run whose `scores` has it.
    for top in given:
        if not top.exists():
            raise UsageError(f"{top} does not exist.")
        before = len(left_out)
        with say_if_slow(f"Looking for runs and scores in {top}."):
            reached = list(_walk(top.absolute(), set(), left_out))
        if not reached and len(left_out) == before and str(top.absolute()) not in left_out:
            raise UsageError(f"{top} holds no runs and no scores.")
        for path in progress_bar("Checking runs", None, "file", iterable=reached, delay=PATIENCE):
            real = path.resolve()
            if path.name == RUN_FILE and (run := _run_in(path.parent)):
                runs[run.folder] = run
            else:
                files[real] = files.get(real) or _owner(path) or _owner(real)

    found: dict[object, Found] = {}
    for file, owner in files.items():
        try:
            score = owner.own_score(file) if owner else read_score(file)
        except NotAScore:
            if file in named or file.parent.name == SCORES:
                raise
            left_out.add([file], "not a score")
            continue
        one = Found(score.method, score.identity, score.player.changes, file)
        if owner and owner.folder in runs and not one.player:
            one.place, one.run = owner.folder, owner if owner.can_play else None
        # Scores that are kept apart from their run are one run's if they say the same about it.
        known = json.dumps([one.name, one.identity.settings, one.identity.code.key], sort_keys=True)
        found.setdefault((owner.folder if owner else known, *one.player), one).scores[file] = score

    scored = {owner.folder for owner in files.values() if owner}
    for folder, run in runs.items():
        if not run.is_comparable:
            if folder in named:
                raise UsageError(
                    f"{folder} is not a finished run of a task. Train it with `--task`."
                )
            left_out.add([folder], "unfinished, or not trained on a task")
        elif folder not in scored and not run.can_play:
            left_out.add([folder], "no score, and no weights to play with")
        elif folder not in scored:
            check_task_hash(
                run.identity.settings["task"], run.identity.settings["task_hash"], folder
            )
            found[folder] = Found(run.name, run.identity, [], folder, run)
    return list(found.values())


def _walk(path: Path, seen: set[tuple[Path, Path | None]], left_out: LeftOut) -> Iterator[Path]:
    """The JSON files under `path`, following links and passing over hidden names."""
    place = path.resolve(), path.parent.resolve() if path.name == SCORES else None
    if not path.is_dir():
        yield path
    elif (path / TUNING_MARK).exists():
        left_out.add([path], "tuning runs, which are never reported")
    elif place not in seen:
        seen.add(place)
        for inner in sorted(entry for entry in path.iterdir() if entry.name[0] != "."):
            if not inner.exists():
                left_out.add([inner], "a broken link")
            elif inner.name == "curve.json" and (path / RUN_FILE).exists():
                continue
            elif inner.is_dir() or (inner.suffix.lower() == ".json" and inner.is_file()):
                yield from _walk(inner, seen, left_out)
            elif path.name == SCORES or ".json" in inner.suffixes:
                left_out.add([inner], "its name does not end in .json")


def _run_in(folder: Path) -> Run | None:
    """The run in `folder`, if it has one. One that has a model must be readable."""
    try:
        return Run.find(folder.resolve())
    except CheckpointError:
        if (folder / MODEL_FILE).exists():
            raise
        return None


def _owner(file: Path) -> Run | None:
    run = _run_in(file.parent.parent) if file.parent.name == SCORES else None
    return run if run and run.is_comparable else None


def _in_rows(found: Sequence[Found]) -> list[Found]:
    """`found`, in which runs that have one name but are not seeds of one method get a row each."""
    rows: dict[str, list[list[Found]]] = defaultdict(list)
    for one in sorted(found, key=lambda one: (one.identity.code.hashes is None, one.task)):
        fitting = [row for row in rows[one.name] if not any(map(one.differences, row))]
        # If it fits several, as on a task that they lack, it joins the one with its own settings.
        fitting.sort(key=lambda row: len(one.identity.differences(row[0].identity, _PER_RUN)))
        if fitting:
            fitting[0].append(one)
        else:
            rows[one.name].append([one])
    numbered: dict[int, str] = {}
    for name, (first, *others) in rows.items():
        for number, row in enumerate([first, *others] if others else [], 1):
            numbered |= {id(one): f"{name} #{number}" for one in row}
            if row is not first:
                odd = next(filter(None, (one.differences(o) for one in row for o in first)))
                say(
                    f"More than one method is named {name!r}. Unlike #1, #{number} has {odd}. "
                    f"It is in {row[0].place}."
                )
    return [replace(one, name=numbered.get(id(one), one.name)) for one in found]


def _check_can_play(run: Run, classes: Mapping[str, type[Method]]) -> None:
    name = run.identity.settings.get("method", "")
    try:
        run.agent(classes.get(name))
    except CheckpointError as error:
        if name in classes or name in METHODS:
            raise
        raise CheckpointError(
            f"A run has no score on these games yet, and cannot play. {error} "
            "`compare` takes `method` too."
        ) from None


def _chosen(
    found: list[Found], tasks: list[str] | None, games: Trial | str | None, left_out: LeftOut
) -> list[Found]:
    """The runs on `tasks` that have played `games`, or a protocol of that name, or still can."""
    kept = []
    for one in found:
        if tasks is not None and one.task not in tasks:
            left_out.add(one.scores or [one.place], "other tasks")
            continue
        for path, score in [*one.scores.items()]:
            if games not in (None, score.trial, score.trial.protocol):
                left_out.add([path], f"not scored on {games}")
                del one.scores[path]
        if one.run or one.scores:
            kept.append(one)
    if lost := ", ".join(map(repr, sorted({one.name for one in found} - {k.name for k in kept}))):
        say(f"Left out, with no run on those games of those tasks: {lost}.")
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
                only = " ".join(f"--task {shlex.quote(task)}" for task in shared)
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
