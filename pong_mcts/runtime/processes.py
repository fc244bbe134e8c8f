"""Worker processes that keep state between calls and end with their parent.

They are plain subprocesses. Those of `multiprocessing` import the user's script again, which
breaks any script without a `__main__` guard, and they keep running when their parent is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, Protocol, Self, TypeVar, runtime_checkable

import cloudpickle

from pong_mcts.errors import PongError, UsageError, WorkerDied, check_count, summary

Result = TypeVar("Result")
Factory = Callable[..., Callable[..., Result]]

MAX_WORKERS = 256
PARENT = os.getppid()  # Read early, because the parent may die while torch is being imported.
_NUMBER = "PONG_MCTS_WORKER"
_USE_ONE_WORKER = "With workers=1 the work stays in this process."
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def default_workers() -> int:
    """One worker for each core, but at most four, because each can take 400 MB of memory."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(4, len(affinity(0)) if affinity else os.cpu_count() or 1)


def worker_number() -> int | None:
    """Which of the workers of `run_jobs` this process is, counting from 0, if it is one."""
    return int(number) if (number := os.environ.get(_NUMBER)) else None


def is_later_rank() -> bool:
    """Whether `torchrun` started this process with a rank other than 0."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"


class Remote:
    """Makes `factory(*args)` in a single-threaded child process, and calls it there."""

    def __init__(self, factory: Factory[Any], *args: Any, number: int | None = None) -> None:
        self._setup: tuple[Any, ...] | None = (factory, args)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                **_ONE_THREAD,
                _NUMBER: "" if number is None else str(number),
                "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in map(str, sys.path)),
            },
        )
        assert self._process.stdin and self._process.stdout
        self._calls, self._results = self._process.stdin, self._process.stdout

    def submit(self, *args: Any) -> None:
        """Start a call, without waiting for it."""
        call = pack((self._setup, args))
        _send(call, self._calls)  # If the worker is dead, `result` reports it.
        self._setup = None

    def result(self) -> Any:
        """Wait for the submitted call, and return its result or raise its error."""
        try:
            value = pickle.load(self._results)
        except (EOFError, pickle.UnpicklingError):
            raise WorkerDied(f"A worker process died: {self._cause_of_death()}.") from None
        return unwrap(value)

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return "it stopped answering"
        if status >= 0xC0000000:  # Windows reports a crash with such a code.
            return f"it crashed with the Windows status 0x{status:X}"
        if status >= 0:
            return f"it exited with status {status}"
        if status == -9:
            return "it was killed, as happens when memory runs out"
        return f"it got signal {-status} ({signal.strsignal(-status)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._calls, self._results):
            with suppress(OSError):  # See `_send`.
                pipe.close()


def _send(value: object, pipe: IO[bytes]) -> None:
    """Write to another process, unless it has died."""
    data = pickle.dumps(value)
    with suppress(OSError):  # A closed pipe gives EPIPE, but EINVAL on Windows.
        pipe.write(data)
        pipe.flush()


@runtime_checkable
class Cluster(Protocol):
    """Workers on other machines, which share no disk with this one."""

    def run(
        self, factory: Factory[Result], args: tuple[Any, ...], jobs: Sequence[Any]
    ) -> Generator[Result, None, None]: ...


def run_jobs(
    factory: Factory[Result], args: tuple[Any, ...], jobs: Sequence[Any], workers: int | Cluster
) -> Generator[Result, None, None]:
    """Yield `factory(*args)(job)` for each job, in the order in which they finish.

    With one worker, the jobs run in this process.
    """
    if isinstance(workers, Cluster):
        yield from workers.run(factory, args, jobs)
        return
    check_count("workers", workers, 1, MAX_WORKERS)
    workers = min(workers, len(jobs))
    if workers <= 1:
        work = factory(*args)
        for job in jobs:  # `map` would mistake a StopIteration in `work` for the last job.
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
        # The stack unwinds in reverse, so killing the workers frees the threads that wait on them.
        threads = ThreadPoolExecutor(workers)
        stack.callback(threads.shutdown, cancel_futures=True)
        for number in range(workers):
            idle.put(stack.enter_context(Remote(factory, *args, number=number)))
        finished: SimpleQueue[Future[Any]] = SimpleQueue()
        for job in jobs:
            threads.submit(run, job).add_done_callback(finished.put)
        for _ in jobs:
            future = None
            while future is None:  # In short waits, because on Windows Ctrl-C interrupts none.
                with suppress(Empty):
                    future = finished.get(timeout=0.2)
            yield future.result()


def pack(work: object) -> bytes:
    """Serialise work for `unpack`, including the code of a script's classes and functions."""
    try:
        return cloudpickle.dumps(work)
    except Exception as error:  # A user's `__reduce__` may raise anything.
        raise UsageError(
            f"The work cannot be sent to a worker ({summary(error)}). {_USE_ONE_WORKER}"
        ) from None


def unpack(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UsageError(
            f"A worker cannot load its work ({summary(error)}). {_USE_ONE_WORKER}"
        ) from None


def attempt(work: Callable[..., Any], *args: Any) -> Any:
    """Call `work`, and return its result or an error that can be sent to another process."""
    try:
        return work(*args)
    except (PongError, OSError) as error:
        return error
    except Exception:
        return RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def unwrap(value: Any) -> Any:
    """Return the result that `attempt` gave, or raise its error."""
    if isinstance(value, Exception):
        raise value
    return value


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    # The pipes move off the standard streams, where the work could print among the results or read
    # the calls. Also, Windows cannot load NumPy while a thread is blocked on standard input.
    requests, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    calls: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
    worker: Any = None

    def answer(data: bytes) -> Any:
        nonlocal worker
        setup, call = unpack(data)
        if setup:
            worker = setup[0](*setup[1])
        return worker(*call)

    while True:
        _send(attempt(answer, calls.get()), results)


def _listen(requests: IO[bytes], calls: SimpleQueue[Any]) -> None:
    """Queue the parent's calls. When the parent dies, end this process, even during a call."""
    try:
        while True:
            calls.put(pickle.load(requests))
    except (EOFError, pickle.UnpicklingError):  # The latter if the parent died while sending.
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)
