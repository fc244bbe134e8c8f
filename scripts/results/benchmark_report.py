"""The tables and the plot of docs/benchmark.md, from `results/`."""

import json
from functools import cache
from statistics import median

import numpy as np

from pong_mcts.benchmark.compare import published_scores
from pong_mcts.benchmark.comparison import TUNED_PRIOR, Cell, Comparison, tabulate
from pong_mcts.benchmark.grid import describe_tasks
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.train.methods import METHODS, find_method
from results.pages import ROOT, mean_return_text, table
from results.plan import stored
from results.tuning import tuned_table

PAGE = ROOT / "docs/benchmark.md"
# What a policy learns to predict, by the suite and the name of its runs.
LEARNED_FROM = {
    ("tuned", "bc tuned"): "the action taken (`bc --tuned`)",
    ("hidden-states", "bc"): "the visit counts (`bc`)",
    ("hidden-states", "pc-random"): "the visit counts and an untrained encoder's features",
    ("hidden-states", "pc-positions"): "the visit counts and the objects' positions and speeds",
    ("tuned", "pc tuned"): "the visit counts and the expert's hidden state (`pc --tuned`)",
}


@cache
def comparison() -> Comparison:
    return tabulate([score for score in published_scores().values() if score.method != "pc tuned"])


def shown(cell: Cell | None) -> str:
    if cell is None:
        return ""
    return "{:.1f} ({:.1f} to {:.1f})".format(*cell.mean_return) + r"\*" * (cell.seeds == 1)


def normalised_table() -> str:
    return comparison().to_markdown().split("\n\n")[0] + "\n"


def improvement_table() -> str:
    return comparison().to_markdown().split("\n\n")[2] + "\n"


def returns_table() -> str:
    found, tasks = comparison(), describe_tasks()
    rows = [["the task's games", *(f"{tasks[task]['mean_return']:.1f}" for task in found.tasks)]]
    for name, row in found.methods.items():
        rows.append([name, *(shown(row.cells.get(task)) for task in found.tasks)])
    return table(["Mean return", *(f"`{task}`" for task in found.tasks)], rows)


def settings_table() -> str:
    """The tuned settings that decide how much of its paper's idea a method keeps."""
    chosen, rows = tuned_table(), []
    for name, setting in ("dt", "context"), ("filtered-bc", "share"), ("muzero", "cloning"):
        values = (f"{chosen[name][task][setting]:g}" for task in TASKS)
        rows.append([f"`{name} --{setting}`", *values])
    return table(["Setting", *(f"`{task}`" for task in TASKS)], rows)


def costs_table() -> str:
    rows = []
    for name in METHODS:
        scores = stored(name=f"{name} tuned") or stored(suite="benchmark", name=name)
        if seconds := [score.seconds or 0 for score in scores]:
            usual = find_method(name).defaults()
            minutes = f"{median(seconds) / 60:.1f} (to {max(seconds) / 60:.1f})"
            rows.append([f"`{name}`", f"{usual['steps']:,}", usual["batch"], minutes])
    return table(["Method", "Updates", "Batch", "Core-minutes"], rows)


def states_table() -> str:
    rows = []
    for (suite, name), losses in LEARNED_FROM.items():
        if returns := [s.returns for s in stored(suite=suite, name=name, task="expert-small")]:
            means = np.mean(returns, axis=1)
            interval = mean_return_text(returns)
            rows.append([losses, len(returns), interval, f"{min(means):.1f} to {max(means):.1f}"])
    return table(["The policy learns from", "Seeds", "Mean return", "Range of the seeds"], rows)


def search_table() -> str:
    """Only the trainings whose weights have played both with search and without it."""
    groups = {f"`{task}`": (task, "tuned", "muzero tuned", TUNED_PRIOR) for task in TASKS}
    groups["`replay`, with the defaults"] = "replay", "search", "muzero", "muzero-prior"
    rows = []
    for title, (task, suite, *names) in groups.items():
        searches, priors = (stored(suite=suite, name=name, task=task) for name in names)
        if pairs := [(s, p) for s in searches for p in priors if s.record == p.record]:
            search, prior = np.mean([(s.returns, p.returns) for s, p in pairs], axis=2).T
            columns = ", ".join(f"{x:.1f}" for x in search), ", ".join(f"{x:.1f}" for x in prior)
            rows.append([title, *columns, f"{np.mean(search - prior):+.1f}"])
    return table(["Task", "With search", "The prior alone", "Search adds"], rows)


def d3rlpy_table() -> str:
    found = json.loads((ROOT / "results/d3rlpy.json").read_bytes())
    rows = []
    for name in ("ours", "d3rlpy"):
        batch, rate = found[name]["batch"], found[name]["updates_per_second"]
        rows.append([name, batch, rate, f"{batch * rate:,.0f}"])
    return table(["CQL", "Batch", "Updates a second", "Steps a second"], rows)


def tables() -> list[str]:
    results = normalised_table, improvement_table, returns_table, search_table
    return [make() for make in (*results, settings_table, costs_table, states_table, d3rlpy_table)]


def draw() -> None:
    comparison().plot(PAGE.with_suffix(".png"))
