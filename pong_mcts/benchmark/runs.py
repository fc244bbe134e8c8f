"""A run that `fit` trained on a task: its name in tables, and its scores."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pong_mcts.agents.load import load_agent
from pong_mcts.agents.own import AnyPolicy, FunctionAgent
from pong_mcts.benchmark.scores import SCORES, Entry, Score, Trial, read_score, score_files
from pong_mcts.errors import CheckpointError, DataError, differences, summary
from pong_mcts.game.evaluate import Evaluation
from pong_mcts.nets.checkpoint import MODEL_FILE
from pong_mcts.run.load import evaluate
from pong_mcts.runtime.files import sha256_file, write_json
from pong_mcts.runtime.progress import say
from pong_mcts.train.run import RUN_FILE, recorded_run

_PER_RUN = "seed", "data", "init"  # These may differ between the runs of one method on one task.


def play_trial(policy: AnyPolicy, trial: Trial, workers: int = 1) -> Evaluation:
    games = trial.episodes, trial.protocol, trial.seed
    workers = 1 if isinstance(policy, FunctionAgent) else workers  # It may keep state.
    return evaluate(policy, *games, max_steps=trial.max_steps, workers=workers)


@dataclass(frozen=True)
class TaskRun:
    """A finished run on a task.

    Attributes:
        method: The name of its method, without settings.
        label: The name that `fit` gave it. `entry` has the name that `run_benchmark` gave, if any.
        weights: The SHA-256 of its checkpoint, unless that was deleted.
        settings: What its `run.json` records.
    """

    folder: Path
    entry: Entry
    method: str
    label: str
    seconds: float
    weights: str | None
    settings: dict[str, Any]

    def score(self, trial: Trial, played: Evaluation) -> Score:
        return Score.of(self.entry, trial, played, self.seconds, weights=self.weights)

    def keep(self, trial: Trial, played: Evaluation) -> Score:
        """Store the score in the run's folder, if that can be written."""
        score = self.score(trial, played)
        try:
            score.write(trial.file(self.folder))
        except OSError as error:
            say(f"The score could not be kept in {self.folder} ({error.strerror}).")
        return score

    def checked(self, score: Score, path: Path) -> Score:
        """`score` under this run's name, or an error if it was made by another run."""
        wanted: dict[str, Any] = dict(self.entry)
        if score.method == self.label:
            score = score.model_copy(update={"method": self.entry.method})
        if score.weights and self.weights:
            wanted["weights"] = self.weights
        if odd := differences(dict(score), wanted):
            raise DataError(
                f"{path} does not belong to the run in {self.folder}: it has {odd}. "
                "Move it out of that folder."
            )
        return score

    def differences(self, settings: Mapping[str, Any]) -> str:
        """This run's value of each setting that `settings` also has, with another value."""
        shared = [name for name in settings if name in self.settings and name not in _PER_RUN]
        return differences(self.settings, {name: settings[name] for name in shared})

    def agent(self, **options: Any) -> AnyPolicy:
        return load_agent(self.folder, **options)


def task_run(folder: Path) -> TaskRun | None:
    """The run in `folder`, or `None` if there is no finished run on a task."""
    record: dict[str, Any] = recorded_run(folder) if folder.is_dir() else {}
    if "label" not in record or not isinstance(record.get("results"), dict):
        return None
    try:
        settings, seconds = record["settings"], record["results"]["seconds"]
        name = record.get("name") or _name_in_scores(folder, record["label"], seconds)
        entry = Entry(method=name, **{key: settings[key] for key in ("task", "task_hash", "seed")})
        method = settings["method"]
    except (KeyError, ValidationError) as error:
        raise CheckpointError(f"{folder / RUN_FILE} is damaged ({summary(error)}).") from None
    model = folder / MODEL_FILE
    weights = sha256_file(model) if model.is_file() else None
    return TaskRun(folder, entry, method, record["label"], seconds, weights, settings)


def _name_in_scores(folder: Path, label: str, seconds: float) -> str:
    """Release 0.3.0 kept `run_benchmark`'s name only in scores, which had no `weights`."""
    for path in score_files(folder / SCORES):
        with suppress(DataError):  # Whoever reads the scores themselves reports it.
            score = read_score(path)
            if score.method != label and score.weights is None and score.seconds == seconds:
                return score.method
    return label


def note_unlike_seeds(runs: Iterable[TaskRun]) -> None:
    """A name omits the default settings, so it hides a default that changed between two seeds."""
    firsts: dict[tuple[str, str], TaskRun] = {}
    for run in runs:
        first = firsts.setdefault((run.entry.method, run.entry.task), run)
        if odd := run.differences(first.settings):
            say(
                f"{run.folder} has {odd}, and {first.folder} has {first.differences(run.settings)}"
                f", but both count as seeds of {run.entry.method!r}. Train them alike."
            )


def name_run(folder: Path, name: str) -> None:
    """Make `name` the run's name in tables, whatever games it is scored on later."""
    if (record := recorded_run(folder)).get("name", record["label"]) != name:
        write_json(folder / RUN_FILE, record | {"name": name})


def keep_score(run: Path, trial: Trial, played: Evaluation) -> Score | None:
    """If `run` was trained on a task, store `played` in it for `compare`."""
    return found.keep(trial, played) if (found := task_run(run)) else None
