"""Every run that the docs report, and the file under `results/` that holds each one's score."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pong_mcts.dataset.tasks import TASKS
from pong_mcts.run.scores import NO_TASK, Score, read_score
from pong_mcts.train.method import Method
from results.candidates import CANDIDATES
from results.controls import ObjectPositions, RandomFeatures
from results.pages import ROOT

RESULTS, RUNS = ROOT / "results", ROOT / "runs"
SEEDS = range(3)
# The first group of the table learns from pixels and actions alone, with tuned settings.
TUNED = [name for name in CANDIDATES if name != "pc"]
# The second group has default settings, and uses more. Only two tasks offer the search's columns.
USES_MORE = {
    "bc": ("expert", "expert-small"),
    "pc": ("expert", "expert-small"),
    "muzero": tuple(TASKS),
    "dyna": tuple(TASKS),
}
# On these tasks a method's defaults are its tuned settings, so they need no run of their own.
SAME_AS_TUNED = {
    "bc": ("medium-expert",),
    "filtered-bc": ("medium", "replay"),
    "impala": ("noisy", "medium-expert"),
    "bcq": ("expert-small", "medium-expert"),
    "cql": ("expert", "expert-small", "medium"),
    "iql": ("medium", "replay"),
    "dt": ("noisy",),
}
CHECKED_AGAIN = {("bc", "replay")}  # Its first seed was over 3 points below the tuned cell.
# Procedure cloning with another target in place of the hidden state.
CONTROLS = {"pc-random": RandomFeatures, "pc-positions": ObjectPositions}
SEARCHING_AGENTS = "expert", "self-taught", "medium"


class Reported(NamedTuple):
    """One score to make, on the benchmark's games.

    Attributes:
        suite: Its folder under `results/`.
        name: Its row in a table.
        method: For `fit`, or the name of a bundled agent if the task is `NO_TASK`.
        settings: For `fit`, or for `load_agent`.
    """

    suite: str
    name: str
    method: str | type[Method]
    settings: Mapping[str, Any]
    task: str = NO_TASK
    seed: int = 0

    @property
    def folder(self) -> Path:
        """Where it is trained."""
        return RUNS / f"{self.name.replace(' ', '-')}.{self.task}.{self.seed}"

    @property
    def file(self) -> str:
        return f"{self.suite}/{self.folder.name}.json"


def planned() -> Iterator[Reported]:
    for task in TASKS:
        for name in TUNED:
            for seed in range(5) if (name, task) == ("bc", "expert-small") else SEEDS:
                yield Reported("tuned", f"{name} tuned", name, {"tuned": True}, task, seed)
            if task not in USES_MORE.get(name, ()) + SAME_AS_TUNED.get(name, ()):
                for seed in SEEDS if (name, task) in CHECKED_AGAIN else [0]:
                    yield Reported("defaults", name, name, {}, task, seed)
    for name, tasks in USES_MORE.items():
        for task in tasks:
            yield from (Reported("benchmark", name, name, {}, task, seed) for seed in SEEDS)
    for name, control in CONTROLS.items():
        yield from (Reported("controls", name, control, {}, "expert-small", seed) for seed in SEEDS)
    yield Reported("agents", "random", "random", {})
    for name in SEARCHING_AGENTS:
        yield Reported("agents", name, name, {})
        yield Reported("agents", f"{name} prior", name, {"simulations": 0})


def stored(**wanted: object) -> list[Score]:
    """The scores in `results/` of the planned runs whose fields have the `wanted` values."""
    runs = (run for run in planned() if all(getattr(run, k) == v for k, v in wanted.items()))
    return [read_score(path) for run in runs if (path := RESULTS / run.file).exists()]
