"""Readable progress from several workers that share one terminal."""

import io
import re
import time
from collections.abc import Callable
from typing import TextIO

_INTERVAL = 10.0  # Seconds between two states of a progress bar.
_CURSOR_MOVES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class LabelledLines(io.TextIOBase):
    """A stream that passes on whole lines, each with `label` in front.

    Progress bars redraw themselves after a carriage return, and those of several processes would
    overwrite each other. Here a bar's state becomes an ordinary line, once in a while.
    """

    def __init__(
        self, stream: TextIO, label: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._stream, self._label, self._clock = stream, label, clock
        self._unfinished, self._last_bar = "", clock()

    def write(self, text: str) -> int:
        if "\r" not in text.replace("\r\n", ""):
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in lines:
                self._emit(line)
        elif self._clock() - self._last_bar >= _INTERVAL:
            self._last_bar = self._clock()
            self._emit(text.rstrip().rpartition("\r")[2])
        return len(text)

    def fileno(self) -> int:
        """For code that hands stderr to a child process, or to `faulthandler`."""
        return self._stream.fileno()

    def close(self) -> None:
        """End the last line, but stay open: a user's logger may hold on to this stream."""
        self.write("\n")

    def _emit(self, line: str) -> None:
        if line := _CURSOR_MOVES.sub("", line).rstrip():
            self._stream.write(f"[{self._label}] {line}\n")
            self._stream.flush()
