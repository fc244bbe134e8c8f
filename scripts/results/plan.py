"""Every run that the docs report, and the file under `results/` that holds each one's score."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pong_mcts.benchmark.comparison import TUNED_PRIOR
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.run.scores import NO_TASK, Score, read_score
from pong_mcts.train.method import Method
from results.candidates import CANDIDATES
from results.controls import ObjectPositions, RandomFeatures
from results.pages import ROOT

RESULTS, RUNS = ROOT / "results", ROOT / "runs"

# Procedure cloning with another target in place of the hidden state.
CONTROLS = {"pc-random": RandomFeatures, "pc-positions": ObjectPositions}
BOTH_LOSSES = {"latent_weight": 1.0, "pv_weight": 0.5}
BASELINE_PROTOCOLS = "v4", "sticky"
GAME_COUNTS = 1, 2, 8
HOUR_OF_IMPALA = {
    "steps": 3_600_000,
    "late_discount": 0.995,
    "entropy": [[0, 0.005], [700_000, 0.005], [2_300_000, 0.001], [3_600_000, 0.0002]],
    "num_envs": 64,
    "batch": 512,
    "passes": 3,
    "learning_rate": 0.0015,
    "weight_decay": 0.03,
    "newton_schulz_steps": 3,
}
# For docs/baselines.md: the method, its settings and the number of seeds, by the row's name.
BASELINES: dict[str, tuple[str | None, dict[str, Any], int]] = {
    "expert": (None, {}, 1),
    "random": (None, {}, 1),
    "bc": ("bc", {}, 3),
    "lstm": ("bc", {"core": "normal"}, 3),
    "pc": ("pc", BOTH_LOSSES, 3),
    "bc-mixed": ("bc", {"config": "mixed", "labels": "action"}, 3),
    "impala-offline": ("impala", {"cloning": 0.3}, 3),
    "bc-2": ("bc", {"games": 2, "spread": False}, 1),
    **{
        f"{method}-on-{games}": (
            method,
            {"games": games, "spread": False, "steps": 1000, **losses},
            3 if games == 8 else 1,
        )
        for games in GAME_COUNTS
        for method, losses in (("bc", {}), ("pc", BOTH_LOSSES))
    },
    "impala-online": ("impala", {"online": True}, 1),
    "impala-hour": ("impala", {"online": True, "workers": 1, **HOUR_OF_IMPALA}, 1),
    "impala-tuned": (
        "impala",
        {"online": True, "init": str(RUNS / f"bc-2.{NO_TASK}.0"), "steps": 1_000_000},
        1,
    ),
}


class Reported(NamedTuple):
    """One score to make.

    Attributes:
        suite: Its folder under `results/`.
        name: Its row in a table.
        method: For `fit`. With `None`, nothing is trained, and `name` is a bundled agent.
        simulations: For a method that searches. With 0, its prior plays alone.
    """

    suite: str
    name: str
    method: str | type[Method] | None
    settings: Mapping[str, Any]
    task: str
    seed: int
    protocol: str = "sticky"
    simulations: int | None = None

    @property
    def folder(self) -> Path:
        """Where it is trained. A run and its prior share their weights."""
        return RUNS / f"{self._stem.removesuffix('-prior')}.{self.task}.{self.seed}"

    @property
    def file(self) -> str:
        where = self.protocol if self.suite == "baselines" else self.task
        return f"{self.suite}/{self._stem}.{where}.{self.seed}.json"

    @property
    def _stem(self) -> str:
        return self.name.replace(" ", "-")


def planned() -> Iterator[Reported]:
    tuned = {"tuned": True}
    for task in TASKS:
        for name in (name for name in CANDIDATES if name != "pc" or task == "expert-small"):
            for seed in range(5 if task == "expert-small" and name in ("bc", "pc") else 3):
                yield Reported("tuned", f"{name} tuned", name, tuned, task, seed)
                if name == "muzero":
                    yield Reported("tuned", TUNED_PRIOR, name, tuned, task, seed, simulations=0)
            yield Reported("defaults", name, name, {}, task, 0)
        for seed in range(3):
            yield Reported("benchmark", "dyna", "dyna", {}, task, seed)
    for seed in range(5):
        yield Reported("hidden-states", "bc", "bc", {}, "expert-small", seed)
    for name, control in CONTROLS.items():
        for seed in range(3):  # They play greedily, as the tuned `pc` does.
            yield Reported("hidden-states", name, control, {"temperature": 0}, "expert-small", seed)
    for seed in range(3):
        yield Reported("search", "muzero", "muzero", {}, "replay", seed)
        yield Reported("search", "muzero-prior", "muzero", {}, "replay", seed, simulations=0)
    for name, (method, settings, seeds) in BASELINES.items():
        if method and name != "impala-hour":  # They were measured without the fast paths.
            settings = settings | {"sparse_encoder": False, "newton_schulz_steps": 5}
        for seed in range(seeds):
            for protocol in BASELINE_PROTOCOLS:
                yield Reported("baselines", name, method, settings, NO_TASK, seed, protocol)


def stored(**wanted: object) -> list[Score]:
    """The scores in `results/` of the planned runs whose fields have the `wanted` values."""
    runs = (run for run in planned() if all(getattr(run, k) == v for k, v in wanted.items()))
    return [read_score(path) for run in runs if (path := RESULTS / run.file).exists()]
