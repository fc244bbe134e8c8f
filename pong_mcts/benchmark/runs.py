"""Scoring the runs that `fit` trained on a task."""

from pathlib import Path
from typing import Any

from pong_mcts.agents.evaluate import evaluate
from pong_mcts.agents.load import AnyPolicy
from pong_mcts.benchmark.scores import Entry, Score, Trial
from pong_mcts.errors import UsageError
from pong_mcts.game.evaluate import Evaluation
from pong_mcts.runtime.progress import say
from pong_mcts.train.run import recorded_run


def play_trial(policy: AnyPolicy, trial: Trial, workers: int = 1) -> Evaluation:
    games = trial.episodes, trial.protocol, trial.seed
    return evaluate(policy, *games, max_steps=trial.max_steps, workers=workers)


def entry_of(run: Path) -> tuple[Entry, float] | None:
    """A finished run's place in the benchmark, and its seconds; `None` if it has no task."""
    record: dict[str, Any] = recorded_run(run) if run.is_dir() else {}
    if "label" not in record or not isinstance(results := record.get("results"), dict):
        return None
    named = {key: record["settings"][key] for key in ("task", "task_hash", "seed")}
    return Entry(method=record["label"], **named), results["seconds"]


def keep_score(run: Path, trial: Trial, played: Evaluation) -> Score | None:
    """If `run` was trained on a task, keep `played` in it for `compare`."""
    if (found := entry_of(run)) is None:
        return None
    score = Score.of(found[0], trial, played, found[1])
    try:
        score.write(trial.file(run))
    except OSError as error:
        say(f"The score could not be kept in {run} ({error.strerror}).")
    return score


def score_run(run: Path, trial: Trial, workers: int = 1) -> Score:
    if entry_of(run) is None:
        raise UsageError(f"{run} is not a finished run of a task. Train it with `--task`.")
    score = keep_score(run, trial, play_trial(run, trial, workers))
    assert score is not None
    return score
