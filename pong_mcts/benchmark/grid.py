"""`run_benchmark`: one method on every task, with several seeds."""

from collections.abc import Callable, Iterable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, TypeAlias

from pong_mcts.agents.own import AnyPolicy
from pong_mcts.benchmark.compare import Comparison, tabulate
from pong_mcts.benchmark.jobs import (
    Job,
    Play,
    Runner,
    checked_seeds,
    checked_settings,
    claimed,
    is_function,
    marked,
    run_all,
)
from pong_mcts.benchmark.names import name_of
from pong_mcts.benchmark.runs import note_unlike_seeds, task_run
from pong_mcts.benchmark.scores import SCORES, Entry, Score, Trial, read_score, score_files
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import DataError, TrainingError, UsageError, differences
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS
from pong_mcts.train.method import Method
from pong_mcts.train.methods import builtin_name
from pong_mcts.train.run import as_json
from pong_mcts.train.setup import Setup

Trainer: TypeAlias = Callable[[str, int], AnyPolicy]
_MARK = ".benchmark"


def run_benchmark(
    method: str | type[Method] | Trainer,
    tasks: Iterable[str] | str | None = None,
    seeds: int | Iterable[int] = 3,
    *,
    out: StrPath,
    name: str | None = None,
    tuned: bool | None = None,
    source: StrPath | None = None,
    protocol: str = "sticky",
    episodes: int = MAX_NOOPS,
    max_steps: int = MAX_STEPS,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Comparison:
    """Train and score `method` on each task with each seed. `compare` takes the folder `out`.

    After an interruption, the same call goes on from what was finished.

    Args:
        method: One of ours by name, a subclass of `Method`, or a function `(task, seed)` that
            returns anything that `evaluate` takes.
        tasks: The tasks' names. If left out, every task that has the columns the method needs.
        seeds: A number of training seeds, which start at 0, or a list of seeds.
        name: The row's name in tables. If left out, the method's name and its changed settings.
        tuned: For one of our methods, use the settings that `tune` chose on each task.
        source: A folder or a Hub id that holds the release, so that it need not be built.
        protocol, episodes, max_steps: The games that each policy is scored on.
        workers: Runs at a time. If left out, one for a function, and else one a core, up to 4.
        ray: A Ray cluster's address, or `local`. Only the scores come back from it.
        device, settings: Passed to `fit`, such as `steps`, `lr`, `init` or `eval_every`. A
            `callback` is called in the process that trains.
    """
    out, trial = Path(out).expanduser(), Trial(protocol, episodes, 0, max_steps).checked()
    if not (name is None or isinstance(name, str)) or (name and name.isspace()):
        raise UsageError(f"`name` must be some text, got {name!r:.80}.")
    settings = checked_settings(settings | {"tuned": tuned})
    chosen = None if tasks is None else [tasks] if isinstance(tasks, str) else [*tasks]
    if chosen == []:
        raise UsageError("There is nothing to run: `tasks` is empty.")
    needed: tuple[str, ...] = ()
    start, own_settings = "", {}
    if is_function(method):
        _check_function(
            method, settings | {"source": source, "device": device, "tuned": tuned or None}
        )
        own_name = name_of(method)
        if isinstance(method, partial) and not name and marked(out / _MARK) == "method='partial'":
            name = "partial"  # What release 0.3.0 called every partial.
            say(f"{out} does not record its partial's arguments. Going on as if it is {own_name}.")
        workers = 1 if workers is None and ray is None else workers
    else:
        chosen, setup = _set_up(method, settings, chosen)
        own_name, needed, start = setup.label, setup.method.needs(), setup.start
        if not _is_ours(method):  # A setting that is `None` may be filled in from the data.
            own_settings = {
                k: v for k, v in as_json(setup.method.record()).items() if v is not None
            }
    runner = Runner(method, trial, source, device, settings.pop("callback", None))
    name = name or own_name
    hashes = {task: find_task(task, needed, f"The method {name}").hash for task in chosen or TASKS}
    jobs = []
    for seed in checked_seeds(seeds):
        for task, task_hash in hashes.items():
            entry = Entry(method=name, task=task, task_hash=task_hash, seed=seed)
            folder = out / f"{task}-{seed}"
            jobs.append(Job(entry, folder, settings, [Play(trial.file(folder))]))

    earlier = [f"method={name!r}"] if is_function(method) else []
    work = f"method={own_name!r}" + f", from the weights {start[:16]}" * bool(start)
    with claimed(out / _MARK, work, earlier):
        for job in jobs:
            if (run := task_run(job.folder)) and (odd := run.differences(own_settings)):
                say(
                    f"{job.folder} was trained with {odd}, which {own_name} does not have now. "
                    "Its score is used as it is. To train again, choose a new folder."
                )
            if trial in _stored(job):
                job.plays.clear()
            elif (path := trial.file(job.folder)).exists():
                raise DataError(f"{path} holds other games than its name says. Rename it.")
        if failures := run_all(runner, jobs, needed, workers, ray):
            folder, reason = next(iter(failures.items()))
            raise TrainingError(f"{len(failures)} of the runs failed, as in {folder}. {reason}")
        note_unlike_seeds(filter(None, (task_run(job.folder) for job in jobs)))
        return tabulate([_stored(job)[trial] for job in jobs])


def _is_ours(method: Any) -> bool:
    return isinstance(method, str) or builtin_name(method) is not None


def _set_up(
    method: Any, settings: dict[str, Any], tasks: list[str] | None
) -> tuple[list[str], Setup]:
    """The tasks to run, and the method on the first. Settings are checked for every task."""
    if tasks is None:
        untuned = settings | {"tuned": None} if _is_ours(method) else settings
        needed = {*Setup.of(method, untuned).method.needs()}
        tasks = [task for task in TASKS if needed <= {*TASKS[task].columns}] or [*TASKS]
    setups = [Setup.of(method, settings, task) for task in tasks]
    return tasks, setups[0]


def _check_function(function: Any, options: dict[str, Any]) -> None:
    if odd := next((key for key, value in options.items() if value is not None), None):
        raise UsageError(
            f"A function is called with only a task and a seed. Leave out `{odd}`, or bind it with "
            "`functools.partial`."
        )
    if isinstance(inner := getattr(function, "func", None), type) and issubclass(inner, Method):
        raise UsageError("Give the `Method` class itself, and its settings as keywords.")
    try:
        signature(function).bind("task", 0)
        if isinstance(function, partial):
            bound = signature(function.func).bind_partial(*function.args).arguments
            if fixed := {"task", "seed"} & {*bound, *function.keywords}:
                raise TypeError(f"its `{min(fixed)}` is bound already")
    except TypeError as error:
        raise UsageError(
            f"{name_of(function)} must take each run's task and seed as two arguments ({error})."
        ) from None
    except ValueError:  # Python cannot tell the signature of some compiled functions.
        pass


def _stored(job: Job) -> dict[Trial, Score]:
    """The scores in the job's folder. They must all be its own."""
    scores, run = {}, task_run(job.folder)
    for path in score_files(job.folder / SCORES):
        score = run.checked(read_score(path), path) if run else read_score(path)
        if odd := differences(dict(score), dict(job.entry)):
            raise UsageError(f"{job.folder} holds a benchmark with {odd}. Choose a new folder.")
        scores[score.trial] = score
    return scores
