"""How much does `dyna` gain from games of its own, after a task's games or after none?

    python examples/offline_to_online.py runs/online --task medium --rounds 4
    python examples/offline_to_online.py runs/scratch

Each round plays more games, learns the dynamics afresh from all games so far, and goes on training
the same policy inside the new model. With a task, the first policy is trained on its games alone.
Without one, the first round plays at random.
"""

import json
from pathlib import Path
from typing import Any

import typer

import pong_mcts

GAMES_PER_ROUND = 8  # `collect` would put a ninth game in the validation split.
VALIDATION_SEED = 1000  # The games that `tune` plays, which the benchmark never reports.


def main(
    out: Path,
    task: str | None = None,
    steps: int = 100_000,
    rounds: int = 5,
    updates: int = 3_200,
    epsilon: float = 0.02,
    episodes: int = 10,
    max_steps: int = 27_000,
    seed: int = 0,
) -> None:
    out.mkdir(parents=True)
    own_games: list[Any] = []
    run: Path | None = None
    played, results = 0, []
    for number in range(0 if task else 1, rounds + 1):
        if number > 0:
            games, rounds_left = out / f"games-{number}", rounds + 1 - number
            manifest = pong_mcts.collect(
                games,
                GAMES_PER_ROUND,
                agent=run or "random",
                epsilon=epsilon,
                max_steps=(steps - played) // rounds_left // GAMES_PER_ROUND,
                seed=100 * seed + number,
                workers=1,
            )
            played += manifest["configs"]["light"]["splits"]["train"]["rows"]
            own_games.append((games, "light"))

        init, run = run, out / f"round-{number}"
        source = own_games or None
        pong_mcts.fit("dyna", source, task=task, out=run, init=init, steps=updates, seed=seed)

        score = pong_mcts.evaluate(run, episodes, "sticky", VALIDATION_SEED, max_steps=max_steps)
        print(f"After {played:,} steps of its own: mean return {score.mean_return:.1f}", flush=True)
        results.append({"steps": played, "returns": score.returns})
        (out / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    typer.run(main)
