"""The CPU time of one update of each offline method, beside release 0.3.0 from git history.

    python scripts/bench/updates.py iql iql-shared dt muzero

Both sides run `fit` with its defaults on a task and on one thread, so loading, Reanalyse and
logging count. They take turns, so that a slow spell hits both alike. The results go to
`results/speed/updates.json`.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles

import typer
from side_by_side import ROOT, copy_code

from pong_mcts.runtime.files import write_json
from pong_mcts.train.methods.muzero import EXPLORING_DEFAULTS

RELEASE = "f64f5c5"
TURN = 25  # Updates in a turn: one round of `muzero`.
WARM_UP = 2  # Turns that are not counted, since they compile.
TASK = "expert-small"
# A method with settings for today's side only. It is compared with the release's defaults.
VARIANTS = {"iql-shared": ("iql", {"shared_trunk": True}), "muzero": ("muzero", EXPLORING_DEFAULTS)}
# After each turn it prints the CPU time so far and its peak memory, and waits for a line.
TRAIN = f"""
import itertools, json, resource, sys, time, pong_mcts
from torch.optim.optimizer import register_optimizer_step_post_hook

def after_update(*_, updates=itertools.count(1)):
    if next(updates) % {TURN} == 0:
        print(time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
        input()

register_optimizer_step_post_hook(after_update)
pong_mcts.fit(sys.argv[1], task="{TASK}", out=sys.argv[2], **json.loads(sys.argv[3]))
"""


def start(code: Path, work: Path, *words: object) -> subprocess.Popen[str]:
    """Python with the package that is in the folder `code`."""
    settings = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    settings["PONG_MCTS_CACHE"] = str(work / "cache")
    return subprocess.Popen(
        [sys.executable, "-c", *map(str, words)],
        cwd=code,
        env=os.environ | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def read_report(side: subprocess.Popen[str]) -> tuple[float, float]:
    """Its CPU seconds so far, and its peak memory in kilobytes."""
    assert side.stdin and side.stdout
    if not (line := side.stdout.readline()):
        raise SystemExit(f"A run ended early, with status {side.wait()}.")
    seconds, peak = map(float, line.split())
    return seconds, peak


def compare(method: str, codes: dict[str, Path], work: Path, turns: int) -> dict[str, object]:
    milliseconds: dict[str, list[float]] = {name: [] for name in codes}
    method, settings = VARIANTS.get(method, (method, {}))
    sides, seconds, peaks = {}, {}, {}
    with ExitStack() as stack:
        runs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name, code in codes.items():
            given = json.dumps(settings if code == ROOT else {})
            side = start(code, work, TRAIN, method, runs / name, given)
            sides[name] = stack.enter_context(side)
            stack.callback(side.kill)
            seconds[name], _ = read_report(side)
        for _ in range(WARM_UP - 1 + turns):
            for name, side in sides.items():
                print(file=side.stdin, flush=True)
                now, peaks[name] = read_report(side)
                milliseconds[name].append(1000 * (now - seconds[name]) / TURN)
                seconds[name] = now
    old, new = counted = [times[-turns:] for times in milliseconds.values()]
    low, middle, high = quantiles([a / b for a, b in zip(old, new, strict=True)])
    return {
        name: {"ms": round(median(times), 1), "gb": round(peaks[name] * 1024 / 1e9, 2)}
        for name, times in zip(codes, counted, strict=True)
    } | {"times_as_fast": round(middle, 2), "quartiles": [round(low, 2), round(high, 2)]}


def main(
    methods: list[str],
    turns: int = typer.Option(12, min=2, max=60, help=f"Turns of {TURN} updates for each side."),
    keep: Path | None = typer.Option(None, help="Keep the caches and the release here, to reuse."),  # noqa: B008
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = (keep or Path(folder)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        codes = {"0.3.0": work / RELEASE, "now": ROOT}
        if not codes["0.3.0"].exists():
            copy_code(codes["0.3.0"], RELEASE)
        path = ROOT / "results/speed/updates.json"
        results = json.loads(path.read_bytes()) if path.exists() else {}
        for method in methods:
            results[method] = compare(method, codes, work, turns)
            write_json(path, results)
            print(method, json.dumps(results[method]), flush=True)


if __name__ == "__main__":
    typer.run(main)
