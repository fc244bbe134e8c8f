"""Measure the self-taught agent, into `results/self-taught/`. What has a file is not played again.

    pong-mcts train expert --teacher none --out runs/self-taught
    python scripts/score_self_taught.py runs/self-taught

Settings and `medium` are chosen on the games of seed 1000, and scores reported on those of seed 0.
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from pong_mcts import evaluate, load_agent
from pong_mcts.agents.expert import SEARCHES
from pong_mcts.runtime.files import write_json
from pong_mcts.runtime.processes import default_workers

RESULTS = Path(__file__).parents[1] / "results/self-taught"
SIZE = SEARCHES["gumbel"].simulations
CHOICE, CHOICE_GAMES = 1000, 16
REPORTED, GAIN_GAMES, FINAL_GAMES = 0, 60, 100
GAIN_SIZES = 0, 16, 50
ATARI_100K = 102_400  # The saved point nearest to 100,000 steps.


def returns(run: Path, steps: int, simulations: int, games: int, seed: int) -> list[float]:
    """Of sticky games, by the point that `run` saved at `steps`."""
    path = RESULTS / f"point-{steps}-search-{simulations}-seed-{seed}.json"
    if not path.exists():
        agent = load_agent(run / f"points/{steps}.safetensors", simulations=simulations)
        size = games if games <= 60 else games // 2
        played = evaluate(agent, games, "sticky", seed, workers=default_workers(), block_size=size)
        facts = {"steps": steps, "simulations": simulations, "seed": seed}
        write_json(path, facts | {"returns": played.returns})
        print(path.stem, f"{played.mean_return:+.2f}", flush=True)
    return list(json.loads(path.read_bytes())["returns"])


def saved_points(run: Path) -> list[int]:
    return sorted(int(path.stem) for path in run.glob("points/*.safetensors"))


def medium_point(run: Path) -> int:
    """The first whose search scores from -5 to +5."""
    for steps in saved_points(run):
        if abs(fmean(returns(run, steps, SIZE, CHOICE_GAMES, CHOICE))) <= 5:
            return steps
    raise SystemExit("No saved point scores from -5 to +5.")


def main(
    run: Path,
    parts: Annotated[list[str] | None, typer.Argument(help="gain, curve or final.")] = None,
) -> None:
    medium, end, parts = (
        medium_point(run),
        saved_points(run)[-1],
        parts or ["gain", "curve", "final"],
    )
    for simulations in GAIN_SIZES if "gain" in parts else ():
        returns(run, medium, simulations, GAIN_GAMES, REPORTED)
    if "curve" in parts:
        for steps in (*(point for point in saved_points(run) if point <= medium), ATARI_100K):
            for simulations in (0, SIZE):
                returns(run, steps, simulations, CHOICE_GAMES, CHOICE)
    if "final" in parts:
        returns(run, end, SIZE, FINAL_GAMES, REPORTED)
        returns(run, end, 0, CHOICE_GAMES, CHOICE)


if __name__ == "__main__":
    typer.run(main)
