"""Score a run of the self-taught agent, and make the bundled files from it.

    pong-mcts train expert --teacher none --out runs/self-taught
    python scripts/results/self_taught.py score runs/self-taught
    python scripts/results/self_taught.py bundle runs/self-taught NEW_FOLDER
    python scripts/results/self_taught.py ablate runs/no-auxiliary-loss

Settings and `medium` are chosen on the games of seed 1000. Scores are reported on those of seed 0.
"""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from pong_mcts import evaluate, load_agent
from pong_mcts.agents.expert import SEARCHES
from pong_mcts.dataset.configs import split_of
from pong_mcts.game.log import GameLog, Plan, read_logs, write_logs
from pong_mcts.game.play import draw_starts, play
from pong_mcts.run.collect import EPSILON
from pong_mcts.runtime.files import check_free, write_json
from pong_mcts.runtime.processes import default_workers

RESULTS = Path(__file__).parents[2] / "results/self-taught"
ABLATION = RESULTS / "no-auxiliary-loss"
SIZE = SEARCHES["gumbel"].simulations
CHOICE, CHOICE_GAMES = 1000, 16
REPORTED, GAIN_GAMES, FINAL_GAMES = 0, 60, 100
GAIN_SIZES = 0, 16, 50
ATARI_100K = 102_400  # The checkpoint nearest to 100,000 steps.
SEED, MEDIUM_GAMES = 2027, 50
FIRST_IDS = {"medium": 1000, "replay": 2000}  # Apart from each other's, and from the expert's.

app = typer.Typer(add_completion=False)


def returns(
    run: Path, steps: int, simulations: int, games: int, seed: int, results: Path = RESULTS
) -> list[float]:
    """The returns of `run`'s checkpoint at `steps`, in sticky games. `results` caches them."""
    path = results / f"point-{steps}-search-{simulations}-seed-{seed}.json"
    if not path.exists():
        agent = load_agent(run / f"points/{steps}.safetensors", simulations=simulations)
        size = games if games <= 60 else games // 2
        played = evaluate(agent, games, "sticky", seed, workers=default_workers(), block_size=size)
        facts = {"steps": steps, "simulations": simulations, "seed": seed}
        write_json(path, facts | {"returns": played.returns})
        print(path.stem, f"{played.mean_return:+.2f}", flush=True)
    return list(json.loads(path.read_bytes())["returns"])


def checkpoints(run: Path) -> list[int]:
    return sorted(int(path.stem) for path in run.glob("points/*.safetensors"))


def medium_checkpoint(run: Path) -> int:
    """The first checkpoint whose search scores from -5 to +5."""
    for steps in checkpoints(run):
        if abs(fmean(returns(run, steps, SIZE, CHOICE_GAMES, CHOICE))) <= 5:
            return steps
    raise SystemExit("No checkpoint scores from -5 to +5.")


@app.command()
def score(
    run: Path,
    parts: Annotated[list[str] | None, typer.Argument(help="gain, curve or final.")] = None,
) -> None:
    """Play the games that have no file in `results/self-taught/` yet."""
    medium, end, parts = (
        medium_checkpoint(run),
        checkpoints(run)[-1],
        parts or ["gain", "curve", "final"],
    )
    for simulations in GAIN_SIZES if "gain" in parts else ():
        returns(run, medium, simulations, GAIN_GAMES, REPORTED)
    if "curve" in parts:
        for steps in (*(point for point in checkpoints(run) if point <= medium), ATARI_100K):
            for simulations in (0, SIZE):
                returns(run, steps, simulations, CHOICE_GAMES, CHOICE)
    if "final" in parts:
        returns(run, end, SIZE, FINAL_GAMES, REPORTED)
        returns(run, end, 0, CHOICE_GAMES, CHOICE)


@app.command()
def ablate(run: Path) -> None:
    """Train seed 0 without the auxiliary loss for 102,400 steps, and score it as `score` does."""
    # A smaller `--steps` would also shorten the learning-rate schedule. So the full run is
    # started, and stopped at the checkpoint that the run with the loss is scored at.
    checkpoint = run / f"points/{ATARI_100K}.safetensors"
    if not checkpoint.exists():
        train = [sys.executable, "-m", "pong_mcts", "train", "expert", "--teacher", "none"]
        with subprocess.Popen([*train, "--auxiliary-weight=0", "--resume", "--out", run]) as child:
            while not checkpoint.exists():
                if child.poll() is not None:
                    raise SystemExit(f"Training ended before it saved {checkpoint}.")
                time.sleep(1)
            child.terminate()
    curve = json.loads((run / "curve.json").read_bytes())
    write_json(ABLATION / "curve.json", [point for point in curve if point["step"] <= ATARI_100K])
    for simulations in (0, SIZE):
        returns(run, ATARI_100K, simulations, CHOICE_GAMES, CHOICE, ABLATION)


def history(logs: list[GameLog]) -> list[GameLog]:
    """The first games, until they have 200,000 steps and the last 16 were all but two won."""
    steps = 0
    for count, log in enumerate(logs, 1):
        steps += len(log)
        if steps >= 200_000 and sum(game.score > 0 for game in logs[:count][-16:]) >= 14:
            return [
                replace(game, plan=replace(game.plan, episode_id=FIRST_IDS["replay"] + number))
                for number, game in enumerate(logs[:count])
            ]
    raise SystemExit("This run never came to win most of its games.")


def play_medium(weights: Path, kept: Path) -> list[GameLog]:
    """Every game is kept, whatever its score."""
    plans = [
        Plan(FIRST_IDS["medium"] + i, start, EPSILON, "medium", split_of(i))
        for i, start in enumerate(draw_starts(MEDIUM_GAMES, "sticky", SEED, "collect"))
    ]
    return play(load_agent(weights), plans, workers=default_workers(), kept=kept)


@app.command()
def bundle(run: Path, out: Path) -> None:
    """Write the bundled files of the agents `self-taught` and `medium`, and of their configs."""
    check_free(out)
    write_logs(out / "replay.parquet", history(read_logs(run / "games.parquet")))
    shutil.copy(run / "model.safetensors", out / "self-taught.safetensors")
    medium = out / "medium.safetensors"
    shutil.copy(run / f"points/{medium_checkpoint(run)}.safetensors", medium)
    write_logs(out / "medium.parquet", play_medium(medium, out / "played"))
    shutil.rmtree(out / "played")


if __name__ == "__main__":
    app()
