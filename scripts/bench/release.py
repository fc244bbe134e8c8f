"""What people wait for, beside release 0.2.0, which is taken from git history.

    scripts/install bench
    python scripts/bench/release.py first-batch build cloning quickstart

Each side is a fresh copy with empty caches, so compiling counts. Results go to `results/speed/`.
"""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import typer
from memory import measure
from side_by_side import ROOT, copy_code, replay_on_bare_emulator

from pong_mcts.game.log import read_logs
from pong_mcts.runtime.files import write_json

RELEASE = "59c0638"
FIRST_BATCH = """
import pong_mcts
pong_mcts.build("one", episodes=1, configs=["light"])
next(iter(pong_mcts.make_loader("one", config="light", batch_size=32, window=16)))
"""

Facts = dict[str, Any]


class Side:
    """A copy of one version, with its own working folder and caches."""

    def __init__(self, folder: Path, released: bool) -> None:
        self.folder = folder
        copy_code(folder, RELEASE if released else None)

    def python(self, *words: object) -> tuple[Facts, str]:
        caches = {"PONG_MCTS_CACHE": f"{self.folder}/cache", "HF_HOME": f"{self.folder}/hf"}
        seconds, peak, printed = measure(*words, cwd=self.folder, env=os.environ | caches)
        return {"seconds": round(seconds, 1), "gb": round(peak / 1e9, 2)}, printed

    def command(self, *words: object) -> tuple[Facts, Facts]:
        facts, printed = self.python("-m", "pong_mcts", *words, "--json")
        return facts, json.loads(printed)


def first_batch(side: Side) -> Facts:
    return side.python("-c", FIRST_BATCH)[0]


def build(side: Side) -> Facts:
    """One worker, since the bare emulator is one too."""
    facts, manifest = side.command(
        "build",
        "data",
        "--config",
        "default",
        "--config",
        "light",
        "--episodes",
        12,
        "--workers",
        1,
    )
    began = time.perf_counter()
    replay_on_bare_emulator(read_logs(side.folder / "data/logs/games.parquet"))
    facts["times_the_emulator"] = round(facts["seconds"] / (time.perf_counter() - began), 2)
    for config in ("default", "light"):
        sizes = [
            file["bytes"] for name, file in manifest["files"].items() if name.startswith(config)
        ]
        facts[f"{config}_mb"] = round(sum(sizes) / 1e6, 1)
    return facts


def cloning(side: Side) -> Facts:
    """A tenth of the default's updates, once the store is built and the loops are compiled."""
    side.command("build", "data", "--config", "light", "--episodes", 3)
    side.command("train", "bc", "data", "--out", "warm", "--steps", 80)
    facts, results = side.command("train", "bc", "data", "--out", "run", "--steps", 400)
    return facts | {"seconds": results["seconds"]}


def quickstart(side: Side) -> Facts:
    facts, result = side.command("quickstart")
    return facts | {"v4": round(result["mean_return"], 2)}


WORK = {"first-batch": first_batch, "build": build, "cloning": cloning, "quickstart": quickstart}


def main(names: list[str]) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            old, new = (
                WORK[name](Side(Path(folder, side), side == "0.2.0")) for side in ("0.2.0", "now")
            )
        result = {
            "0.2.0": old,
            "now": new,
            "times_as_fast": round(old["seconds"] / new["seconds"], 2),
        }
        write_json(ROOT / f"results/speed/{name}.json", result)
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    typer.run(main)
