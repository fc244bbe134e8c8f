"""Training and scoring many runs, on local workers or on Ray, for `run_benchmark` and `tune`."""

import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from torch import nn

from pong_mcts.batching.loader import make_loader
from pong_mcts.benchmark.own_code import forget_enclosing_scope, sent_by_value
from pong_mcts.benchmark.runs import name_run, play_trial, task_run
from pong_mcts.benchmark.scores import Entry, Score, Trial
from pong_mcts.benchmark.worker_output import LabelledLines
from pong_mcts.errors import TrainingError, UsageError, check_count
from pong_mcts.run.fit import fit
from pong_mcts.runtime.files import StrPath, check_free, sole_writer, write_atomically
from pong_mcts.runtime.processes import Cluster, run_jobs
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.spec import MAX_SEED

MAX_SEEDS = 100
# Arguments of `fit` that differ from run to run, or that would make the runs depend on each other.
_NOT_SETTINGS = {
    "seed": "Each run has its own seed: give `seeds`.",
    "task": "Give the task as the second argument.",
    "config": "The task chooses the data.",
    "resume": "The same call always goes on from what was finished.",
    "network": "Every run would go on training the same network. Make a new one in the `network` "
    "of a subclass of `Method`.",
}


class Play(NamedTuple):
    """One score to make from a trained policy.

    Attributes:
        file: Where the score is stored.
        temperature: If `None`, the policy plays as it was trained to.
    """

    file: Path
    temperature: float | None = None


@dataclass(frozen=True)
class Job:
    """One training run, in `folder`, and the scores to make from it."""

    entry: Entry
    folder: Path
    settings: Mapping[str, Any]
    plays: list[Play]

    def __str__(self) -> str:
        return f"{self.entry.method} on {self.entry.task}, seed {self.entry.seed}"


@dataclass(frozen=True)
class Runner:
    """Trains and scores one job at a time. It is sent to each worker.

    Attributes:
        method: What `fit` takes, or a function `(task, seed)` that returns a policy.
        callback: For `fit`. It travels here because a `Job` must be plain data.
        keeps_runs: False on another machine, from which only the scores come back.
        in_parallel: Whether other workers write to the same terminal.
    """

    method: Any
    trial: Trial
    source: StrPath | None = None
    device: str | None = None
    callback: Callable[..., object] | None = None
    keeps_runs: bool = True
    in_parallel: bool = False
    _last_network: list[nn.Module] = field(default_factory=list)

    def __call__(self, job: Job) -> tuple[Job, list[Score] | str]:
        """The job's scores, or the message of the `TrainingError` that stopped it."""
        if not self.in_parallel:
            say(f"Training {job}.")
            return job, self._scores(job)
        with LabelledLines(sys.stderr, str(job)) as lines, redirect_stderr(lines):
            say("Training.")
            return job, self._scores(job)

    def _scores(self, job: Job) -> list[Score] | str:
        if is_function(self.method):
            return [self._score_function(job.entry)]
        with tempfile.TemporaryDirectory() as scratch:
            folder = job.folder if self.keeps_runs else Path(scratch)
            options = {"task": job.entry.task, "seed": job.entry.seed, **job.settings}
            options |= {"device": self.device, "callback": self.callback}
            try:
                fit(self.method, self.source, out=folder, resume=True, **options)
            except TrainingError as error:
                return str(error)
            name_run(folder, job.entry.method)
            run = task_run(folder)
            assert run is not None
            run = run if self.keeps_runs else replace(run, weights=None)
            kind, scores = self.method if isinstance(self.method, type) else None, []
            for _, temperature in job.plays:
                played = play_trial(run.agent(method=kind, temperature=temperature), self.trial)
                scores.append(run.score(self.trial, played))
            return scores

    def _score_function(self, entry: Entry) -> Score:
        began, policy = time.monotonic(), self.method(entry.task, entry.seed)
        seconds = round(time.monotonic() - began, 1)
        if isinstance(policy, nn.Module):
            if any(policy is last for last in self._last_network):
                say(
                    f"{entry.method} returned the same network as for the run before, so its runs "
                    "are not independent. Make a new network inside the function."
                )
            self._last_network[:] = [policy]
        return Score.of(entry, self.trial, play_trial(policy, self.trial), seconds)


def is_function(method: object) -> bool:
    return callable(method) and not isinstance(method, type)


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are not `None`. Arguments of `fit` that a job decides are refused."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in sorted(given.keys() & _NOT_SETTINGS.keys()):
        raise UsageError(f"Leave out `{name}`. {_NOT_SETTINGS[name]}")
    return given


def checked_seeds(seeds: int | Iterable[int], first: int = 0) -> list[int]:
    """A number of seeds that start at `first`, or the given ones, none of them below `first`."""
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds, 1, MAX_SEEDS)
        return list(range(first, first + seeds))
    given = list(seeds)
    for seed in given:
        check_count("A seed", seed, first, MAX_SEED)
    if not given:
        raise UsageError("There is nothing to run: `seeds` is empty.")
    if len(distinct := list(dict.fromkeys(map(int, given)))) < len(given):
        say(f"A seed is given more than once. Running each of {distinct} once.")
    return distinct


@contextmanager
def claimed(mark: Path, work: str, earlier: Collection[str] = ()) -> Iterator[None]:
    """Hold the folder of the file `mark`, which must be empty or be marked with the same `work`.

    Args:
        earlier: What earlier releases wrote for the same work.
    """
    out, kind = mark.parent, mark.name.lstrip(".")
    if not mark.exists():
        check_free(out)
    with sole_writer(out, f"Another process is running a {kind} in {out}."):
        if (before := marked(mark)) is None:
            write_atomically(mark, work.encode())
        elif before not in (work, *earlier):
            raise UsageError(f"{out} holds a {kind} with {before[:200]}. Choose a new folder.")
        yield


def marked(mark: Path) -> str | None:
    """The work that `claimed` wrote into the file `mark`, if it exists."""
    return mark.read_text("utf-8", "replace") if mark.exists() else None


def run_all(
    runner: Runner, jobs: Sequence[Job], needed: Sequence[str], workers: int | None, ray: str | None
) -> dict[Path, str]:
    """Make each score that has no file yet, and store it as it comes.

    Args:
        needed: The columns that the method reads.

    Returns:
        For each job whose training failed, the reason, by the job's folder.
    """
    total, failures = len(jobs), {}
    jobs = [replace(job, plays=[p for p in job.plays if not p.file.exists()]) for job in jobs]
    jobs = [job for job in jobs if job.plays]
    if done := total - len(jobs):
        say(f"{done} of the {total} runs are finished already.")
    with open_workers(workers, ray if jobs else None) as pool:
        at_once = pool if isinstance(pool, int) else pool.workers
        in_parallel = not isinstance(pool, int) or min(at_once, len(jobs)) > 1
        runner = replace(runner, keeps_runs=not isinstance(pool, Cluster), in_parallel=in_parallel)
        if not runner.keeps_runs:
            say(f"Sending {len(jobs)} run(s) to Ray. Each is reported when it ends.")
        elif not is_function(runner.method):
            # Build each task's data once with all cores, and not in a worker while the others wait.
            for task in dict.fromkeys(job.entry.task for job in jobs):
                states = "hidden_state" in needed
                make_loader(runner.source, task=task, batch_size=1, window=1, hidden_states=states)
        forget_enclosing_scope(runner.method)
        began = time.monotonic()
        with (
            nullcontext() if runner.keeps_runs else sent_by_value(runner.method),
            closing(run_jobs(replace, (runner,), jobs, pool)) as finished,
        ):
            for count, (job, scores) in enumerate(finished, 1):
                if isinstance(scores, str):
                    failures[job.folder] = scores
                    outcome = f"the training in {job.folder} failed. {scores}"
                else:
                    for play, score in zip(job.plays, scores, strict=True):
                        score.write(play.file)
                    outcome = (
                        f"mean return {', '.join(f'{fmean(s.returns):+.1f}' for s in scores)}."
                    )
                rounds, all_rounds = ceil(count / at_once), ceil(len(jobs) / at_once)
                left = (time.monotonic() - began) / rounds * (all_rounds - rounds)
                estimate = f" About {left / 60:.0f} min to go." * (left >= 60)
                say(f"Run {done + count} of {total} ({job}): {outcome}{estimate}")
    return failures
