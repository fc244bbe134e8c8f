"""The tables and plots of `docs/experiments.md`, from the files that the examples write."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pong_mcts.ops.intervals import Interval, mean_of_runs
from results.pages import ROOT, table

PAGE = ROOT / "docs/experiments.md"
ARMS = {"dagger": "DAgger", "demonstrations": "more demonstrations"}
ACTIONS = "the data's action", "the other five"
MODELS = {
    "no movement": "no movement",
    "expert-small": "expert games",
    "replay": "beginner's games",
}


def result(name: str) -> Any:
    return json.loads((ROOT / f"results/experiments/{name}.json").read_bytes())


def mean(values: Any) -> Interval:
    return mean_of_runs([values])


def plus_minus(found: Interval, form: str = ".1f") -> str:
    return f"{found.value:{form}} ± {found.high - found.value:{form.lstrip('+')}}"


def new_figure() -> Figure:
    return Figure((7, 3), dpi=110, layout="constrained")


def draw_curve(panel: Axes, curve: dict[int, Interval], label: str | None = None) -> None:
    value, low, high = np.array([*curve.values()]).T
    panel.plot([*curve], value, "o-", label=label)
    panel.fill_between([*curve], low, high, alpha=0.15)
    panel.set(ylabel="mean return")
    panel.xaxis.set_major_formatter("{x:,.0f}")
    panel.grid(alpha=0.3)


def dagger_curve(arm: str) -> dict[int, Interval]:
    return {r["labels"]: mean(r["returns"]) for r in result("dagger") if r["arm"] in ("start", arm)}


def dagger_table() -> str:
    curves = [dagger_curve(arm) for arm in ARMS]
    rows = ([f"{labels:,}", *(plus_minus(c[labels]) for c in curves)] for labels in curves[0])
    return table(["New labels", "DAgger", "More demonstrations"], rows, texts=0)


def dagger_plot() -> Figure:
    panel = (figure := new_figure()).subplots()
    for arm, label in ARMS.items():
        draw_curve(panel, dagger_curve(arm), label)
    panel.set(xlabel="new labelled steps", xticks=[*dagger_curve("dagger")])
    panel.legend(loc="lower right")
    return figure


def online_curve() -> dict[int, Interval]:
    return {r["new_steps"]: mean(r["returns"]) for r in result("offline_to_online")}


def online_table() -> str:
    rows = ([f"{steps:,}", plus_minus(found)] for steps, found in online_curve().items())
    return table(["New steps", "Mean return"], rows, texts=0)


def online_plot() -> Figure:
    panel = (figure := new_figure()).subplots()
    draw_curve(panel, online_curve())
    panel.set(xlabel="new steps")
    return figure


def q_values() -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
    """By method and kind of action, each row's learned and true value."""
    found = {}
    for run, columns in result("q_values").items():
        taken = np.eye(6)[columns["actions"]]
        for actions, weights in zip(ACTIONS, (taken, (1 - taken) / 5), strict=True):
            learned, true = ((weights * columns[name]).sum(1) for name in ("learned", "true"))
            found[Path(run).name, actions] = learned, true
    return found


def q_table() -> str:
    rows = (
        [
            f"`{method}`",
            actions,
            f"{q.mean():.3f}",
            f"{true.mean():.3f}",
            plus_minus(mean(q - true), "+.3f"),
        ]
        for (method, actions), (q, true) in q_values().items()
    )
    return table(["Method", "Actions", "Learned Q", "True Q", "Learned minus true"], rows, texts=2)


def q_plot() -> Figure:
    panel = (figure := new_figure()).subplots()
    errors = {", ".join(key): mean(q - true) for key, (q, true) in q_values().items()}
    value, _, high = np.array([*errors.values()]).T
    panel.barh([*errors], value, xerr=high - value, color=["C0", "C1"], capsize=3)
    panel.axvline(0, color="black", linewidth=1)
    panel.set(xlabel="learned Q minus true Q")
    panel.invert_yaxis()
    return figure


def paddle_errors() -> dict[tuple[str, str], dict[int, Interval]]:
    """By model and kind of actions, the error in the player's paddle at each step ahead."""
    found = {}
    for r in result("world_model"):
        errors, radii = np.array(r["errors"])[:, 0], 1.96 * np.array(r["standard_errors"])[:, 0]
        intervals = map(Interval, errors, errors - radii, errors + radii)
        found[r["model"], r["actions"]] = dict(enumerate(intervals, 1))
    return found


def model_table() -> str:
    errors = paddle_errors()
    rows = (
        [name, *(plus_minus(errors[model, kind][5], ".2f") for kind in ("played", "never played"))]
        for model, name in MODELS.items()
    )
    return table(["Model", "Actions that were played", "Actions that were never played"], rows)


def model_plot() -> Figure:
    panels = (figure := new_figure()).subplots(1, 2, sharey=True)
    for (model, kind), curve in paddle_errors().items():
        draw_curve(panel := panels[int(kind != "played")], curve, MODELS[model])
        panel.set(title=f"actions {kind}", xlabel="steps ahead", ylabel="", xticks=[*curve])
    panels[0].set(ylabel="error in the paddle, pixels", ylim=(0, None))
    panels[0].legend()
    return figure


def tables() -> list[str]:
    return [dagger_table(), online_table(), q_table(), model_table()]


def draw() -> None:
    plots = {
        "dagger": dagger_plot,
        "online": online_plot,
        "q-values": q_plot,
        "world-model": model_plot,
    }
    for name, plot in plots.items():
        plot().savefig(PAGE.with_name(f"{name}.png"))
