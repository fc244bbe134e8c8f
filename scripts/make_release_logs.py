"""Play the release's games with the bundled expert, and write their logs.

    python scripts/make_release_logs.py NEW_FILE

The bundled `pong_mcts/assets/games.parquet` is this script's output. Every game that is played
is kept, whatever its score.
"""

import shutil
from pathlib import Path

import typer

from pong_mcts.agents.load import load_agent
from pong_mcts.dataset.collect import EPSILON, play_and_keep
from pong_mcts.dataset.schema import split_of
from pong_mcts.game.log import Plan, write_logs
from pong_mcts.game.play import draw_starts
from pong_mcts.processes import default_workers

SEED = 2026
DEFAULT_GAMES = 120


def release_plans() -> list[Plan]:
    starts = draw_starts(DEFAULT_GAMES, "sticky", SEED, "collect")
    return [Plan(i, start, EPSILON, split=split_of(i)) for i, start in enumerate(starts)]


def main(out: Path) -> None:
    if out.exists():
        raise typer.BadParameter(f"{out} already exists.")
    kept = out.with_name(f".{out.name}.games")
    write_logs(out, play_and_keep(load_agent("expert"), release_plans(), kept, default_workers()))
    shutil.rmtree(kept)


if __name__ == "__main__":
    typer.run(main)
