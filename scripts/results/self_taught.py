"""Make the bundled weights and game logs from a run of the self-taught agent.

pong-mcts train expert --teacher none --out runs/self-taught
python scripts/results/self_taught.py runs/self-taught NEW_FOLDER
"""

import shutil
from dataclasses import replace
from pathlib import Path

import typer

from pong_mcts import evaluate, load_agent
from pong_mcts.dataset.configs import split_of
from pong_mcts.game.log import GameLog, Plan, read_logs, write_logs
from pong_mcts.game.play import draw_starts, play
from pong_mcts.run.collect import EPSILON
from pong_mcts.runtime.files import check_free
from pong_mcts.runtime.processes import default_workers

SEED, MEDIUM_GAMES = 2027, 50
FIRST_IDS = {"medium": 1000, "replay": 2000}  # Apart from each other's, and from the expert's.


def medium_checkpoint(run: Path) -> Path:
    """The first checkpoint that scores from -5 to +5, in 16 games that are never reported."""
    for path in sorted(run.glob("points/*.safetensors"), key=lambda path: int(path.stem)):
        played = evaluate(load_agent(path), 16, "sticky", 1000, workers=default_workers())
        if abs(played.mean_return) <= 5:
            return path
    raise SystemExit("No checkpoint scores from -5 to +5.")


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


def bundle(run: Path, out: Path) -> None:
    """Write the bundled files of the agents `self-taught` and `medium`, and of their configs."""
    check_free(out)
    write_logs(out / "replay.parquet", history(read_logs(run / "games.parquet")))
    shutil.copy(run / "model.safetensors", out / "self-taught.safetensors")
    medium = out / "medium.safetensors"
    shutil.copy(medium_checkpoint(run), medium)
    write_logs(out / "medium.parquet", play_medium(medium, out / "played"))
    shutil.rmtree(out / "played")


if __name__ == "__main__":
    typer.run(bundle)
