"""Real processes: starting them, waiting on them, and seeing that none stays behind."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache

import psutil
import pytest

PONG_MCTS = sys.executable, "-m", "pong_mcts"


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(process):
    """It and its descendants."""
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def addresses(processes):
    """Every address that they listen on or are connected to."""
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            for link in process.net_connections():
                found |= {end.ip.removeprefix("::ffff:") for end in (link.laddr, link.raddr) if end}
    return found


@contextmanager
def started(*command, log, env=None, **options):
    """A process in a group of its own, with stderr in the file `log`. It ends with the block."""
    with open(log, "ab") as errors:
        options = {"stdout": subprocess.PIPE, "stderr": errors, "text": True} | options
        options |= {} if os.name == "nt" else {"process_group": 0}
        process = psutil.Popen(list(map(str, command)), env=os.environ | (env or {}), **options)
    with process:
        try:
            yield process
        finally:
            kill_all(family(process))


@cache
def can_unshare(kind):
    try:
        command = "unshare", "--map-root-user", f"--{kind}", "true"
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def own_disk(folder):
    """A command's prefix: to it, `folder` is an empty disk of 16 MB."""
    if not can_unshare("mount"):
        pytest.skip("A disk of its own needs Linux's `unshare --mount`.")
    script = 'mount -t tmpfs -o size=16m none "$0" && exec "$@"'
    return "unshare", "--map-root-user", "--mount", "sh", "-c", script, folder


def own_network():
    """A command's prefix: it has loopback and no other network."""
    if not can_unshare("net"):
        pytest.skip("torchrun listens on every address, so its tests need `unshare --net`.")
    code = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""
    return "unshare", "--map-root-user", "--net", sys.executable, "-c", code


def torchrun(ranks=2):
    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks
    return *own_network(), sys.executable, "-m", "torch.distributed.run", *options
