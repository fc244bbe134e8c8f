"""DAgger (Ross et al., arXiv 1011.0686): are labels on a clone's games worth more than new demos?

    pong-mcts build data --episodes 20
    python examples/dagger.py data dagger

Both arms start from a clone of the first 8 training games, which are the task `expert-small`. Each
round gives both the same number of new labelled steps, and each trains on all that it has.
"""

import json
from pathlib import Path

import datasets
import numpy as np
import typer

import pong_mcts

GAMES_PER_ROUND = 4
VALIDATION_SEED = 1000  # The games that `tune` plays, which the benchmark never reports.


def main(
    data: str,
    out: Path,
    method: str = "bc",
    first_games: int = 8,
    rounds: int = 2,
    labels_per_round: int = 5_000,
    updates: int = 1_000,
    episodes: int = 8,
    max_steps: int = 27_000,
    seed: int = 0,
) -> None:
    config = "default" if method == "pc" else "light"  # Procedure cloning needs hidden states.
    demonstrations = pong_mcts.load(data, config)
    held_out = pong_mcts.load(data, config, "validation")
    game_starts = np.flatnonzero(np.array(demonstrations["step"][:]) == 0)
    first_rows = int(np.append(game_starts, len(demonstrations))[: first_games + 1][-1])
    if (needed := first_rows + rounds * labels_per_round) > len(demonstrations):
        raise typer.BadParameter(
            f"{data} has {len(demonstrations):,} training rows, and this needs {needed:,}."
        )
    results = []

    def train_and_score(arm: str, rows: datasets.Dataset, init: Path | None) -> Path:
        labels = len(rows) - first_rows
        run = out / f"{arm}-{labels}"
        splits = datasets.DatasetDict(train=rows, validation=held_out)
        pong_mcts.fit(method, splits, out=run, init=init, steps=updates, seed=seed)
        score = pong_mcts.evaluate(run, episodes, "sticky", VALIDATION_SEED, max_steps=max_steps)
        print(f"{run}: mean return {score.mean_return:.1f}", flush=True)
        results.append({"arm": arm, "labels": labels, "returns": score.returns})
        (out / "results.json").write_text(json.dumps(results))
        return run

    rows = demonstrations.take(first_rows)
    dagger = clone = train_and_score("start", rows, None)
    sizes = []
    for number in range(1, rounds + 1):
        games, length = out / f"games-{number}", labels_per_round // GAMES_PER_ROUND
        pong_mcts.collect(
            games,
            GAMES_PER_ROUND,
            agent=dagger,
            epsilon=0,
            max_steps=length,
            seed=100 * seed + number,
            workers=1,
        )
        labelled = pong_mcts.label(games, "expert", config=config)
        ids = np.array(labelled["episode_id"][:]) + 1_000 * number  # Each begins at 0.
        labelled = labelled.remove_columns("episode_id").add_column("episode_id", ids)
        rows = datasets.concatenate_datasets([rows, labelled])
        dagger = train_and_score("dagger", rows, dagger)
        sizes.append(len(rows))
    for size in sizes:
        clone = train_and_score("demonstrations", demonstrations.take(size), clone)


if __name__ == "__main__":
    typer.run(main)
