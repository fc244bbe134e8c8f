"""Offline to online: how fast does `cql` pass its data, once it may play games of its own?

    pong-mcts train cql --task medium --steps 3000 --lr 0.0025 --alpha 0.02 --out runs/cql
    python examples/offline_to_online.py runs/cql runs/online

Each round collects epsilon-greedy games, adds them to the offline data, and goes on training the
same Q-network and target network. The conservative penalty is weaker than it was offline, because
an overrated action now gets tried and corrected.
"""

import json
from pathlib import Path
from typing import Any

import typer

import pong_mcts

GAMES_PER_ROUND = 8  # `collect` would put a ninth game in the validation split.
VALIDATION_SEED = 1000  # The games that `tune` plays, which the benchmark never reports.


def main(
    run: Path,
    out: Path,
    data: str | None = None,
    rounds: int = 8,
    steps_per_round: int = 25_000,
    updates: int = 800,
    alpha: float = 0.003,
    epsilon: float = 0.1,
    episodes: int = 8,
    max_steps: int = 27_000,
    seed: int = 0,
) -> None:
    out.mkdir(parents=True)
    sources: list[Any] = [(data, "medium")]
    new_steps, results = 0, []

    def score(run: Path) -> None:
        games = pong_mcts.evaluate(run, episodes, "sticky", VALIDATION_SEED, max_steps=max_steps)
        print(f"{run}, {new_steps:,} new steps: mean return {games.mean_return:.1f}", flush=True)
        results.append({"new_steps": new_steps, "returns": games.returns})
        (out / "results.json").write_text(json.dumps(results))

    score(run)
    for number in range(1, rounds + 1):
        games = out / f"games-{number}"
        manifest = pong_mcts.collect(
            games,
            GAMES_PER_ROUND,
            agent=run,
            epsilon=epsilon,
            max_steps=steps_per_round // GAMES_PER_ROUND,
            seed=100 * seed + number,
            workers=1,
        )
        new_steps += manifest["configs"]["light"]["splits"]["train"]["rows"]
        sources.insert(0, (games, "light"))
        init, run = run, out / f"round-{number}"
        settings: dict[str, Any] = {"steps": updates, "lr": 0.0025, "alpha": alpha, "seed": seed}
        pong_mcts.fit("cql", sources, out=run, init=init, **settings)
        score(run)


if __name__ == "__main__":
    typer.run(main)
