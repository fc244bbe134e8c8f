"""`pong-mcts build`'s speed and peak memory, all its processes together, at two sizes.

scripts/install bench
python scripts/bench/build.py
"""

import json
import tempfile
import time

import typer
from memory import peak_memory


def main(games: int = 90, config: str = "default") -> None:
    for count in (games // 10, games):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            peak = peak_memory("build", folder, "--config", config, "--episodes", count)
            seconds = time.perf_counter() - began
            with open(f"{folder}/manifest.json") as file:
                splits = json.load(file)["configs"][config]["splits"]
        rows = sum(split["rows"] for split in splits.values())
        print(f"{count} games, {rows:,} rows: {rows / seconds:,.0f} rows/s, {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
