"""The waits of a first run, from empty caches, beside release 0.3.0 from git history.

    scripts/install bench
    python scripts/bench/cold_start.py first-update quickstart-data build pc

Each side is a fresh copy of its code, so compiling counts. `cpu_seconds` sums all processes, and
is the figure to compare on a busy machine. Results go to `results/speed/cold-start/`.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import typer
from memory import measure
from side_by_side import ROOT, copy_code, replay_on_bare_emulator

from pong_mcts.errors import check_choice
from pong_mcts.game.log import read_logs
from pong_mcts.runtime.files import write_json

RELEASE = "f64f5c5"

FIRST_UPDATE = """
import os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

register_optimizer_step_post_hook(lambda *_: os._exit(0))
sys.argv[1:] = "train cql --task replay --out run".split()
runpy.run_module("pong_mcts", run_name="__main__")
sys.exit("The run ended without an update.")
"""
QUICKSTART_DATA = """
import datasets, pong_mcts

pong_mcts.build("data", episodes=29, configs=["light", "episodes"])
splits = datasets.load_dataset("data", "light")
for split in ("train", "validation"):
    next(iter(pong_mcts.make_loader(splits[split], batch_size=32, window=8)))
"""
BUILD = "build data --config default --config light --episodes 12 --workers 1"
PC = "train pc --task expert --out run --steps 300"

# The arguments of `python` for each piece of work.
WORK = {
    "first-update": ["-c", FIRST_UPDATE],
    "quickstart-data": ["-c", QUICKSTART_DATA],
    "quickstart": ["-m", "pong_mcts", "quickstart"],
    "build": ["-m", "pong_mcts", *BUILD.split()],
    "pc": ["-m", "pong_mcts", *PC.split()],
}


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def bare_emulator_cpu_seconds(logs: Path) -> float:
    games, began = read_logs(logs), time.process_time()
    replay_on_bare_emulator(games)
    return time.process_time() - began


def run(name: str, released: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        copy_code(Path(folder), RELEASE if released else None)
        places = {"PONG_MCTS_CACHE": "cache", "HF_HOME": "hf", "NUMBA_CACHE_DIR": "numba"}
        env = os.environ | {key: f"{folder}/{place}" for key, place in places.items()}
        before = children_cpu_seconds()
        seconds, peak, _ = measure(*WORK[name], cwd=folder, env=env | {"PYTHONPATH": folder})
        cpu_seconds = children_cpu_seconds() - before
        facts = {"seconds": seconds, "cpu_seconds": cpu_seconds, "gb": peak / 1e9}
        if name == "build":
            bare = bare_emulator_cpu_seconds(Path(folder, "data/logs/games.parquet"))
            facts["cpu_times_the_emulator"] = cpu_seconds / bare
    return {key: round(value, 2) for key, value in facts.items()}


def main(names: list[str]) -> None:
    for name in names:
        check_choice("work", name, WORK)
    for name in names:
        load = os.getloadavg()[0]
        old, new = run(name, released=True), run(name, released=False)
        speed_up = {key: round(old[key] / new[key], 2) for key in ("seconds", "cpu_seconds")}
        result = {"0.3.0": old, "now": new, "speed_up": speed_up, "load_before": round(load, 1)}
        write_json(ROOT / f"results/speed/cold-start/{name}.json", result)
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
