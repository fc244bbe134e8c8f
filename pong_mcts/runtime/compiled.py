"""Compiling with Numba."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from numba import njit
from numba.core import event

from pong_mcts.runtime.files import check_writable
from pong_mcts.runtime.progress import PATIENCE, say

Function = TypeVar("Function", bound=Callable[..., Any])


class _CompileNotice(event.Listener):
    """Says once what the wait is for, when our loops have taken `PATIENCE` seconds to compile.

    Each takes about a second, so only their sum shows that the user is waiting. Numba holds a lock
    around these events, and sends none for a loop that it loads from its cache.
    """

    def __init__(self) -> None:
        self._unfinished = 0  # Compilations nest, because one loop may call another.
        self._last_event, self._seconds, self._said = 0.0, 0.0, False

    def on_start(self, compiling: event.Event) -> None:
        now = time.monotonic()
        self._seconds += now - self._last_event if self._unfinished else 0
        self._last_event = now
        if str(compiling.data["dispatcher"].py_func.__module__).startswith("pong_mcts."):
            self._unfinished += 1 if compiling.is_start else -1
        if self._unfinished and self._seconds >= PATIENCE and not self._said:
            self._said = True
            say("Compiling the CPU kernels with Numba. This takes some seconds on first use.")

    on_end = on_start


_NOTICE = _CompileNotice()
event.register("numba:compile", _NOTICE)


def compiled(function: Function, **options: Any) -> Function:
    """It releases the GIL, and is kept on disk if there is a place that can be written."""
    try:
        if os.name == "nt" and not os.environ.get("NUMBA_CACHE_DIR"):
            # Numba's own check would retry for ever there, in a folder that denies writes.
            check_writable(Path(function.__code__.co_filename).with_name("__pycache__"))
        return njit(cache=True, nogil=True, **options)(function)
    except (OSError, RuntimeError):
        return njit(nogil=True, **options)(function)


def compiled_loosely(function: Function) -> Function:
    """As `compiled`, but free to sum in any order, which lets it use vector instructions."""
    return compiled(function, fastmath={"reassoc", "contract"})
