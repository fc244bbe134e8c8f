"""Rewrite the tables of the README, docs/results.md and results/README.md, and the plot.

python scripts/write_figures.py
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from bench import interfaces
from results import benchmark_tables as benchmark
from results import ope_tables as ope
from results.pages import ROOT, put_table, table
from results.plan import RESULTS, TUNED, stored


def read(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_bytes())


def headlines_table() -> str:
    def mean(name: str, **wanted: str) -> float:
        return benchmark.mean(stored(name=name, **wanted))

    best = max(mean(f"{name} tuned") for name in TUNED)
    gain = mean("pc", task="expert-small") - mean("bc", task="expert-small")
    figures = {
        f"{mean('expert'):.1f}": "the expert's mean return",
        f"{mean('bc', task='expert'):.1f}": "the mean return of a clone of its 72 training games",
        f"{gain:+.1f}": "what predicting its hidden states adds to a clone of only 8 games",
        f"{best:.1f}": "the mean return over all six tasks of the best method that is `tuned`",
        f"{mean('dyna'):.1f}": "the same for `dyna`, which is given the objects' positions",
    }
    return table(["Figure", "What it measures"], figures.items(), texts=2)


def curve_table(name: str, title: str) -> str:
    points = read(f"experiments/{name}")
    returns = (f"{fmean(point['returns']):.1f}" for point in points)
    return table([title, *(f"{point['steps']:,}" for point in points)], [["Mean return", *returns]])


def tables() -> dict[Path, list[str]]:
    """By the page that holds them."""
    speed = read("speed")
    return {
        ROOT / "README.md": [headlines_table()],
        ROOT / "docs/results.md": [
            benchmark.returns_table(),
            benchmark.settings_table(),
            benchmark.states_table(),
            benchmark.agents_table(),
            curve_table("dyna_from_scratch", "Steps from no data"),
            curve_table("offline_to_online", "Steps added to the task"),
            ope.correlations_table(),
            interfaces.table(speed),
        ],
        RESULTS / "README.md": [
            benchmark.normalised_table(),
            benchmark.improvement_table(),
            benchmark.defaults_table(),
            benchmark.candidates_table(),
            benchmark.chosen_table(),
            ope.scores_table(),
            ope.policies_table(),
            interfaces.table(
                speed, [row for row in speed["rows"] if row not in interfaces.IN_THE_DOCS]
            ),
        ],
    }


if __name__ == "__main__":
    ope.write_assets()
    for page, found in tables().items():
        for new in found:
            put_table(page, new)
    benchmark.comparison().plot(ROOT / "docs/benchmark.png")
