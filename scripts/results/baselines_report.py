"""The table of docs/baselines.md, and its plot, from `results/`."""

import numpy as np
from matplotlib.figure import Figure

from pong_mcts.ops.intervals import Interval, mean_of_runs
from pong_mcts.run.scores import MAX_RETURN
from results.pages import table
from results.plan import BASELINE_PROTOCOLS, GAME_COUNTS, stored

TITLES = {
    "expert": "the expert, 50 simulations",
    "bc": "cloning",
    "lstm": "cloning, layer-norm LSTM",
    "pc": "procedure cloning, the search",
    "bc-mixed": "cloning `mixed`'s actions",
    "impala-offline": "offline IMPALA on `mixed`",
    "bc-2": "cloning 2 games",
    "impala-tuned": "online IMPALA from that clone, 1M steps",
    "impala-online": "online IMPALA from nothing, 2.5M steps",
    "impala-hour": "online IMPALA from nothing, 3.6M steps, rising discount",
    "random": "random play",
}


def mean_return(name: str, protocol: str) -> Interval:
    scores = stored(suite="baselines", name=name, protocol=protocol)
    return mean_of_runs([score.returns for score in scores]).clipped(-MAX_RETURN, MAX_RETURN)


def training_results(name: str) -> list[dict[str, float]]:
    scores = stored(suite="baselines", name=name, protocol="sticky")
    return [score.record["results"] for score in scores if score.record]


def results_table() -> str:
    rows = []
    for name, title in TITLES.items():
        trained = training_results(name)
        accuracies = [run["accuracy"] for run in trained if run.get("accuracy") is not None]
        means = [
            "{:.1f} ({:.1f} to {:.1f})".format(*mean_return(name, p)) for p in BASELINE_PROTOCOLS
        ]
        accuracy = f"{np.mean(accuracies):.1%}" if accuracies else ""
        rows.append([title, len(trained) or "", *means, accuracy])
    return table(["Player", "Seeds", "`v4`", "`sticky`", "Accuracy"], rows)


def plot() -> Figure:
    figure = Figure((8, 3.2), dpi=110, layout="constrained")
    for panel, protocol in zip(figure.subplots(1, 2, sharey=True), BASELINE_PROTOCOLS, strict=True):
        for method, label, nudge in ("bc", "cloning", 0.97), ("pc", "procedure cloning", 1.03):
            names = *(f"{method}-on-{n}" for n in GAME_COUNTS), method
            # A stored record has the games' ids, or only their number.
            trained_on = [training_results(name)[0]["train_games"] for name in names]
            games = np.array([len(ids) if isinstance(ids, list) else ids for ids in trained_on])
            mean, low, high = np.array([mean_return(name, protocol) for name in names]).T
            panel.errorbar(games * nudge, mean, [mean - low, high - mean], marker="o", label=label)
        panel.set(title=protocol, xscale="log", xlabel="games trained on")
        panel.set_xticks(games, [str(count) for count in games])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    figure.axes[0].set_ylabel("mean return")
    figure.axes[0].legend(loc="lower right")
    return figure
