"""The tables and the plot of docs/benchmark.md, from `results/`."""

import json
from functools import cache
from statistics import fmean, median

import numpy as np

from pong_mcts.benchmark.compare import published_scores
from pong_mcts.benchmark.comparison import TUNED_PRIOR, Cell, Comparison, tabulate
from pong_mcts.benchmark.grid import describe_tasks
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.train.methods import METHODS, find_method
from results.pages import ROOT, mean_return_text, table
from results.plan import HARDER_PROTOCOLS, stored

PAGE = ROOT / "docs/benchmark.md"
# What a policy learns to predict, by the name of its runs.
LEARNED_FROM = {
    "bc tuned": "the action taken, tuned (`bc --tuned`)",
    "bc": "the visit counts (`bc`)",
    "pc-states": "the visit counts and the hidden state (`pc --pv-weight 0`)",
    "pc-line": "the visit counts and the principal variation (`pc --latent-weight 0`)",
    "pc": "all three (`pc`)",
    "pc tuned": "the best of three weightings (`pc --tuned`)",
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


def costs_table() -> str:
    rows = []
    for name in METHODS:
        if seconds := [score.seconds or 0 for score in stored(suite="benchmark", name=name)]:
            usual = find_method(name).defaults()
            minutes = f"{median(seconds) / 60:.1f} (to {max(seconds) / 60:.1f})"
            rows.append([f"`{name}`", f"{usual['steps']:,}", usual["batch"], minutes])
    return table(["Method", "Updates", "Batch", "Core-minutes"], rows)


def states_table() -> str:
    rows = []
    for name, losses in LEARNED_FROM.items():
        if returns := [score.returns for score in stored(name=name, task="expert-small")]:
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


def harder_table() -> str:
    rows, protocols = [], ("sticky", *HARDER_PROTOCOLS)
    for name in METHODS:
        scores = stored(name=name, task="expert", seed=0)
        if len(scores) == len(protocols):
            rows.append([f"`{name}`", *(f"{fmean(score.returns):.1f}" for score in scores)])
    return table(["Trained on `expert`", *(f"`{protocol}`" for protocol in protocols)], rows)


def d3rlpy_table() -> str:
    found = json.loads((ROOT / "results/d3rlpy.json").read_bytes())
    found["ours"]["returns"] = stored(name="cql", task="replay", seed=0)[0].returns
    rows = []
    for name in ("ours", "d3rlpy"):
        batch, rate, returns = (found[name][k] for k in ("batch", "updates_per_second", "returns"))
        rows.append([name, batch, rate, f"{batch * rate:,.0f}", f"{fmean(returns):.1f}"])
    return table(["CQL", "Batch", "Updates a second", "Steps a second", "Mean return"], rows)


def tables() -> list[str]:
    results = normalised_table, improvement_table, returns_table, search_table
    return [make() for make in (*results, costs_table, states_table, harder_table, d3rlpy_table)]


def draw() -> None:
    comparison().plot(PAGE.with_suffix(".png"))
