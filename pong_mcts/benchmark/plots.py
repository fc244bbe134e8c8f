"""A `Comparison` as pictures: its scores, and its runs' learning curves."""

from __future__ import annotations

import json
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pong_mcts.benchmark.formats import (
    is_normalised,
    plot_format,
    printable,
    score_columns,
    seed_counts,
)
from pong_mcts.errors import DataError, UsageError, summary
from pong_mcts.run.scores import Score
from pong_mcts.runtime.files import StrPath, staged_file
from pong_mcts.runtime.progress import say

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pong_mcts.benchmark.comparison import Comparison

_PANELS_IN_A_ROW = 3


def saved(figure: Figure, path: StrPath | None) -> Figure:
    if path is not None:
        kind = plot_format(path := Path(path).expanduser())
        with staged_file(path) as file:
            figure.savefig(file, format=kind, dpi=130)
    return figure


def scores_figure(found: Comparison) -> Figure:
    """A panel for each column of the table."""
    from matplotlib.figure import Figure

    columns = score_columns(found)
    names = [textwrap.wrap(printable(name), 28, max_lines=6) for name in found.methods]
    # The sizes are in inches, and grow with the names so that the panels keep their size.
    row_height = 0.12 + 0.18 * max(map(len, names))
    names_width = 0.3 + 0.09 * max(len(line) for name in names for line in name)
    size = names_width + max(4.2, 1.45 * len(columns)), 1.3 + row_height * len(names)
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(1, len(columns), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (title, column) in zip(panels, columns, strict=True):
        for y, entry in enumerate(column):
            if entry is not None:
                if entry.interval.has_bounds:
                    panel.hlines(y, *entry.interval[1:], color=f"C{y}", linewidth=3, alpha=0.5)
                marker = {"marker": "*", "markersize": 9} if entry.star else {"marker": "o"}
                panel.plot(entry.interval.value, y, color=f"C{y}", **marker)
        panel.set_title(textwrap.fill(title, 16), fontsize="medium", parse_math=False)
        panel.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(len(names)), [*map("\n".join, names)], parse_math=False)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    scale = "Normalised score: 0 is random play, 100 the expert."
    caption = scale if is_normalised(found) else "Mean return in games that were cut short."
    caption += "\nBars are 95% intervals."
    caption += " A star marks a single seed." * (1 in seed_counts(found))
    figure.supxlabel(caption, fontsize="medium")
    return figure


def curves_figure(found: Comparison, scores: Sequence[Score], metric: str) -> Figure:
    """A panel for each task, with each method's mean and range over its seeds."""
    from matplotlib.figure import Figure

    curves = _curves(scores, metric)
    tasks = [task for task in found.tasks if task in curves]
    across, down = min(len(tasks), _PANELS_IN_A_ROW), -(-len(tasks) // _PANELS_IN_A_ROW)
    figure = Figure((2.6 + 3.4 * across, 0.5 + 2.6 * down), layout="constrained")
    colours, lines = {name: f"C{n}" for n, name in enumerate(found.methods)}, {}
    for number, task in enumerate(tasks, 1):
        panel = figure.add_subplot(down, across, number)
        for name, runs in curves[task].items():
            # Seeds may have been measured at different steps. Each is read off at all of them.
            steps = np.unique(np.concatenate([run[0] for run in runs]))
            values = np.ma.masked_invalid([np.interp(steps, x, y, np.nan, np.nan) for x, y in runs])
            (lines[name],) = panel.plot(steps, values.mean(0), ".-", color=colours[name])
            panel.fill_between(steps, values.min(0), values.max(0), color=colours[name], alpha=0.2)
        panel.set_title(printable(task), fontsize="medium", parse_math=False)
        panel.set_ylabel(printable(metric), parse_math=False)
        panel.grid(alpha=0.3)
    # The names are set afterwards, because Matplotlib drops one that begins with an underscore.
    legend = figure.legend([*lines.values()], ["name"] * len(lines), loc="outside right upper")
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=textwrap.fill(printable(name), 24, max_lines=4), parse_math=False)
    caption = "Updates. A line is the mean over seeds, and its band is their range."
    figure.supxlabel(caption, fontsize="medium")
    return figure


def _curves(scores: Sequence[Score], metric: str) -> dict[str, dict[str, list[np.ndarray]]]:
    """By task and method, each run's steps and values, as an array `[2, points]`."""
    curves: dict[str, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    recorded, lacking = set[str](), set[str]()
    for score in scores:
        points = _points(score)
        recorded.update(*points)
        if pairs := [(point["step"], point[metric]) for point in points if metric in point]:
            curves[score.task][score.method].append(np.transpose(pairs))
        else:
            lacking.add(score.method)
    if not curves:
        others = ", ".join(sorted(recorded - {"step"}))
        raise UsageError(
            f"No run has a curve of {metric!r}. A method records `mean_return` if it is trained "
            "with `eval_every` (--eval-every)." + f" These runs have: {others}." * bool(others)
        )
    if lacking:
        say(f"Not drawn, with no curve of {metric!r}: runs of {', '.join(sorted(lacking))}.")
    return curves


def _points(score: Score) -> list[dict[str, Any]]:
    """The curve in the run's folder, or else the evaluations that the score itself records."""
    if score.folder is None or not (path := score.folder / "curve.json").is_file():
        return list(((score.record or {}).get("results") or {}).get("evaluations", []))
    try:
        return [{**point, "step": point["step"]} for point in json.loads(path.read_bytes())]
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged ({summary(error)}). Remove it.") from None
