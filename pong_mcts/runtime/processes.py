"""Worker processes that keep state between calls and end with their parent.

They are plain subprocesses, not `multiprocessing` ones: those import the user's script again,
which breaks any script without a `__main__` guard, and they outlive a killed parent.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar, runtime_checkable

import cloudpickle

from pong_mcts.errors import PongError, UsageError, WorkerDied, check_count, summary

Result = TypeVar("Result")
Factory = Callable[..., Callable[..., Result]]

MAX_WORKERS = 256
PARENT = os.getppid()  # Read early: importing torch takes long enough for it to die meanwhile.
_ALONE = "With workers=1 it stays in this process."
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def default_workers() -> int:
    """A worker for each core, up to four: each can take 400 MB."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(4, len(affinity(0)) if affinity else os.cpu_count() or 1)


def is_later_rank() -> bool:
    """Whether `torchrun` started this process, and not as its first."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"


class Remote:
    """Makes `factory(*args)` in a single-threaded child process, and calls it there."""

    def __init__(self, factory: Factory[Any], *args: Any) -> None:
        self._setup: tuple[Any, ...] | None = (factory, args)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                **_ONE_THREAD,
                "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in map(str, sys.path)),
            },
        )
        assert self._process.stdin and self._process.stdout
        self._calls, self._results = self._process.stdin, self._process.stdout

    def submit(self, *args: Any) -> None:
        """Start a call, without waiting for it."""
        call = pack((self._setup, args))
        with suppress(BrokenPipeError):  # `result` reports a dead worker.
            pickle.dump(call, self._calls)
            self._calls.flush()
        self._setup = None

    def result(self) -> Any:
        """Wait for the call that was submitted, and raise what it raised."""
        try:
            value = pickle.load(self._results)
        except (EOFError, pickle.UnpicklingError):
            raise WorkerDied(f"A worker process died: {self._ending()}.") from None
        return unwrap(value)

    def _ending(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it stopped answering"
        if status >= 0:
            return f"it exited with status {status}"
        if status == -9:
            return "it was killed, as happens when memory runs out"
        return f"it got signal {-status} ({signal.strsignal(-status)})"

    def __enter__(self) -> "Remote":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._calls, self._results):
            with suppress(BrokenPipeError):
                pipe.close()


@runtime_checkable
class Cluster(Protocol):
    """Workers on other machines, which share no disk with this one."""

    def run(
        self, factory: Factory[Result], args: tuple[Any, ...], jobs: Sequence[Any]
    ) -> Generator[Result, None, None]: ...


def run_jobs(
    factory: Factory[Result], args: tuple[Any, ...], jobs: Sequence[Any], workers: int | Cluster
) -> Generator[Result, None, None]:
    """Yield `factory(*args)(job)` for each job, as they finish. One worker is this process."""
    if isinstance(workers, Cluster):
        yield from workers.run(factory, args, jobs)
        return
    check_count("workers", workers, 1, MAX_WORKERS)
    workers = min(workers, len(jobs))
    if workers <= 1:
        work = factory(*args)
        for job in jobs:  # Not `map`, which would take a StopIteration from `work` for the end.
            yield work(job)
        return

    idle: SimpleQueue[Remote] = SimpleQueue()

    def run(job: Any) -> Any:
        remote = idle.get()
        try:
            remote.submit(job)
            return remote.result()
        finally:
            idle.put(remote)

    with ExitStack() as stack:
        # Unwound in reverse: killing the workers frees the threads that wait on them.
        threads = ThreadPoolExecutor(workers)
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(workers):
            idle.put(stack.enter_context(Remote(factory, *args)))
        for future in as_completed([threads.submit(run, job) for job in jobs]):
            yield future.result()


def pack(work: object) -> bytes:
    """For `unpack` in another of our processes. Classes and functions of a script go whole."""
    try:
        return cloudpickle.dumps(work)
    except Exception as error:  # A user's `__reduce__` may raise anything.
        raise UsageError(
            f"The work cannot be sent to a worker ({summary(error)}). {_ALONE}"
        ) from None


def unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UsageError(f"A worker cannot load its work ({summary(error)}). {_ALONE}") from None


def attempt(work: Callable[..., Any], *args: Any) -> Any:
    """The result, or else an error in a form that can cross to another process."""
    try:
        return work(*args)
    except (PongError, OSError) as error:
        return error
    except Exception:
        return RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def unwrap(value: Any) -> Any:
    """Undo `attempt`."""
    if isinstance(value, Exception):
        raise value
    return value


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the results.
    calls: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    worker: Any = None

    def answer(data: bytes) -> Any:
        nonlocal worker
        setup, call = unpack(data)
        if setup:
            worker = setup[0](*setup[1])
        return worker(*call)

    while True:
        value = attempt(answer, calls.get())
        with suppress(BrokenPipeError):
            pickle.dump(value, results)
            results.flush()


def _listen(calls: SimpleQueue[Any]) -> None:
    """Pass calls on. The pipe closes when the parent dies, which ends this process mid-call."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    except (EOFError, pickle.UnpicklingError):  # The second, if it died while sending.
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)
