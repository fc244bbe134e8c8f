"""Train and score the baselines, into one file for each run under `results/`.

    pong-mcts build data
    python scripts/run_baselines.py data                # everything that has no file yet
    python scripts/run_baselines.py data bc.0 pc.0      # only these runs: a name and a seed

`write_figures.py` makes the table and the plot from those files.
"""

import json
import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer

from pong_mcts.runtime.files import write_json

RESULTS = Path(__file__).parents[1] / "results"
SEEDS = 0, 1, 2
PROTOCOLS = "v4", "sticky"
SIZES = 1, 2, 8

# What follows `pong-mcts train`, and the seeds. `expert` and `random` are only scored.
RUNS: dict[str, tuple[str, tuple[int, ...]]] = {
    "bc": ("bc {data}", SEEDS),
    "lstm": ("bc {data} --core normal", SEEDS),
    "pc": ("pc {data}", SEEDS),
    "pc-future": ("pc {data} --procedure future", SEEDS),
    "bc-mixed": ("bc {data} --config mixed --labels action", SEEDS),
    "impala-offline": ("impala {data}", SEEDS),
    "bc-2": ("bc {data} --games 2", (0,)),
    **{  # For the plot. On so few games, a quarter of the updates makes many passes already.
        f"{method}-on-{games}": (f"{method} {{data}} --games {games} --steps 1000", SEEDS)
        for games in SIZES
        for method in ("bc", "pc")
    },
    "impala-online": ("impala --online", (0,)),
    "impala-tuned": ("impala --online --init {runs}/bc-2.{seed} --steps 1000000", (0,)),
    "expert": ("", (0,)),
    "random": ("", (0,)),
}


def pong_mcts(arguments: list[str], log: Path) -> tuple[dict[str, Any], float]:
    """A command's JSON result, and the peak GB of its largest process."""
    program = [sys.executable, "-m", "pong_mcts"]
    with (
        log.open("a") as errors,
        subprocess.Popen(
            [*program, *arguments, "--json"], stdout=subprocess.PIPE, stderr=errors
        ) as process,
    ):
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`pong-mcts {shlex.join(arguments)}` failed. See {log}.")
    return json.loads(output), usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def measure(run: str, data: Path, runs: Path, device: str, alone: bool) -> dict[str, Any]:
    name, seed = run.rsplit(".", 1)
    template, log = RUNS[name][0], runs / f"{run}.log"
    result: dict[str, Any] = {}
    agent = name
    if template:
        agent, template = str(runs / run), f"train {template} --seed {seed} --device {device}"
        words = [word.format(data=data, runs=runs, seed=seed) for word in template.split()]
        _, peak = pong_mcts([*words, "--out", agent, "--resume"], log)
        result = json.loads((runs / run / "run.json").read_bytes())
        for games in ("train_games", "held_out_games"):
            result["results"][games] = len(result["results"].get(games, []))
        result |= {
            "command": "pong-mcts " + template.format(data="data", runs="runs", seed=seed),
            "machine": {"kind": platform.machine(), "cores": os.cpu_count(), "alone": alone},
            "peak_gb": round(peak, 2) if alone else None,
        }
    scores = (pong_mcts(["eval", agent, "--protocol", p], log)[0] for p in PROTOCOLS)
    return result | {"returns": {score["protocol"]: score["returns"] for score in scores}}


def main(
    data: Path,
    only: Annotated[list[str] | None, typer.Argument()] = None,
    runs: Annotated[Path, typer.Option(help="A folder for the runs themselves.")] = Path("runs"),
    results: Path = RESULTS,
    device: str = "cpu",
    jobs: Annotated[int, typer.Option(help="Runs at a time. Only 1 gives fair minutes.")] = 1,
) -> None:
    known = [f"{name}.{seed}" for name, (_, seeds) in RUNS.items() for seed in seeds]
    if unknown := [run for run in only or () if run not in known]:
        raise typer.BadParameter(f"{unknown} are not among {known}.")
    wanted = [run for run in only or known if not (results / f"{run}.json").exists()]
    runs.mkdir(parents=True, exist_ok=True)
    if jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"

    def finish(run: str) -> None:
        result = measure(run, data, runs, device, alone=jobs == 1)
        write_json(results / f"{run}.json", result)
        print(run, {p: round(sum(r) / len(r), 2) for p, r in result["returns"].items()}, flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        for needs_a_clone in (False, True):
            list(pool.map(finish, [r for r in wanted if ("tuned" in r) == needs_a_clone]))


if __name__ == "__main__":
    typer.run(main)
