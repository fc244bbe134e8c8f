"""Finding every run and score under some paths, and sorting them into the rows of a table."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pong_mcts.benchmark.jobs import TUNING_MARK
from pong_mcts.errors import CheckpointError, UsageError
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.run.run import RUN_FILE, Run
from pong_mcts.run.scores import (
    NO_TASK,
    SCORES,
    Identity,
    NotAScore,
    Score,
    check_task_hash,
    read_score,
)
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say, say_if_slow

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


def in_rows(found: Sequence[Found]) -> list[Found]:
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


def find_runs(paths: Iterable[Path], left_out: LeftOut) -> list[Found]:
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
            one.place, one.run = owner.folder, owner if owner.weights else None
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
        elif folder not in scored and not run.weights:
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
