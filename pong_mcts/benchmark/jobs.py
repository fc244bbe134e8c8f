"""The one runner of jobs: it trains runs and scores them, here, on local workers or on Ray."""

import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil
from os import PathLike, fspath
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn

from pong_mcts.batching.loader import make_loader
from pong_mcts.benchmark.modules import keep_module, kept_module
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import DataError, PongError, TrainingError, UsageError, summary
from pong_mcts.nets.modules import as_current, pick_device
from pong_mcts.run.code import Code, innermost
from pong_mcts.run.fit import Setup, train_run, unaliased
from pong_mcts.run.load import open_agent
from pong_mcts.run.run import Run
from pong_mcts.run.scores import AS_TRAINED, Identity, Player, Score, Trial, score_file
from pong_mcts.runtime.files import (
    StrPath,
    delete_unless_open,
    move,
    staged_folder,
    write_atomically,
)
from pong_mcts.runtime.libraries import import_root
from pong_mcts.runtime.processes import Cluster, default_workers, pack, run_jobs, worker_number
from pong_mcts.runtime.progress import say, without_bars
from pong_mcts.runtime.ray_cluster import LOCAL, open_workers
from pong_mcts.runtime.torch_state import restoring_random_state, seed_everything
from pong_mcts.spec import RUN_FILE
from pong_mcts.train.methods import builtin_name

# Errors that point to a mistake in the code or to the machine, and not to the numbers in training.
_IN_THE_CODE = AttributeError, ImportError, KeyError, NameError, NotImplementedError, TypeError
_MISTAKES = *_IN_THE_CODE, DataError, MemoryError, OSError


@dataclass(frozen=True)
class Job:
    """One run to train in `folder`, and the players to score it with.

    Attributes:
        label: The method's name, followed by the settings that differ from its defaults.
        name: Its name in tables, if that is not the label.
        settings: The arguments of `fit`.
        asked: The part of the run's identity that the caller has given, apart from the code.
        stored: The settings of another seed of the same method, which take the place of defaults.
        facts: Further entries of `run.json`.
        columns: Those that the method reads.
        replaces: Whether the run in `folder` must be deleted first.
        files: For a worker on another machine: those of the finished run in `folder`, by name.
    """

    folder: Path
    label: str
    task: str | None
    seed: int
    name: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    players: tuple[Player, ...] = (AS_TRAINED,)
    asked: Mapping[str, Any] = field(default_factory=dict)
    stored: Mapping[str, Any] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    replaces: bool = False
    files: Mapping[str, bytes] | None = None

    @classmethod
    def of(
        cls, folder: Path, setup: Setup, settings: Mapping[str, Any], task: str, seed: int
    ) -> "Job":
        """The job of a method that `setup` has made from `settings`."""
        columns, record = setup.method.needs(), setup.method.record()
        given = unaliased(settings, type(setup.method))
        asked = {name: record[name] for name in given if name in record}
        asked |= {"method": record.get("method", setup.name), "task": task, "seed": seed}
        asked["task_hash"] = find_task(task, columns, f"The method {setup.name}").hash
        asked.setdefault("init", setup.start or record.get("init"))
        return cls(folder, setup.label, task, seed, None, settings, asked=asked, columns=columns)

    def __str__(self) -> str:
        return f"{self.name or self.label} on {self.task or 'its data'}, seed {self.seed}"


class Outcome(NamedTuple):
    """A job's score for each of its players, or the reason why its training failed.

    Attributes:
        files: From a worker on another machine: those that it has added to the run.
    """

    job: Job
    scores: list[Score]
    error: Exception | None = None
    files: Mapping[str, bytes] = {}

    @property
    def reason(self) -> str | None:
        """The error, as text."""
        if self.error is None:
            return None
        return str(self.error) if isinstance(self.error, TrainingError) else summary(self.error)


@dataclass(frozen=True)
class Runner:
    """Trains and scores the jobs of one method. It is sent to each worker.

    Attributes:
        method: What `fit` takes, or a function `(task, seed)` that returns a policy.
        code: The method's, hashed by the caller. A worker's copy may differ in what runs change.
        callback: For `fit`. It travels here because a `Job` must be plain data.
        expects_divergence: Whether any error that divergence may have raised ends only its job.
        in_parallel: Whether other workers write to the same terminal.
    """

    method: Any
    code: Code
    trial: Trial
    source: StrPath | None = None
    device: str | None = None
    callback: Callable[..., object] | None = None
    expects_divergence: bool = False
    in_parallel: bool = False
    _last_network: list[nn.Module] = field(default_factory=list)

    def run_all(self, jobs: Sequence[Job], workers: int | None, ray: str | None) -> list[Outcome]:
        """Make and store each score that is not stored yet. The outcomes are in the jobs' order."""
        outcomes = {job.folder: found for job in jobs if (found := self._stored(job))}
        waiting = [job for job in jobs if job.folder not in outcomes]
        if outcomes:
            say(f"{len(outcomes)} of the {len(jobs)} runs are finished already.")
        kind, _, index = str(self.device or "cpu").partition(":")
        needs_gpu = kind not in ("cpu", "mps")
        if ray is not None and needs_gpu and index not in ("", "0"):
            raise UsageError(f"Ray chooses each job's GPU. Give the device as `{kind}`.")
        if waiting and self.device is not None and ray in (None, LOCAL):
            pick_device(self.device)  # Refuses it before any data is built.
        if workers is None and ray is None:
            workers = max(default_workers(), _device_count(self.device))
        with open_workers(workers, ray if waiting else None, needs_gpu) as pool:
            at_once, is_local = (pool, True) if isinstance(pool, int) else (pool.workers, False)
            in_parallel = not is_local or min(at_once, len(waiting)) > 1
            runner = replace(self, in_parallel=in_parallel)
            if not is_local:
                say(f"Sending {len(waiting)} run(s) to Ray. Each is reported when it ends.")
                waiting = [*map(_with_files, waiting)]
            elif in_parallel and not is_function(self.method):
                self._build_data(waiting)
            began = time.monotonic()
            with (
                portable(self.method, by_value=isinstance(pool, Cluster)),
                closing(run_jobs(Runner._in_worker, (runner,), waiting, pool)) as finished,
            ):
                for count, outcome in enumerate(finished, 1):
                    outcomes[outcome.job.folder] = outcome._replace(files={})
                    _store_files(outcome)
                    rounds, all_rounds = ceil(count / at_once), ceil(len(waiting) / at_once)
                    left = (time.monotonic() - began) / rounds * (all_rounds - rounds)
                    estimate = f" About {left / 60:.0f} min to go." * (left >= 60)
                    say(f"Run {len(outcomes)} of {len(jobs)} {_in_words(outcome)}{estimate}")
        return [outcomes[job.folder] for job in jobs]

    def _in_worker(self) -> "Runner":
        """Local workers take the devices of one kind in turn."""
        number, count = worker_number(), _device_count(self.device)
        if number is None or count < 2:
            return self
        return replace(self, device=f"{self.device}:{number % count}")

    def __call__(self, job: Job) -> Outcome:
        # A user's code may say `cuda`, in training and in play, whichever GPU this worker has.
        device = as_current(pick_device(self.device or "cpu"))
        with device, without_bars() if self.in_parallel else nullcontext():
            if job.files is None:
                if job.replaces:
                    _delete_run(job.folder)
                return self._attempt(job, job.folder)
            with tempfile.TemporaryDirectory() as scratch:
                _write_files(Path(scratch), job.files)
                outcome = self._attempt(job, Path(scratch))
                added = {k: v for k, v in _read_files(Path(scratch)).items() if k not in job.files}
            return outcome._replace(job=replace(job, files=None), files=added)

    def _attempt(self, job: Job, folder: Path) -> Outcome:
        try:
            return Outcome(job, self._scores(job, folder))
        except TrainingError as error:
            return Outcome(job, [], TrainingError(str(error)))
        except Exception as error:
            if not (self.expects_divergence and _may_be_divergence(error, folder)):
                raise
            say(traceback.format_exc())  # It may still be a bug.
            traceback.clear_frames(error.__traceback__)  # They hold the network and its data.
            # Not every error can be sent to another process.
            return Outcome(job, [], TrainingError(summary(error)) if self.in_parallel else error)

    def _scores(self, job: Job, folder: Path) -> list[Score]:
        """Train the run in `folder` unless it has finished, and score it."""
        run = Run.find(folder)
        if run is None or run.results is None:
            run = self._train(job, folder)
        elif not run.can_play:
            run.policy = self._kept_policy(run)
            if run.policy is None:
                return self._scores_beside(job, run)
        kind = self.method if isinstance(self.method, type) else None
        # Our own networks have fast paths on the CPU, where they also repeat their games exactly.
        is_ours = isinstance(self.method, str) or (kind and builtin_name(kind))
        device = None if is_ours else self.device
        return [run.score(self.trial, player, kind, device=device) for player in job.players]

    def _scores_beside(self, job: Job, run: Run) -> list[Score]:
        """Score a finished run that cannot play, by training it again in a scratch folder."""
        with tempfile.TemporaryDirectory() as scratch:
            scores = self._scores(job, Path(scratch))
        for score, player in zip(scores, job.players, strict=True):
            if not (path := score_file(run.folder, self.trial, player)).exists():
                is_same = score.player.weights == run.weights
                score.model_copy(update={} if is_same else {"player": player}).write(path)
        return scores

    def _kept_policy(self, run: Run) -> Any:
        """What the function returned for `run`: a module, or a named policy that is unchanged."""
        with suppress(KeyError, PongError):
            named = run.results or {}
            if (agent := open_agent(named["policy"])).sha256 == named["weights"]:
                return agent
        return kept_module(run.folder, self.method)

    def _train(self, job: Job, folder: Path) -> Run:
        say(f"Training {job}.")
        if is_function(self.method):
            return self._call_function(job, folder)
        callback = partial(_report, self.callback) if callable(self.callback) else self.callback
        settings = {**job.settings, "seed": job.seed, "callback": callback}
        known: dict[str, Any] = {"code": self.code, "stored": job.stored, **job.facts}
        known |= {"name": job.name} if job.name else {}
        options: dict[str, Any] = {"task": job.task, "device": self.device, "resume": True}
        train_run(
            self.method, self.source, folder, settings, is_one_of_many=True, **options, **known
        )
        return Run.open(folder)

    def _call_function(self, job: Job, folder: Path) -> Run:
        identity = Identity({**job.asked, "seed": job.seed}, self.code)
        with Run.start(folder, identity, True, label=job.label, name=job.name or job.label) as run:
            with restoring_random_state():
                seed_everything(job.seed)
                torch.cuda.manual_seed_all(job.seed)
                policy = self.method(job.task, job.seed)
            run.policy, results = open_agent(policy), {}
            if isinstance(policy, str | PathLike):  # It can play again without being trained again.
                results = {"policy": fspath(policy), "weights": run.policy.sha256}
            elif isinstance(policy, nn.Module) and keep_module(folder, policy, self.method):
                results = {"module": type(policy).__name__}
            run.finish(results)
        if isinstance(policy, nn.Module):
            if any(policy is last for last in self._last_network):
                say(
                    f"{job.label} returned the same network as for the run before, so its runs "
                    "are not independent. Make a new network inside the function."
                )
            self._last_network[:] = [policy]
        return run

    def _stored(self, job: Job) -> Outcome | None:
        if job.replaces or not (run := Run.find(job.folder)):
            return None
        scores = [*filter(None, (run.stored_score(self.trial, player) for player in job.players))]
        return Outcome(job, scores) if len(scores) == len(job.players) else None

    def _build_data(self, jobs: Sequence[Job]) -> None:
        """Build each task's data once with all cores, and not in a worker while the others wait."""
        for task, states in dict.fromkeys((j.task, "hidden_state" in j.columns) for j in jobs):
            make_loader(self.source, task=task, batch_size=1, window=1, hidden_states=states)


def _device_count(name: str | None) -> int:
    """The number of devices that `name` may stand for. One with an index stands for that one."""
    return getattr(getattr(torch, str(name), None), "device_count", lambda: 1)()


def _in_words(outcome: Outcome) -> str:
    if outcome.error:
        return f"({outcome.job}): the training in {outcome.job.folder} failed. {outcome.reason}"
    means = ", ".join(f"{fmean(score.returns):+.1f}" for score in outcome.scores)
    return f"({outcome.job}): mean return {means}."


def _may_be_divergence(error: Exception, folder: Path) -> bool:
    """Whether `error` is about numbers, or came only after the run in `folder` had made updates.

    Libraries raise all kinds of errors on meeting a NaN or an overflow.
    """
    if any(frame.f_code is _report.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
        return False
    if isinstance(error, OverflowError | FloatingPointError):
        return True
    if re.search(r"\b(nan|inf|overflow)\b", str(error), re.IGNORECASE):
        return True
    run = Run.find(folder)
    return run is not None and run.has_trained and not isinstance(error, _MISTAKES)


def _report(callback: Callable[..., object], step: int, numbers: dict[str, float]) -> None:
    """Call the user's callback. An error that passes through here is not the training's."""
    callback(step, numbers)


def _read_files(folder: Path) -> dict[str, bytes]:
    files = filter(Path.is_file, folder.rglob("[!.]*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        write_atomically(folder / name, data)


def _with_files(job: Job) -> Job:
    """`job`, for another machine. An unfinished run starts again there."""
    run = None if job.replaces else Run.find(job.folder)
    return replace(job, files=_read_files(job.folder) if run and run.results is not None else {})


def _store_files(outcome: Outcome) -> None:
    folder = outcome.job.folder
    if RUN_FILE not in outcome.files:
        _write_files(folder, outcome.files)
    elif not outcome.error:
        _delete_run(folder)
        with staged_folder(folder) as scratch:
            _write_files(scratch, outcome.files)


def _delete_run(folder: Path) -> None:
    """It is renamed first, so that a kill never leaves a part of it."""
    if (folder / RUN_FILE).exists():
        delete_unless_open(aside := folder.with_name(f".{folder.name}.partial"))
        move(folder, aside)
        delete_unless_open(aside)


def is_function(method: object) -> bool:
    return callable(method) and not isinstance(method, type)


@contextmanager
def portable(method: object, by_value: bool) -> Iterator[None]:
    """Inside the block, `method` can be pickled for a worker.

    Args:
        by_value: Put in the code of its module and of those from the same folder, for machines
            that lack the user's files. If that cannot be pickled, they must be able to import it.
    """
    # pydantic holds the local variables around a class, which may be large or be open files.
    for kind in getattr(method, "__mro__", ()):
        if vars(kind).get("__pydantic_parent_namespace__") and kind.__pydantic_complete__:
            kind.__pydantic_parent_namespace__ = None
    root = by_value and import_root(sys.modules.get(getattr(innermost(method), "__module__", "")))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if root and import_root(module) == root and name == module.__name__
        if name not in registered
    ]

    def unregister() -> None:
        while modules:
            cloudpickle.unregister_pickle_by_value(modules.pop())

    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        try:
            pack(method if modules else None)
        except UsageError:
            unregister()
        yield
    finally:
        unregister()
