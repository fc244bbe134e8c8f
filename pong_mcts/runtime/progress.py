"""Progress on stderr, so that stdout holds only results."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

PATIENCE = 2.0  # Seconds of waiting before anything is shown.
_SHOW_BARS = ContextVar("show_bars", default=True)


def progress_bar(description: str, total: int | None, unit: str, **options: Any) -> tqdm:
    """A bar that redraws rarely when stderr is a file or a pipe."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        file=sys.stderr,
        mininterval=interval,
        dynamic_ncols=True,
        smoothing=0.05,
        disable=not _SHOW_BARS.get(),
        **options,
    )


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide progress bars, which would overwrite those of other workers on the terminal."""
    token = _SHOW_BARS.set(False)
    try:
        yield
    finally:
        _SHOW_BARS.reset(token)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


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
