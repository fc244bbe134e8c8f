"""The tables of trained methods and of the bundled agents, from `results/`."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from pong_mcts.benchmark.compare import published_scores
from pong_mcts.benchmark.comparison import Comparison, tabulate
from pong_mcts.cli.benchmark import describe_tasks
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.ops.intervals import mean_of_runs
from pong_mcts.run.scores import Score
from results.candidates import CANDIDATES
from results.pages import interval_text, mean_return_text, table
from results.plan import SAME_AS_TUNED, SEARCHING_AGENTS, TUNED, USES_MORE, stored
from results.tuning import stored_tunings

TASK_HEADINGS = [f"`{task}`" for task in TASKS]
USES = {"bc": "visit counts", "pc": "hidden states", "muzero": "positions", "dyna": "positions"}
# What a policy learns to predict on `expert-small`, by the name of its runs.
TARGETS = {
    "bc tuned": "the action taken",
    "bc": "the visit counts",
    "pc-random": "the visit counts and an untrained encoder's features",
    "pc-positions": "the visit counts and the objects' positions and speeds",
    "pc": "the visit counts and the expert's hidden state",
}


@cache
def comparison() -> Comparison:
    return tabulate([*published_scores().values()])


def mean(scores: Sequence[Score]) -> float:
    return fmean(fmean(score.returns) for score in scores)


def returns_table() -> str:
    def row(title: str, name: str) -> list[str]:
        found, cells = comparison().methods[name], dict.fromkeys(TASKS, "")
        for task, cell in found.cells.items():
            cells[task] = f"{cell.mean_return.value:.1f}" + r"\*" * (cell.seeds == 1)
        return [title, *cells.values(), interval_text(found.iqm, 0) if found.iqm else ""]

    tasks, blank = describe_tasks(), [""] * (len(TASKS) + 1)
    rows = [
        ["the task's games", *(f"{tasks[task]['mean_return']:.1f}" for task in TASKS), ""],
        ["**From pixels and actions**", *blank],
        *(row(f"`{name} --tuned`", f"{name} tuned") for name in TUNED),
        ["**With more**", *blank],
        *(row(f"`{name}`, with {USES[name]}", name) for name in USES_MORE),
    ]
    return table(["Mean return", *TASK_HEADINGS, "Normalised IQM"], rows)


def settings_table() -> str:
    """The tuned settings that decide how much of its paper's idea a method keeps."""
    chosen, rows = {(t["method"], t["task"]): t["best"] for t in stored_tunings()}, []
    for name, setting in ("dt", "context"), ("filtered-bc", "share"), ("muzero", "cloning"):
        values = (f"{chosen[name, task][setting]:g}" for task in TASKS)
        rows.append([f"`{name} --{setting}`", *values])
    return table(["Setting", *TASK_HEADINGS], rows)


def states_table() -> str:
    rows = []
    for name, target in TARGETS.items():
        if returns := [score.returns for score in stored(name=name, task="expert-small")]:
            seeds = ", ".join(f"{seed:.1f}" for seed in np.mean(returns, axis=1))
            rows.append([target, mean_return_text(returns), seeds])
    return table(["The policy learns to predict", "Mean return", "Each seed"], rows)


def agents_table() -> str:
    rows = []
    for name in SEARCHING_AGENTS:
        (search,), (prior,) = stored(name=name), stored(name=f"{name} prior")
        gain = mean_of_runs([np.subtract(search.returns, prior.returns).tolist()])
        played = (mean_return_text([score.returns]) for score in (search, prior))
        rows.append([f"`{name}`", *played, interval_text(gain)])
    rows.append(["`random`", "", mean_return_text([stored(name="random")[0].returns]), ""])
    return table(["Agent", "With search", "Without", "Search adds"], rows)


def defaults_table() -> str:
    def cell(name: str, task: str) -> str:
        if not (default := stored(name=name, task=task)):
            return "as tuned" if task in SAME_AS_TUNED.get(name, ()) else ""
        gap = mean(default) - mean(stored(name=f"{name} tuned", task=task))
        return f"{mean(default):.1f} ({gap:+.1f})"

    rows = ([f"`{name}`", *(cell(name, task) for task in TASKS)] for name in TUNED)
    return table(["Default settings", *TASK_HEADINGS], rows)


def _settings(settings: dict[str, Any]) -> str:
    return "`" + " ".join(f"{name}={value:g}" for name, value in settings.items()) + "`"


def candidates_table() -> str:
    rows = ([f"`{name}`", "; ".join(map(_settings, found))] for name, found in CANDIDATES.items())
    return table(["Method", "Candidates"], rows, texts=2)


def chosen_table() -> str:
    rows = []
    for tuning in sorted(stored_tunings(), key=lambda tuning: [*TASKS].index(tuning["task"])):
        first_two = _settings(dict([*tuning["best"].items()][:2]))
        best = max(fmean(trial["returns"]) for trial in tuning["trials"] if trial["returns"])
        rows.append([f"`{tuning['task']}`", f"`{tuning['method']}`", first_two, f"{best:.1f}"])
    return table(["Task", "Method", "Chosen", "Return in the tuning games"], rows, texts=3)


def normalised_table() -> str:
    return comparison().to_markdown().split("\n\n")[0] + "\n"


def improvement_table() -> str:
    parts = comparison().to_markdown().split("\n\n")
    return next(part for part in parts if part.startswith("| Beats")) + "\n"
