"""Finding every run and score under some paths, and checking each one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pong_mcts.benchmark.runs import TaskRun, task_run
from pong_mcts.benchmark.scores import SCORES, Entry, NotAScore, Score, Trial, is_ours, read_score
from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say, say_if_slow
from pong_mcts.train.run import RUN_FILE

TUNING_MARK = ".tuning"
_RUN_FILES = RUN_FILE, "curve.json"
_NAMED = 10  # A message counts more paths than this by folder. The JSON names them all.


@dataclass
class Found:
    """One training run, known by its folder, by its scores, or by both.

    Attributes:
        run: Set if its folder was found, so that it can play more games.
        scores: By file.
    """

    entry: Entry
    place: Path
    run: TaskRun | None = None
    scores: dict[Path, Score] = field(default_factory=dict)

    @property
    def trials(self) -> set[Trial]:
        return {score.trial for score in self.scores.values()}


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
    folders: dict[Path, TaskRun | None] = {}
    owners: dict[Path, Path | None] = {}  # Each JSON file, and the run whose `scores` has it.
    for top in given:
        if not top.exists():
            raise UsageError(f"{top} does not exist.")
        before = len(left_out)
        with say_if_slow(f"Looking for runs and scores in {top}."):
            reached = list(_walk(top.absolute(), set(), left_out))
        if not reached and len(left_out) == before and str(top.absolute()) not in left_out:
            raise UsageError(f"{top} holds no runs and no scores.")
        for path in progress_bar("Checking runs", None, "file", iterable=reached, delay=PATIENCE):
            if (real := path.resolve()).is_dir():
                folders[real] = task_run(real)
            else:
                owners[real] = owners.get(real) or _owner(path) or _owner(real)

    found: dict[tuple[Entry, Path | None], Found] = {}
    for folder, run in folders.items():
        if run:
            run.entry.check_hash(folder)
            found[run.entry, folder] = Found(run.entry, folder, run)
        elif folder in named:
            raise UsageError(f"{folder} is not a finished run of a task. Train it with `--task`.")
        else:
            left_out.add([folder], "unfinished, or not trained on a task")
    for file, owner in owners.items():
        try:
            score = read_score(file)
        except NotAScore:
            if file in named or file.parent.name == SCORES:
                raise
            left_out.add([file], "not a score")
            continue
        if run := (folders.get(owner) or task_run(owner)) if owner else None:
            score = run.checked(score, file)
        entry = Entry(**dict(score))
        key = entry, owner if run else None
        found.setdefault(key, Found(entry, file)).scores[file] = score
    return list(found.values())


def _walk(path: Path, seen: set[tuple[Path, Path | None]], left_out: LeftOut) -> Iterator[Path]:
    """Runs' folders and JSON files, following links and passing over hidden names."""
    if not path.is_dir():
        yield path
    elif (path / TUNING_MARK).exists():
        left_out.add([path], "tuning runs, which are never reported")
    elif (place := (path.resolve(), _owner(path / "_"))) not in seen:
        seen.add(place)
        if is_run := _is_run(path):
            yield path
        for inner in sorted(path.iterdir()):
            if inner.name.startswith(".") or (is_run and inner.name in _RUN_FILES):
                continue
            if not inner.exists():
                left_out.add([inner], "a broken link")
            elif inner.is_dir() or (inner.suffix.lower() == ".json" and inner.is_file()):
                yield from _walk(inner, seen, left_out)
            elif path.name == SCORES or ".json" in inner.suffixes:
                left_out.add([inner], "its name does not end in .json")


def _is_run(folder: Path) -> bool:
    """Other tools, such as Sacred, also write a `run.json`."""
    record = folder / RUN_FILE
    return record.is_file() and ((folder / MODEL_FILE).exists() or is_ours(record.read_bytes()))


def _owner(file: Path) -> Path | None:
    run = file.parent.parent
    return run.resolve() if file.parent.name == SCORES and _is_run(run) else None
