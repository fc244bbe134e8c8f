"""Make each of the benchmark's reported runs that has no score under `results/` yet.

    python scripts/run_grid.py [--method cql] [--task replay] [--seed 0]

Each takes one core, so start it once for each core, with other options. Runs stay in `runs/`.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import typer

import pong_mcts
from pong_mcts.benchmark.runs import score_run
from pong_mcts.benchmark.scores import Trial
from pong_mcts.train.methods import METHODS

ROOT = Path(__file__).parents[1]
GRID, STATES, HARDER = (ROOT / "results" / n for n in ("benchmark", "hidden-states", "harder"))
THRICE = "replay", "medium", "medium-expert"
# `pc` with one of its two further losses left out.
ABLATIONS = {"pc-states": {"line_weight": 0}, "pc-line": {"latent_weight": 0}}
CARRIED_OVER = "bc", "pc", "cql"
PROTOCOLS = "small-opponent", "small-paddle", "small-paddles", "whammy"


class Run(NamedTuple):
    """One score to make. `name` is a method's, or an ablation's."""

    name: str
    task: str
    seed: int
    protocol: str = "sticky"

    @property
    def result(self) -> Path:
        if self.protocol != "sticky":
            return HARDER / f"{self.name}.{self.protocol}.json"
        folder = STATES if self.name in ABLATIONS else GRID
        return folder / f"{self.name}.{self.task}.{self.seed}.json"

    def make(self) -> None:
        folder = ROOT / "runs" / "benchmark" / f"{self.name}.{self.task}.{self.seed}"
        settings: dict[str, Any] = ABLATIONS.get(self.name, {})
        method = "pc" if settings else self.name
        pong_mcts.fit(method, task=self.task, out=folder, seed=self.seed, resume=True, **settings)
        score = score_run(folder, Trial(self.protocol))
        score.write(self.result)
        print(*self, f"{score.seconds} s", f"{sum(score.returns) / len(score.returns):.1f}")


def planned() -> Iterator[Run]:
    for task, offered in pong_mcts.TASKS.items():
        for name in METHODS:
            if name != "pc" or "hidden_state" in offered.columns:
                asks_about_states = task == "expert-small" and name in ("bc", "pc")
                seeds = 5 if asks_about_states else 3 if task in THRICE else 1
                yield from (Run(name, task, seed) for seed in range(seeds))
    yield from (Run(name, "expert-small", seed) for name in ABLATIONS for seed in range(5))
    yield from (Run(name, "expert", 0, p) for name in CARRIED_OVER for p in PROTOCOLS)


def main(method: str | None = None, task: str | None = None, seed: int | None = None) -> None:
    torch.set_num_threads(1)
    for run in planned():
        asked = zip((method, task, seed), run, strict=False)
        if all(wanted in (None, own) for wanted, own in asked) and not run.result.exists():
            run.make()


if __name__ == "__main__":
    typer.run(main)
