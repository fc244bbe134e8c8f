"""`pong-mcts collect` with one worker and with several, locally and on Ray, start-up included.

scripts/install ray
python scripts/bench/workers.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import typer


def main(workers: int = 2, games: int = 64, steps: int = 250) -> None:
    # Several workers have a thread each. One alone is the command's own process, whose network
    # uses every core unless it is told not to.
    ways = {
        "1 worker, 1 thread": "--workers 1",
        "1 worker, all threads": "--workers 1",
        f"{workers} workers": f"--workers {workers}",
        f"{workers} on Ray": f"--workers {workers} --ray local",
    }
    speeds: list[float] = []
    logs = set()
    for name, options in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            words = f"--episodes {games} --max-steps {steps} {options} --json".split()
            began = time.perf_counter()
            output = subprocess.check_output(
                [sys.executable, "-m", "pong_mcts", "collect", folder, *words],
                env=os.environ | ({} if speeds else {"OMP_NUM_THREADS": "1"}),
            )
            seconds = time.perf_counter() - began
        manifest = json.loads(output)
        rows = sum(split["rows"] for split in manifest["configs"]["light"]["splits"].values())
        speeds.append(rows / seconds)
        logs.add(manifest["files"]["logs/games.parquet"]["sha256"])
        print(f"{name}: {speeds[-1]:,.0f} steps/s, {speeds[-1] / speeds[0]:.2f}x", flush=True)
    print("The games were the same." if len(logs) == 1 else "The games differed.")


if __name__ == "__main__":
    typer.run(main)
