"""The CPU time of everything that the expert searches for, beside another checkout's.

    python scripts/bench/expert.py OTHER_CHECKOUT

Each checkout runs in a process of its own, on one thread. A short call before each timed one
imports and compiles what that needs.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import typer


def measure() -> None:
    """Print each job's seconds as JSON. It writes into the working directory."""
    import pong_mcts as p

    # Each job takes a number of steps, and is timed on the number beside it.
    jobs: dict[str, tuple[Callable[[int], object], int]] = {
        "one game": (lambda n: p.evaluate("expert", 1, "sticky", max_steps=n), 250),
        "collect, 10 games": (lambda n: p.collect(f"{n}", 10, max_steps=n, workers=1), 100),
        "label": (lambda n: p.label("100", rows=range(n)), 800),
        "search_tree": (lambda n: p.search_tree(None, 0, [*range(n)]), 500),
        "view": (lambda n: p.view("2") if n == 2 else p.view(episode=4), 0),
    }
    seconds = {}
    for name, (job, steps) in jobs.items():
        job(2)
        gc.collect()  # Or a pass over all imported objects may land in any one job.
        began = time.process_time()
        job(steps)
        seconds[name] = time.process_time() - began
    print(json.dumps(seconds))


def seconds_in(checkout: Path) -> dict[str, float]:
    paths = os.pathsep.join(str(path.resolve()) for path in (checkout, Path(__file__).parent))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "PONG_MCTS_CACHE": f"{folder}/c"}
        command = [sys.executable, "-c", "import expert; expert.measure()"]
        output = subprocess.check_output(command, cwd=folder, env=os.environ | settings, text=True)
    return json.loads(output.splitlines()[-1])


def main(other: Path) -> None:
    if not (other / "pong_mcts").is_dir():
        raise typer.BadParameter(f"{other} is not a checkout of pong-mcts.")
    theirs, ours = seconds_in(other), seconds_in(Path(__file__).parents[2])
    print("| Work | The other, s | This, s | Ratio |\n| --- | ---: | ---: | ---: |")
    for name, seconds in ours.items():
        print(f"| {name} | {theirs[name]:.2f} | {seconds:.2f} | {theirs[name] / seconds:.1f}x |")


if __name__ == "__main__":
    typer.run(main)
