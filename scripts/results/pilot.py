"""Try one method's settings on a task, with a seed and on games that the benchmark does not report.

    python scripts/results/pilot.py cql replay conservatism=0.001 --temperatures 0 0.25

Each pilot adds a line to results/pilots.jsonl, from which the methods' defaults were chosen.
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path

import torch

import pong_mcts

RESULTS = Path(__file__).parents[2] / "results" / "pilots.jsonl"
TRAINING_SEED, GAMES_SEED, GAMES = 100, 1000, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("task")
    parser.add_argument("settings", nargs="*", help="NAME=JSON")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[None])
    parser.add_argument("--out", type=Path, help="A folder to keep the run in.")
    given = parser.parse_args()
    settings = {name: json.loads(value) for name, value in (s.split("=") for s in given.settings)}
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        run = given.out or Path(scratch)
        options = {"task": given.task, "seed": TRAINING_SEED, "resume": True, **settings}
        seconds = pong_mcts.fit(given.method, out=run, **options)["seconds"]
        peak_gb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
        used = json.loads((run / "run.json").read_bytes())["settings"]
        for temperature in given.temperatures:
            agent = pong_mcts.load_agent(run, temperature=temperature)
            returns = pong_mcts.evaluate(
                agent, GAMES, "sticky", GAMES_SEED, block_size=GAMES
            ).returns
            line = {name: value for name, value in used.items() if value is not None}
            line |= {"method": given.method, "temperature": getattr(agent, "temperature", None)}
            line |= {"data": None, "seconds": seconds, "gb": peak_gb, "returns": returns}
            with RESULTS.open("a") as file:
                print(json.dumps({k: v for k, v in line.items() if v is not None}), file=file)
            print(given.method, given.task, settings, temperature, seconds, sum(returns) / GAMES)


if __name__ == "__main__":
    main()
