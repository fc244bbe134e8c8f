"""`run_benchmark`: one method on every task, with several seeds."""

import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from pong_mcts.agents.load import AnyPolicy
from pong_mcts.batching.loader import make_loader
from pong_mcts.benchmark.compare import Comparison, tabulate
from pong_mcts.benchmark.runs import play_trial
from pong_mcts.benchmark.scores import Entry, Score, Trial, read_score
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import UsageError, check_count, differences
from pong_mcts.game.play import draw_starts
from pong_mcts.runtime.files import StrPath, check_free, sole_writer, write_atomically
from pong_mcts.runtime.processes import Cluster, run_jobs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.spec import MAX_NOOPS, MAX_SEED, MAX_STEPS
from pong_mcts.train.fit import fit, method_of
from pong_mcts.train.method import Method

Trainer: TypeAlias = Callable[[str, int], AnyPolicy]
_MARK = ".benchmark"
_MAX_SEEDS = 100


def run_benchmark(
    method: str | type[Method] | Trainer,
    tasks: Iterable[str] | str | None = None,
    seeds: int | Iterable[int] = 3,
    *,
    out: StrPath,
    name: str | None = None,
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
        tasks: Their names. If left out, all that offer the columns which the method needs.
        seeds: How many, from 0; or which.
        name: For the table. If left out, the method's own.
        source: A folder or a Hub id that holds the release, so that it need not be built.
        protocol, episodes, max_steps: The games that each policy is scored on.
        workers: Runs at a time. If left out, one for a function, and else as for `build`.
        ray: A Ray cluster's address, or `local`. Only the scores come back from it.
        device, settings: For `fit`, such as `steps` or `lr`.
    """
    out, trial = Path(out).expanduser(), Trial(protocol, episodes, 0, max_steps)
    draw_starts(episodes, protocol, 0, "evaluate")  # Refuses them now, not after the training.
    check_count("max_steps", max_steps, 1, MAX_STEPS)
    needed: tuple[str, ...] = ()
    if is_function := callable(method) and not isinstance(method, type):
        given = {"source": source, "device": device} | settings
        if odd := next((key for key, value in given.items() if value is not None), None):
            raise UsageError(f"A function makes its own choices. Leave out `{odd}`.")
        label = true_name = name or getattr(method, "__name__", type(method).__name__)
        workers = 1 if workers is None and ray is None else workers
    else:
        own_name, configured = method_of(method, settings)
        true_name, needed = configured.label(own_name), configured.needs()
        label = name or true_name
    suited = [task for task in TASKS if {*needed} <= {*TASKS[task].columns}]
    names = suited or [*TASKS] if tasks is None else [tasks] if isinstance(tasks, str) else tasks
    hashes = {task: find_task(task, needed, f"The method {label}").hash for task in names}
    entries = [
        Entry(method=label, task=task, task_hash=digest, seed=seed)
        for seed in _seeds(seeds)
        for task, digest in hashes.items()
    ]
    if not entries:
        raise UsageError("There is nothing to run: tasks or seeds is empty.")

    if not (out / _MARK).exists():
        check_free(out)
    with sole_writer(out, f"Another process is running a benchmark in {out}."):
        mark = f"method={true_name!r}".encode()
        if (out / _MARK).exists() and (before := (out / _MARK).read_bytes()) != mark:
            said = before.decode(errors="replace")[:200]
            raise UsageError(f"{out} holds a benchmark with {said}. Choose a new folder.")
        write_atomically(out / _MARK, mark)
        scores = {e: score for e in entries if (score := _kept(e, trial, out))}
        missing = [entry for entry in entries if entry not in scores]
        with open_workers(workers, ray if missing else None) as pool:
            here = not isinstance(pool, Cluster)
            for task in {entry.task for entry in missing if here and not is_function}:
                # Built once, with all cores, and not by a worker while the others wait.
                states = "hidden_state" in needed
                make_loader(source, task=task, batch_size=1, window=1, hidden_states=states)
            runner = (
                method,
                is_function,
                source,
                settings | {"device": device},
                trial,
                out if here else None,
            )
            with (
                progress_bar("Benchmark", len(entries), "run", initial=len(scores)) as bar,
                closing(run_jobs(_Runner, runner, missing, pool)) as finished,
            ):
                for entry, score in finished:
                    score.write(trial.file(_folder(out, entry)))
                    scores[entry] = score
                    bar.update()
    return tabulate(list(scores.values()))


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds, 1, _MAX_SEEDS)
        return list(range(seeds))
    chosen = list(dict.fromkeys(seeds))
    for seed in chosen:
        check_count("A seed", seed, 0, MAX_SEED)
    return chosen


def _folder(out: Path, entry: Entry) -> Path:
    return out / f"{entry.task}-{entry.seed}"


def _kept(entry: Entry, trial: Trial, out: Path) -> Score | None:
    if not (path := trial.file(_folder(out, entry))).exists():
        return None
    score = read_score(path)
    if odd := differences(dict(score), dict(entry)):
        raise UsageError(f"{out} holds a benchmark with {odd}. Choose a new folder.")
    return score


@dataclass
class _Runner:
    """Trains and scores one entry. Without `out` it is on another machine, and keeps nothing."""

    method: Any
    is_function: bool
    source: StrPath | None
    settings: Mapping[str, Any]
    trial: Trial
    out: Path | None

    def __call__(self, entry: Entry) -> tuple[Entry, Score]:
        with tempfile.TemporaryDirectory() as scratch:
            if self.is_function:
                began, policy = time.monotonic(), self.method(entry.task, entry.seed)
                seconds = round(time.monotonic() - began, 1)
            else:
                policy = _folder(self.out or Path(scratch), entry)
                run = {"task": entry.task, "seed": entry.seed, "resume": True, **self.settings}
                seconds = fit(self.method, self.source, out=policy, **run)["seconds"]
            return entry, Score.of(entry, self.trial, play_trial(policy, self.trial), seconds)
