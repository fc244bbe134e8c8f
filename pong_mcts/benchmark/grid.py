"""`run_benchmark`: one method on every task, with several seeds, and what `tune` shares with it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from inspect import signature
from itertools import product
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.benchmark import BENCHMARK_MARK, MAX_SEEDS
from pong_mcts.benchmark.comparison import Comparison, tabulate
from pong_mcts.benchmark.jobs import Job, Runner, is_function
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import TrainingError, UsageError, check_count
from pong_mcts.migrations import add_run_file
from pong_mcts.run.code import Code, code_of, innermost
from pong_mcts.run.fit import Setup, refuse_names
from pong_mcts.run.run import Run
from pong_mcts.run.scores import (
    AS_TRAINED,
    SCORES,
    Identity,
    Player,
    Trial,
    read_score,
    score_files,
)
from pong_mcts.runtime.files import StrPath, check_free, sole_writer, write_json
from pong_mcts.runtime.progress import say
from pong_mcts.spec import MAX_NOOPS, MAX_SEED, MAX_STEPS, RUN_FILE
from pong_mcts.train.method import Method
from pong_mcts.train.methods import builtin_name

Trainer: TypeAlias = Callable[[str, int], AnyPolicy]
_MAX_VALUE = 60  # Characters. A partial's longer argument is named by its type and a hash.
# Arguments of `fit` that differ from run to run, or that would make the runs depend on each other.
_NOT_SETTINGS = {
    "seed": "Each run has its own seed: give `seeds`.",
    "task": "Give the task as the second argument.",
    "config": "The task chooses the data.",
    "resume": "The same call always goes on from what was finished.",
    "network": "Every run would go on training the same network. Make a new one in the `network` "
    "of a subclass of `Method`.",
}
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class Folder:
    """The runs that a benchmark or a tuning has so far, which decide how a new call goes on.

    Attributes:
        runs: Those that hold a result, which is a score or weights to go on from.
    """

    def __init__(self, mark: Path, code: Code, overwrite: bool) -> None:
        self._mark, self._code, self._overwrite = mark, code, overwrite
        self.runs: list[Run] = []

    @contextmanager
    def claim(self, parent: Path) -> Iterator[Self]:
        """Hold the folder, which must be empty unless it has the mark. Its runs are in `parent`."""
        out = self._mark.parent
        if not self._mark.exists():
            check_free(out)
        with sole_writer(out, f"Another process is running a {self._mark.name[1:]} in {out}."):
            self._mark.touch()
            for folder in sorted(parent.glob("[!.]*")):
                add_run_file(folder, read_score, write_json)
                has_result = score_files(folder / SCORES) or any(folder.glob("*.safetensors"))
                if (run := Run.find(folder)) and has_result:
                    self.runs.append(run)
            yield self

    def continued(self, job: Job, seeds: Sequence[Run]) -> Job:
        """`job`, made to go on from its own run, or else from the other `seeds` of its method."""
        own = [run for run in self.runs if run.folder == job.folder]
        found = self.matching(own or seeds, lambda run: self._differences(run, job))
        job = replace(job, replaces=not (own and found) and (job.folder / RUN_FILE).exists())
        if found is None:
            return job
        stored = found.identity.settings
        return replace(job, name=found.name, stored=stored if stored["task"] == job.task else None)

    def matching(self, runs: Sequence[Run], differences: Callable[[Run], str]) -> Run | None:
        """The first of `runs` without differences. If all have some, only `overwrite` goes on."""
        found = next((run for run in runs if not differences(run)), None)
        if runs and not (found or self._overwrite):
            raise UsageError(
                f"{self._mark.parent} holds a {self._mark.name[1:]} with method={runs[0].name!r}, "
                f"and {runs[0].folder} was made with {differences(runs[0])}. To train again in its "
                "place, pass `overwrite=True` (--overwrite). To keep it, choose a new folder."
            )
        return found

    def adopt_code(self) -> None:
        """Call this once no job was refused. See `Run.adopt`."""
        for run in () if self._overwrite else self.runs:
            run.adopt(self._code)

    def _differences(self, run: Run, job: Job) -> str:
        """How `run` differs from what `job` asks for, apart from the seed and the task."""
        settings, label = run.identity.settings, str(run.record.get("label"))
        is_same_task = settings.get("task") == job.task
        ignored = ["seed"] if is_same_task else ["seed", "task", "task_hash"]
        if odd := run.as_asked.differences(Identity(dict(job.asked), self._code), ignored):
            return odd
        if self._overwrite and self._code.hashes and run.identity.code.hashes is None:
            return "unknown code"
        if (job.name or "method" not in settings) and run.name != (job.name or job.label):
            return "that name"
        # A setting that the job leaves out takes the stored value, unless it is to be overwritten.
        # Another task's settings may have been adapted to its data, so they are not taken either.
        needs_defaults = self._overwrite or not is_same_task
        needs_defaults |= bool(job.settings.get("tuned")) and "tuned" not in label.split()
        if needs_defaults and "method" in settings and job.label not in (label, run.name):
            return f"the settings of {label!r}"
        return ""


def without_name_clashes(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Refuse a keyword that may be meant for `function`, or for a setting of its `method`."""
    own = signature(function).parameters.keys() - {"settings"}

    @wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        method = arguments[0] if arguments else keywords.get("method")
        if isinstance(method, type) and issubclass(method, Method):
            refuse_names(method, own & keywords.keys())
        return function(*arguments, **keywords)

    return checked


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, in which `None` is a value. What a job decides for `fit` is refused."""
    for name, reason in _NOT_SETTINGS.items():
        if settings.get(name) is not None:
            raise UsageError(f"Leave out `{name}`. {reason}")
    return {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}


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
            function is called, and a module that it returns is kept. To play more games, the
            function is called again unless its policy is a module that can be rebuilt.
        tasks: The tasks' names. If left out, every task that has the columns the method needs.
        seeds: A number of training seeds, which start at 0, or a list of seeds.
        name: The row's name in tables. If left out, the method's name and its changed settings.
        tuned: For one of our methods, use the settings that `tune` chose on each task.
        without_search: For a method that searches, such as `muzero`, score its prior policy.
        source: A folder or a Hub id that holds the release, so that it need not be built.
        protocol, episodes, max_steps: The games that each policy is scored on.
        device: Where a method trains, and where your own method's or function's policy plays. Our
            own policies play on the CPU. With `cuda`, local workers take the GPUs in turn, and
            each job on Ray asks for one. It is the current device throughout a job.
        workers: Runs at a time. If left out, one for a function, and else one a core, up to 4,
            or one a GPU if that is more.
        ray: A Ray cluster's address, or `local`.
        overwrite: Delete and train again each run that was made by other code or settings.
        settings: Passed to `fit`, such as `steps`, `lr`, `init` or `eval_every`. A `callback` is
            called in the process that trains.
    """
    out, trial = Path(out).expanduser(), Trial(protocol, episodes, 0, max_steps).checked()
    if not (name is None or isinstance(name, str)) or (name and name.isspace()):
        raise UsageError(f"`name` must be some text, got {name!r:.80}.")
    settings = checked_settings(settings | {"tuned": tuned})
    tasks = [tasks] if isinstance(tasks, str) else tasks
    chosen = None if tasks is None else [*dict.fromkeys(tasks)]
    if chosen == []:
        raise UsageError("There is nothing to run: `tasks` is empty.")
    if without_search and isinstance(method, str) and method != "muzero":
        raise UsageError(f"{method} does not search. Leave out `without_search`.")
    players = (Player(simulations=0) if without_search else AS_TRAINED,)
    callback, seeds = settings.pop("callback", None), checked_seeds(seeds)
    code = code_of(method, settings=settings | {"init": None})  # It has a hash of its own.
    with code.running():
        if is_function(method):
            unused = {"source": source, "callback": callback, "tuned": tuned or None}
            _check_function(method, settings | unused)
            workers = 1 if workers is None and ray is None else workers
            by_task = [_function_job(method, task) for task in chosen or TASKS]
        else:
            by_task = _method_jobs(method, settings, chosen)
        with Folder(out / BENCHMARK_MARK, code, overwrite).claim(out) as folder:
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
