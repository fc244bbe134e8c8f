"""Rewrite the generated tables and plots of the README, the card and the docs, from `results/`.

python scripts/write_figures.py
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from pong_mcts.benchmark.comparison import TUNED_PRIOR
from results import (
    baselines_report,
    benchmark_report,
    experiments_report,
    ope_report,
    self_taught_report,
    tuning_report,
)
from results.pages import ROOT, put_table, table
from results.plan import stored
from results.self_taught import REPORTED, SIZE

WAITS = {
    "cloning": "`train bc`, 400 updates",
    "quickstart": "`quickstart`",
    "build": "`build`, 12 games of `default` and `light`, one worker",
    "first-batch": "`build` of one game of `light`, then its first batch",
}


def speed(name: str) -> dict[str, Any]:
    return json.loads((ROOT / f"results/speed/{name}.json").read_bytes())


def waits_table() -> str:
    rows = []
    for name, work in WAITS.items():
        now, old, ratio = (speed(name)[side] for side in ("now", "0.2.0", "times_as_fast"))
        rows.append([work, now["seconds"], old["seconds"], ratio, now["gb"], old["gb"]])
    return table(["Work", "Seconds", "0.2.0", "Times as fast", "GB", "0.2.0"], rows)


def baseline(name: str, protocol: str = "sticky") -> str:
    return f"{baselines_report.mean_return(name, protocol).value:.1f}"


def headlines_table() -> str:
    methods = benchmark_report.comparison().methods
    iqms = {name: row.iqm.value for name, row in methods.items() if row.iqm}
    best = max(sorted(iqms.keys() - {"bc tuned", TUNED_PRIOR, "dyna"}), key=iqms.__getitem__)
    prior = f" ({iqms[TUNED_PRIOR]:.1f} without its search)" if best == "muzero tuned" else ""
    played = self_taught_report.scored(REPORTED)
    (early, _), (late, _) = min(played), max(played)
    gain = fmean(played[early, SIZE] - played[early, 0])
    plain, with_states = (
        fmean(r for s in stored(suite=suite, name=name, task="expert-small") for r in s.returns)
        for suite, name in (("hidden-states", "bc"), ("tuned", "pc tuned"))
    )
    rows = [
        (
            f"{plain:.1f} and {with_states:.1f}",
            "the return of a clone of 8 expert games, and of one that also learns to predict the "
            "expert's hidden states",
            "[Hidden states](docs/benchmark.md#hidden-states)",
        ),
        (
            f"{baseline('expert')} and {baseline('bc')}",
            "the return of the expert, and of a clone of all 72 of its training games",
            "[Baselines](docs/baselines.md#results)",
        ),
        (
            f"{iqms['bc tuned']:.1f} and {iqms[best]:.1f}",
            "the normalised score (IQM over all six tasks) of tuned cloning, and of "
            f"`{best.removesuffix(' tuned')}`{prior}, the best of the other tuned methods",
            "[The benchmark](docs/benchmark.md#results)",
        ),
        (
            f"{fmean(played[late, SIZE]):.1f}",
            "the return of the self-taught agent, which learned by search on one core, with an "
            "auxiliary loss on ball and paddle positions",
            "[Self-taught](docs/self-taught.md#scores)",
        ),
        (
            f"{gain:+.1f}",
            "what search adds to that agent's return, early in its training",
            "[Self-taught](docs/self-taught.md#scores)",
        ),
        (
            f"{speed('quickstart')['now']['seconds'] / 60:.1f} minutes",
            "how long `quickstart` takes on 2 cores to build games, train a clone and score it",
            "[Speed](docs/speed.md#what-people-wait-for)",
        ),
    ]
    return table(["Figure", "What it measures", "Details"], rows, texts=3)


def tables() -> dict[Path, list[str]]:
    """By the page that holds them."""
    docs = ROOT / "docs"
    return {
        ROOT / "README.md": [headlines_table()],
        ROOT / "dataset_card.md": [benchmark_report.normalised_table()],
        benchmark_report.PAGE: benchmark_report.tables(),
        tuning_report.PAGE: tuning_report.tables(),
        docs / "baselines.md": [baselines_report.results_table()],
        docs / "self-taught.md": [
            self_taught_report.ablation_table(),
            self_taught_report.scores_table(),
            self_taught_report.runs_table(),
        ],
        experiments_report.PAGE: experiments_report.tables(),
        ope_report.PAGE: ope_report.tables(),
        docs / "speed.md": [waits_table()],
    }


if __name__ == "__main__":
    ope_report.write_assets()
    for page, found in tables().items():
        for new in found:
            put_table(page, new)
    benchmark_report.draw()
    experiments_report.draw()
    ope_report.draw()
    baselines_report.plot().savefig(ROOT / "docs/scaling.png")
    self_taught_report.plot().savefig(ROOT / "docs/self-taught.png")
