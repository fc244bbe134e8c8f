"""Compiling with Numba."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from numba import njit

from pong_mcts.runtime.files import check_writable

Function = TypeVar("Function", bound=Callable[..., Any])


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
