"""`dyna` from no data: how well can it play after 100,000 steps of its own?

    python examples/dyna_from_scratch.py runs/scratch

The first round plays at random. Each round adds its games to the data, learns the dynamics afresh
from all of them, and goes on training the same policy inside the new model.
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
    steps: int = 100_000,
    rounds: int = 5,
    updates: int = 1_600,
    last_updates: int = 4_000,
    epsilon: float = 0.1,
    episodes: int = 10,
    max_steps: int = 27_000,
    seed: int = 0,
) -> None:
    out.mkdir(parents=True)
    sources: list[Any] = []
    run: Path | None = None
    played, results = 0, []
    for number in range(1, rounds + 1):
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
        sources.append((games, "light"))

        init, run = run, out / f"round-{number}"
        length = last_updates if number == rounds else updates
        pong_mcts.fit("dyna", sources, out=run, init=init, steps=length, seed=seed)

        score = pong_mcts.evaluate(run, episodes, "sticky", VALIDATION_SEED, max_steps=max_steps)
        print(f"After {played:,} steps: mean return {score.mean_return:.1f}", flush=True)
        results.append({"steps": played, "returns": score.returns})
        (out / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    typer.run(main)
