"""Telling the user about a wait whose progress cannot be counted."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from pong_mcts.runtime.progress import say

PATIENCE = 2.0  # Seconds of waiting before anything is shown.


@contextmanager
def say_if_slow(message: str) -> Iterator[None]:
    """Print `message` if the block is still running after `PATIENCE` seconds."""
    timer = threading.Timer(PATIENCE, say, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextmanager
def build_lock(folder: Path) -> Iterator[None]:
    """Let one process at a time build `folder`. The others say what they are waiting for."""
    with ExitStack() as stack:
        with say_if_slow(f"Waiting for another process, which is building {folder}."):
            stack.enter_context(FileLock(f"{folder}.lock"))
        yield
