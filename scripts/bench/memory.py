"""A command's peak memory, all its processes together."""

import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import psutil


def measure(*words: object, **options: Any) -> tuple[float, int, str]:
    """Run `python WORDS`: its seconds, the most bytes that it and its children held, its stdout."""
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *map(str, words)], stdout=output, **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        if process.returncode:
            raise SystemExit(f"`python {' '.join(map(str, words))}` failed.")
        output.seek(0)
        return time.perf_counter() - began, peak, output.read()


def peak_memory(*words: object) -> int:
    """Of `pong-mcts WORDS`."""
    return measure("-m", "pong_mcts", *words)[1]
