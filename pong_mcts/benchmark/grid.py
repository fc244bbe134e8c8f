"""`run_benchmark`: one method on every task, with several seeds."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from inspect import signature
from itertools import product
from numbers import Number
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.benchmark.comparison import Comparison, tabulate
from pong_mcts.benchmark.jobs import (
    BENCHMARK_MARK,
    Folder,
    Job,
    Runner,
    checked_seeds,
    checked_settings,
    is_function,
    without_name_clashes,
)
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import TrainingError, UsageError
from pong_mcts.run.code import code_of, innermost
from pong_mcts.run.fit import Setup
from pong_mcts.run.scores import AS_TRAINED, Player, Trial
from pong_mcts.runtime.files import StrPath
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS
from pong_mcts.train.method import Method
from pong_mcts.train.methods import builtin_name

Trainer: TypeAlias = Callable[[str, int], AnyPolicy]
_MAX_VALUE = 60  # Characters. A partial's longer argument is named by its type and a hash.


@without_name_clashes
def run_benchmark(
    method: str | type[Method] | Trainer,
    tasks: Iterable[str] | str | None = None,
    seeds: int | Iterable[int] = 3,
    *,
    out: StrPath,
    name: str | None = None,
    tuned: bool | None = None,
    without_search: bool = False,
    source: StrPath | None = None,
    protocol: str = "sticky",
    episodes: int = MAX_NOOPS,
    max_steps: int = MAX_STEPS,
    device: str | None = None,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Comparison:
    """Train and score `method` on each task with each seed. `compare` takes the folder `out`.

    A later call does only what is missing, such as another seed or more games, and it takes the
    stored runs' settings. It is refused if your code, or a setting that you give, has changed.

    Args:
        method: One of ours by name, a subclass of `Method`, or a function `(task, seed)` that
            returns anything that `evaluate` takes. Python, NumPy and torch are seeded before a
            function is called, and a module that it returns is kept.
        tasks: The tasks' names. If left out, every task that has the columns the method needs.
        seeds: A number of training seeds, which start at 0, or a list of seeds.
        name: The row's name in tables. If left out, the method's name and its changed settings.
        tuned: For one of our methods, use the settings that `tune` chose on each task.
        without_search: For a method that searches, such as `muzero`, score its prior policy.
        source: A folder or a Hub id that holds the release, so that it need not be built.
        protocol, episodes, max_steps: The games that each policy is scored on.
        workers: Runs at a time. If left out, one for a function, and else one a core, up to 4.
        ray: A Ray cluster's address, or `local`.
        overwrite: Delete and train again each run that was made by other code or settings.
        device, settings: Passed to `fit`, such as `steps`, `lr`, `init` or `eval_every`. A
            `callback` is called in the process that trains.
    """
    out, trial = Path(out).expanduser(), Trial(protocol, episodes, 0, max_steps).checked()
    if not (name is None or isinstance(name, str)) or (name and name.isspace()):
        raise UsageError(f"`name` must be some text, got {name!r:.80}.")
    settings = checked_settings(settings | {"tuned": tuned})
    chosen = (
        None if tasks is None else [tasks] if isinstance(tasks, str) else [*dict.fromkeys(tasks)]
    )
    if chosen == []:
        raise UsageError("There is nothing to run: `tasks` is empty.")
    if without_search and isinstance(method, str) and method != "muzero":
        raise UsageError(f"{method} does not search. Leave out `without_search`.")
    players = (Player(simulations=0) if without_search else AS_TRAINED,)
    callback, code, seeds = settings.pop("callback", None), code_of(method), checked_seeds(seeds)
    with code.running():
        if is_function(method):
            unused = {"source": source, "device": device, "callback": callback}
            _check_function(method, settings | unused | {"tuned": tuned or None})
            workers = 1 if workers is None and ray is None else workers
            by_task = [_function_job(method, task) for task in chosen or TASKS]
        else:
            by_task = _method_jobs(method, settings, chosen)
        with Folder.claim(out / BENCHMARK_MARK, out, code, overwrite) as folder:
            jobs = []
            for seed, job in product(seeds, by_task):
                job = replace(job, folder=out / f"{job.task}-{seed}", seed=seed, name=name or None)
                on_task = [r for r in folder.runs if r.identity.settings.get("task") == job.task]
                jobs.append(folder.continued(replace(job, players=players), on_task or folder.runs))
            folder.adopt_code()
            runner = Runner(method, code, trial, source, device, callback)
            outcomes = runner.run_all(jobs, workers, ray)
    if failed := [outcome for outcome in outcomes if outcome.error]:
        raise TrainingError(
            f"{len(failed)} of the runs failed, as in {failed[0].job.folder}. {failed[0].reason}"
        )
    return tabulate([o.scores[0].model_copy(update={"folder": o.job.folder}) for o in outcomes])


def _method_jobs(method: Any, settings: dict[str, Any], tasks: list[str] | None) -> list[Job]:
    """A job on each of `tasks`, or else on each task that has the columns that the method needs."""
    if tasks is None:
        is_ours = isinstance(method, str) or builtin_name(method) is not None
        untuned = settings | {"tuned": None} if is_ours else settings
        needed = {*Setup.of(method, untuned).method.needs()}
        tasks = [task for task in TASKS if needed <= {*TASKS[task].columns}] or [*TASKS]
    return [Job.of(Path(), Setup.of(method, settings, task), settings, task, 0) for task in tasks]


def _function_job(function: Any, task: str) -> Job:
    asked = {"method": _label(innermost(function)), "task": task, "task_hash": find_task(task).hash}
    return Job(Path(), _label(function), task, 0, asked=asked)


def _label(function: Any) -> str:
    """A function's own name. A `functools.partial` adds its arguments, as in `train lr=0.1`."""
    if not isinstance(function, partial):
        return str(getattr(function, "__name__", type(function).__name__))

    def shown(value: Any) -> str:
        text = str(getattr(value, "__name__", value)) if callable(value) else str(value)
        parts = value if isinstance(value, list | tuple) else [value]
        is_plain = all(isinstance(part, Number | str | PathLike | None) for part in parts)
        if len(text) <= _MAX_VALUE and (is_plain or hasattr(value, "__name__")):
            return f"[{','.join(map(str, parts))}]" if parts is value else text
        # Its text may hold an address, or a set in this process's order.
        return f"{type(value).__name__}#{code_of([value]).key}"

    keywords = (f"{name}={shown(value)}" for name, value in sorted(function.keywords.items()))
    own = getattr(function, "__name__", None) or _label(function.func)
    return " ".join([own, *map(shown, function.args), *keywords])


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
            f"{_label(function)} must take each run's task and seed as two arguments ({error})."
        ) from None
    except ValueError:  # Python cannot tell the signature of some compiled functions.
        pass


def describe_tasks() -> dict[str, dict[str, Any]]:
    """Each task's size and returns, from the bundled game logs. No data is built."""
    described = {}
    for name, task in TASKS.items():
        logs = [log for part in task.logs.values() for log in part]
        described[name] = {
            "asks": task.asks,
            "games": len(logs),
            "steps": sum(map(len, logs)),
            "mean_return": fmean(log.score for log in logs),
            "best_return": max(log.score for log in logs),
            "columns": list(task.columns),
            "hash": task.hash,
        }
    return described
