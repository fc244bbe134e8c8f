"""A command's peak memory, all its processes together."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def peak_memory(*words: object) -> int:
    """Run `pong-mcts WORDS`. Returns the most resident bytes that it and its children held."""
    command = [sys.executable, "-m", "pong_mcts", *map(str, words)]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"`pong-mcts {words[0]}` failed.")
    return peak
