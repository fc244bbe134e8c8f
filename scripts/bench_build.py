"""`pong-mcts build`'s speed and peak memory, all its processes together, at two sizes.

scripts/install bench
python scripts/bench_build.py
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import typer


def peak_memory(process: psutil.Popen) -> int:
    """Wait for `process`. Returns the most resident bytes that it and its children held."""
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.2)
    return peak


def main(games: int = 90, config: str = "default") -> None:
    for count in (games // 10, games):
        with tempfile.TemporaryDirectory() as folder:
            command = ["build", folder, "--config", config, "--episodes", str(count)]
            began = time.perf_counter()
            process = psutil.Popen(
                [sys.executable, "-m", "pong_mcts", *command], stdout=subprocess.DEVNULL
            )
            peak, seconds = peak_memory(process), time.perf_counter() - began
            with open(f"{folder}/manifest.json") as file:
                splits = json.load(file)["configs"][config]["splits"]
        rows = sum(split["rows"] for split in splits.values())
        print(f"{count} games, {rows:,} rows: {rows / seconds:,.0f} rows/s, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
