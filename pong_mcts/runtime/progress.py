"""Text for a terminal: tables, and progress on stderr, so that stdout holds only results."""

import io
import sys
import threading
from collections.abc import Iterator, Sequence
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


def aligned(lines: Sequence[Sequence[str]], right: range = range(0)) -> str:
    """A table as plain text. The columns whose numbers are in `right` are set to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, text = Table.grid(padding=(0, 2)), io.StringIO()
    for column in range(len(lines[0])):
        table.add_column(justify="right" if column in right else "left")
    for line in lines:
        table.add_row(*map(Text, line))  # As `Text`, a user's brackets are not read as markup.
    Console(file=text, width=10**6, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
