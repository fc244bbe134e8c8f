"""What results/ope/ gives: the package's copy of it, and its tables."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.ope.policies import POLICIES, TRUTH_FILE, BundledPolicy
from pong_mcts.ope.scores import ESTIMATES_FILE, HEADING, stored_scores
from pong_mcts.runtime.files import write_json
from results.ope_policies import NAMED, RUNS
from results.ope_scores import FOLDER, REPORTED_TASKS
from results.pages import table


def read(name: str) -> dict[str, Any]:
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def truth(name: str) -> dict[str, Any]:
    returns = np.array(read(f"truth/{name}")["returns"], float)
    points = 42 - abs(returns)  # The winner has 21.
    value, root = returns.sum() / points.sum(), len(returns) ** 0.5
    figures = {
        "mean_return": returns.mean(),
        "mean_return_error": returns.std(ddof=1) / root,
        "point_value": value,
        # The standard error of a ratio of means, by the delta method.
        "point_value_error": (returns - value * points).std(ddof=1) / root / points.mean(),
    }
    return {"split": NAMED[name].split} | {k: round(float(v), 4) for k, v in figures.items()}


def assets() -> dict[Path, dict[str, Any]]:
    """The files that ship in the package, by their path."""
    estimates = {}
    for task in REPORTED_TASKS:
        record = read(task)
        rows = {name: found["estimates"] for name, found in record["estimators"].items()}
        estimates[task] = {"task_hash": record["task_hash"], "estimates": rows}
    return {TRUTH_FILE: {name: truth(name) for name in sorted(NAMED)}, ESTIMATES_FILE: estimates}


def write_assets() -> None:
    """Also updates `POLICIES`, which the tables read."""
    for path, content in assets().items():
        write_json(path, content)
    POLICIES.update({name: BundledPolicy(name, **truth(name)) for name in sorted(NAMED)})


def scores_table() -> str:
    rows = [
        [f"`{task}`", f"`{name}`", *score.row()[1:]]
        for task in REPORTED_TASKS
        for name, score in stored_scores(task).items()
    ]
    return table(["Task", *HEADING], rows, texts=2)


def correlations_table() -> str:
    found = [stored_scores(task) for task in REPORTED_TASKS]
    rows = ([f"`{name}`", *(scores[name].row()[1] for scores in found)] for name in found[0])
    return table(["Rank correlation", *(f"`{task}`" for task in REPORTED_TASKS)], rows)


def policies_table() -> str:
    rows = []
    for name, policy in sorted(POLICIES.items(), key=lambda item: -item[1].point_value):
        run, updates, _ = NAMED[name]
        origin = f"the prior of `{run}`"
        if run in RUNS:
            method, task, settings = RUNS[run]
            stage = f"{updates:,} of {settings['steps']:,}"
            origin = f"`{method}` on `{task}`, {stage} updates"
        mean = f"{policy.mean_return:.1f} ± {policy.mean_return_error:.1f}"
        value = f"{policy.point_value:.3f} ± {policy.point_value_error:.3f}"
        rows.append([f"`{name}`", policy.split, origin, mean, value])
    return table(["Policy", "Split", "Origin", "Mean return", "Point value"], rows, texts=3)
