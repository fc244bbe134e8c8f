"""Play the release's games with the bundled expert, and write their logs.

    python scripts/results/make_release_logs.py NEW_FILE

The bundled `pong_mcts/assets/games.parquet` is this script's output. Every game that is played
is kept, whatever its score.
"""

import shutil
from pathlib import Path

import typer

from pong_mcts.agents.expert import Expert
from pong_mcts.dataset.configs import split_of
from pong_mcts.game.log import Plan, write_logs
from pong_mcts.game.play import draw_starts, play
from pong_mcts.run.collect import EPSILON
from pong_mcts.run.load import load_agent
from pong_mcts.runtime.processes import default_workers

SEED = 2026
DEFAULT_GAMES = 90
# `mixed` plays ten games at each rate of random actions, so each split has every rate.
MIXED_EPSILONS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.95)


def release_plans() -> list[Plan]:
    kinds = [(EPSILON, "default")] * DEFAULT_GAMES
    kinds += [(epsilon, "mixed") for epsilon in MIXED_EPSILONS for _ in range(10)]
    starts = draw_starts(len(kinds), "sticky", SEED, "collect")
    return [Plan(i, starts[i], *kind, split_of(i)) for i, kind in enumerate(kinds)]


def main(out: Path) -> None:
    if out.exists():
        raise typer.BadParameter(f"{out} already exists.")
    kept = out.with_name(f".{out.name}.games")
    loaded = load_agent("expert")
    expert = Expert(loaded.model, plain_puct=True)  # The floating-point path of the released games.
    expert.sha256 = loaded.sha256
    logs = play(expert, release_plans(), workers=default_workers(), kept=kept)
    write_logs(out, logs)
    shutil.rmtree(kept)


if __name__ == "__main__":
    typer.run(main)
