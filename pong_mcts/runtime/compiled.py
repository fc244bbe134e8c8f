"""Compiling with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """It releases the GIL, and is kept on disk if there is a place that can be written."""
    try:
        return njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:
        return njit(nogil=True, **options)(function)


def compiled_loosely(function: Function) -> Function:
    """As `compiled`, but free to sum in any order, which lets it use vector instructions."""
    return compiled(function, fastmath={"reassoc", "contract"})
