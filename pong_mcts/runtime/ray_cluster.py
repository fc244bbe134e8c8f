"""Workers on a Ray cluster.

Calls and results cross as pickles, as they do to local workers. Ray's own serialiser would hand
back read-only arrays.
"""

import os
import pickle
import socket
import subprocess
import sys
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import islice
from math import ceil
from typing import Any, Self
from unittest.mock import patch
from urllib.parse import urlsplit

from pong_mcts.errors import ClusterError, UsageError, WorkerDied, check_count, needs_extra, summary
from pong_mcts.runtime.processes import (
    MAX_WORKERS,
    Factory,
    Result,
    attempt,
    default_workers,
    pack,
    unpack,
    unwrap,
)
from pong_mcts.runtime.progress import say
from pong_mcts.spec import VERSION

LOCAL = "local"
_RETRIES = 5
_COMMAND_LINE = "ray._private.utils.get_entrypoint_name"
_SILENT: dict[str, Any] = {"log_to_driver": False, "logging_level": "ERROR"}
_SAME_PACKAGE = f"Install pong-mcts {VERSION} on every node."
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_MARK = "PONG_MCTS_RAY"

# Ray's agents outlive a killed driver by a minute. When its stdin closes, this ends the processes
# that inherited this cluster's mark.
_REAPER = """
import contextlib, psutil, sys
sys.stdin.read()
for process in psutil.process_iter():
    with contextlib.suppress(psutil.Error):
        if process.environ().get(sys.argv[1]) == sys.argv[2]:
            process.kill()
"""


@contextmanager
def open_workers(
    workers: int | None, ray: str | None, gpu: bool = False
) -> Iterator["int | RayCluster"]:
    """What `run_jobs` takes: a number of local processes, or the cluster at the address `ray`."""
    if workers is not None:
        check_count("workers", workers, 1, MAX_WORKERS)
    if ray is None:
        yield workers or default_workers()
    else:
        with RayCluster(ray, workers, gpu) as cluster:
            yield cluster


class RayCluster:
    """A connection to Ray. If this process has one already, it is used, and left open.

    Args:
        address: `HOST:PORT`, `auto`, or `local` to start a cluster that ends with this process.
        workers: Jobs at a time; one for each of the cluster's CPUs if left out.
        gpu: Whether each job needs a GPU. Then there is by default one worker for each GPU, and
            more workers share them.
    """

    def __init__(self, address: str, workers: int | None = None, gpu: bool = False) -> None:
        with needs_extra("ray", "Running on Ray"):
            import psutil  # noqa: F401  # For `_local_ray`'s reaper.
            import ray
        self.ray: Any = ray
        self._workers, self._gpu = workers, gpu
        with ExitStack() as stack:
            if not ray.is_initialized():
                check_address(address, connect=True)
                # Ray reports on stdout, which must hold only results. It also keeps each job's
                # command line, which may hold a store's password.
                stack.enter_context(redirect_stdout(sys.stderr))
                stack.enter_context(patch(_COMMAND_LINE, lambda: "pong-mcts"))
                stack.callback(ray.shutdown)
                try:
                    if address == LOCAL:
                        stack.enter_context(_local_ray(workers or default_workers(), gpu))
                    else:
                        ray.init(address, **_SILENT)
                except Exception as error:  # Ray raises many kinds, built-in ones among them.
                    raise ClusterError(
                        f"Ray at {address} cannot be used ({summary(error)})."
                    ) from None
            if (cpus := self._count("CPU")) < (workers or 1):
                say(f"The Ray cluster has {cpus} CPUs. Some workers will wait for a node to join.")
            if gpu and not self._count("GPU"):
                if address == LOCAL:
                    raise ClusterError("Ray finds no GPU on this machine. Leave out `ray`.")
                say("The Ray cluster has no GPU. The workers will wait for a node that has one.")
            self._stack = stack.pop_all()

    def _count(self, resource: str) -> int:
        return int(self.ray.cluster_resources().get(resource, 0))

    @property
    def workers(self) -> int:
        """It follows the cluster as nodes come and go."""
        needed = ("CPU", "GPU") if self._gpu else ("CPU",)
        return self._workers or max(1, min(map(self._count, needed)))

    def run(
        self, factory: Factory[Result], args: tuple[Any, ...], jobs: Sequence[Any]
    ) -> Generator[Result, None, None]:
        """As `run_jobs`. A job whose worker or node dies is run again elsewhere."""
        share = 1 / ceil(self.workers / max(1, self._count("GPU"))) if self._gpu else 0
        task = self.ray.remote(num_cpus=1, num_gpus=share, max_retries=_RETRIES)(_run_job)
        setup = self.ray.put(pack((factory, args)))
        waiting = iter(jobs)
        running: list[Any] = []
        try:
            while True:
                for job in islice(waiting, max(0, self.workers - len(running))):
                    running.append(task.remote(VERSION, setup, pickle.dumps((job,))))
                if not running:
                    return
                finished, running = self.ray.wait(running, timeout=5)
                yield from map(self.fetch, finished)
        finally:
            for unfinished in running:
                self.ray.cancel(unfinished, force=True)

    def remote(self, factory: Factory[Any], *args: Any) -> "RayRemote":
        worker = self.ray.remote(num_cpus=1)(_Worker)
        return RayRemote(self, worker.remote(VERSION, pack((factory, args))))

    def first_ready(self, remotes: Sequence["RayRemote"]) -> "RayRemote":
        """Wait for one to have a result, or to die. Of several, it is the first."""
        calls = [remote.call for remote in remotes]
        while not (ready := self.ray.wait(calls, timeout=60)[0]):
            say("No actor has answered for a minute. Each needs a free CPU on the Ray cluster.")
        return remotes[calls.index(ready[0])]

    def fetch(self, call: Any) -> Any:
        errors = self.ray.exceptions
        try:
            return unwrap(pickle.loads(self.ray.get(call)))
        except errors.RayError as error:
            if isinstance(error, errors.RayTaskError) or "failed to import" in str(error):
                reason = str(error).strip().rpartition("\n")[2]
                raise ClusterError(
                    f"A Ray worker cannot start ({reason}). {_SAME_PACKAGE}"
                ) from None
            raise WorkerDied(
                f"A Ray worker died ({summary(error)}); it may have run out of memory."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@dataclass(eq=False)
class RayRemote:
    """As `processes.Remote`, but a Ray actor. `call` is Ray's handle on the submitted call."""

    cluster: RayCluster
    actor: Any
    call: Any = None

    def submit(self, *args: Any) -> None:
        self.call = self.actor.call.remote(pickle.dumps(args))

    def result(self) -> Any:
        return self.cluster.fetch(self.call)

    def close(self) -> None:
        self.cluster.ray.kill(self.actor)


class _Worker:
    """What runs on a node. It is set up in its first call, so that a failure is that call's."""

    def __init__(self, version: str, setup: bytes) -> None:
        self._version, self._setup = version, setup
        self._work: Any = None

    def call(self, args: bytes) -> bytes:
        return pickle.dumps(attempt(self._answer, args))

    def _answer(self, args: bytes) -> Any:
        if self._version != VERSION:
            raise ClusterError(f"A node has pong-mcts {VERSION}. Install {self._version} there.")
        if self._work is None:
            factory, setup = unpack(self._setup)
            self._work = factory(*setup)
        return self._work(*pickle.loads(args))


def _run_job(version: str, setup: bytes, args: bytes) -> bytes:
    return _Worker(version, setup).call(args)


def check_address(address: str, connect: bool = False) -> None:
    """Refuse what is no address, or one where nothing listens. Ray would try it for minutes."""
    if address in (LOCAL, "auto"):
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except (TypeError, ValueError):
        host = port = None
    if not (host and port):
        raise UsageError(f"A Ray address is HOST:PORT, `auto` or `local`; got {address!r}.")
    try:
        if connect:
            socket.create_connection((host, port), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise ClusterError(
            f"No Ray cluster answers at {address} ({summary(error)}). "
            "Start one with `ray start --head`, or give the address `local`."
        ) from None


@contextmanager
def _local_ray(cpus: int, gpu: bool) -> Iterator[None]:
    """Start Ray on loopback, contacting nobody and leaving nothing."""
    import ray

    mark = uuid.uuid4().hex
    reaper = [sys.executable, "-P", "-c", _REAPER, _MARK, mark]
    with subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True):
        try:
            # Even without the dashboard and usage statistics, Ray's API server asks the clouds'
            # metadata addresses where it runs. No setting stops that, and nothing here needs it.
            # Ray's process titles would overwrite the mark, but for SPT_NOENV.
            with (
                patch.dict(os.environ, _QUIET | {_MARK: mark, "SPT_NOENV": "1"}),
                patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
                patch("ray._private.node.Node.start_api_server"),
            ):
                gpus = None if gpu else 0  # With `None`, Ray counts them.
                ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, **_SILENT)
            yield
        finally:
            ray.shutdown()
