"""The table of docs/baselines.md, and its plot, from `results/`."""

import json
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from run_baselines import PROTOCOLS, RESULTS, SIZES

from pong_mcts.ops.intervals import mean_of_runs

TITLES = {
    "expert": "the expert, 50 simulations",
    "bc": "cloning",
    "lstm": "cloning, layer-norm LSTM",
    "pc": "procedure cloning, the search",
    "pc-future": "procedure cloning, next hidden states",
    "bc-mixed": "cloning `mixed`'s actions",
    "impala-offline": "offline IMPALA on `mixed`",
    "bc-2": "cloning 2 games",
    "impala-tuned": "online IMPALA from that clone, 1M steps",
    "impala-online": "online IMPALA from nothing, 2.5M steps",
    "random": "random play",
}
Run = dict[str, Any]


def runs_of(name: str) -> list[Run]:
    return [json.loads(path.read_bytes()) for path in sorted(RESULTS.glob(f"{name}.*.json"))]


def interval(runs: list[Run], protocol: str) -> tuple[float, float, float]:
    """The mean return and its 95% interval, from resampling runs and then each run's games."""
    return mean_of_runs([run["returns"][protocol] for run in runs])


def row(title: str, runs: list[Run]) -> str:
    trained = [run for run in runs if "results" in run]
    accuracies = [a for run in trained if (a := run["results"].get("accuracy")) is not None]
    cells = [
        title,
        str(len(trained) or ""),
        *("{:.1f} ({:.1f} to {:.1f})".format(*interval(runs, p)) for p in PROTOCOLS),
        f"{np.mean(accuracies):.1%}" if accuracies else "",
    ]
    return f"| {' | '.join(cells)} |\n"


def table() -> str:
    return (
        "| Player | Seeds | `v4` | `sticky` | Accuracy |\n| --- | ---: | ---: | ---: | ---: |\n"
    ) + "".join(row(title, runs) for name, title in TITLES.items() if (runs := runs_of(name)))


def plot() -> Figure:
    figure = Figure((8, 3.2), dpi=110, layout="constrained")
    for panel, protocol in zip(figure.subplots(1, 2, sharey=True), PROTOCOLS, strict=True):
        for method, label, nudge in ("bc", "cloning", 0.97), ("pc", "procedure cloning", 1.03):
            groups = [runs_of(name) for name in (*(f"{method}-on-{n}" for n in SIZES), method)]
            games = np.array([runs[0]["results"]["train_games"] for runs in groups])
            mean, low, high = np.array([interval(runs, protocol) for runs in groups]).T
            panel.errorbar(games * nudge, mean, [mean - low, high - mean], marker="o", label=label)
        panel.set(title=protocol, xscale="log", xlabel="games trained on")
        panel.set_xticks(games, [str(count) for count in games])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    figure.axes[0].set_ylabel("mean return")
    figure.axes[0].legend(loc="lower right")
    return figure
