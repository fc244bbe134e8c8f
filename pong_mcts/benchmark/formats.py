"""A `Comparison` as tables and plots. Methods' names are users' text, and are always escaped."""

from __future__ import annotations

import csv
import html
import io
import json
import re
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pong_mcts.errors import DataError, UsageError, summary
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.ops.intervals import Interval
from pong_mcts.runtime.files import StrPath, check_new_file, staged_file
from pong_mcts.runtime.progress import aligned, say
from pong_mcts.spec import VERSION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pong_mcts.benchmark.comparison import Cell, Comparison
    from pong_mcts.run.scores import Score

_LATEX = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # Those that LaTeX has a command for.
_PICTURES = ".png", ".pdf", ".svg"
_PANELS_IN_A_ROW = 3
_IMPROVEMENT = (
    "Probability of improvement: how often a run of the row's method beats a run of the column's, "
    "on a task chosen at random."
)
Lines = Sequence[Sequence[str]]
Columns = list[tuple[str, list["_Shown | None"]]]  # Each one's title, and each method's entry.


class _Shown(NamedTuple):
    """A figure in a table. `star` is `*` if it rests on a task with one seed."""

    interval: Interval
    star: str

    def __str__(self) -> str:
        bounds = " ({1:.1f} to {2:.1f})".format(*self.interval) * self.interval.has_bounds
        return f"{self.interval.value:.1f}{bounds}{self.star}"


def _is_normalised(found: Comparison) -> bool:
    """Whether the cells have normalised scores. All have, or none."""
    return any(c.normalised_score for row in found.methods.values() for c in row.cells.values())


def _columns(found: Comparison, of_cell: str, of_row: str, last_title: str) -> Columns:
    """An attribute of each task's cells, and then one of the rows if there are several tasks."""

    def shown(interval: Interval | None, *cells: Cell) -> _Shown | None:
        return interval and _Shown(interval, "*" * any(cell.seeds == 1 for cell in cells))

    rows, columns = found.methods.values(), Columns()
    for task in found.tasks:
        cells = (row.cells.get(task) for row in rows)
        entries = [shown(getattr(cell, of_cell), cell) if cell else None for cell in cells]
        columns.append((_printable(task), entries))
    overall = [shown(getattr(row, of_row), *row.cells.values()) for row in rows]
    return columns + [(last_title, overall)] * (len(columns) > 1 and any(overall))


def _score_columns(found: Comparison) -> Columns:
    return _columns(
        found, "normalised_score" if _is_normalised(found) else "mean_return", "iqm", "IQM"
    )


def _difference_columns(found: Comparison) -> Columns:
    return _columns(found, "difference", "difference", "Mean")


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _seed_counts(found: Comparison) -> set[int]:
    return {cell.seeds for row in found.methods.values() for cell in row.cells.values()}


def _caption(found: Comparison) -> str:
    has_iqm, counts = len(_score_columns(found)) > len(found.tasks), _seed_counts(found)
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    sentences = [
        f"Normalised scores on {found.trial}, where 0 is random play and 100 the expert."
        if _is_normalised(found)
        else f"Mean returns on {found.trial}. Only whole games have a normalised score.",
        f"Each is a mean over {seeds} training seed{'s' * (seeds != '1')}, with its 95% interval.",
        "IQM is the interquartile mean over the tasks' runs." * has_iqm,
        "A star marks a single seed, whose interval covers only the games." * (1 in counts),
        "Such an IQM has no interval." * (has_iqm and 1 in counts),
        _privileges(found),
        f"The runs are from pong-mcts {' and '.join(found.versions)}.",
    ]
    return _printable(" ".join(filter(None, sentences)))


def _privileges(found: Comparison) -> str:
    uses = "; ".join(f"{name} {what}" for name, what in found.privileged.items())
    return uses and f"These rows use more than pixels and actions: {uses}."


def _difference_caption(found: Comparison) -> str:
    return (
        f"Differences in mean return from {_printable(str(found.against))}, with 95% intervals. "
        "Runs are paired by task and seed, and compared game by game."
    )


def _lines(found: Comparison, columns: Columns, corner: str) -> Lines:
    titles, entries = zip(*columns, strict=True)
    rows = zip(map(_printable, found.methods), *entries, strict=True)
    return [[corner, *titles], *([str(entry or "") for entry in row] for row in rows)]


def _improvement_table(found: Comparison) -> Lines:
    """The columns go by the rows' numbers, since names can be long. Empty for one method."""
    rows = {name: row.improvement for name, row in found.methods.items() if row.improvement}
    lines = [
        [f"({n}) {_printable(name)}", *(f"{own[o]:.2f}" if o in own else "" for o in rows)]
        for n, (name, own) in enumerate(rows.items(), 1)
    ]
    return lines and [["Beats", *(f"({n})" for n in range(1, len(rows) + 1))], *lines]


def _document(found: Comparison, table: Callable[[Lines], str], text: Callable[[str], str]) -> str:
    parts = [table(_lines(found, _score_columns(found), "Method")), text(_caption(found))]
    if found.against is not None:
        parts.append(table(_lines(found, _difference_columns(found), "Difference")))
        parts.append(text(_difference_caption(found)))
    if lines := _improvement_table(found):
        parts += [table(lines), text(_IMPROVEMENT)]
    return "\n\n".join(parts)


def as_text(found: Comparison) -> str:
    return _document(found, aligned, lambda caption: textwrap.fill(caption, 100))


def as_markdown(found: Comparison) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)

    def table(lines: Lines) -> str:
        heading, *rows = ([*map(escape, line)] for line in lines)
        rule = ["---", *["---:"] * (len(heading) - 1)]
        return "\n".join(f"| {' | '.join(line)} |" for line in (heading, rule, *rows))

    return _document(found, table, escape)


def as_html(found: Comparison) -> str:
    def element(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(text)}</{tag}>"

    def table(lines: Lines) -> str:
        rows = (
            [element("td" if n else "th", text) for text in line] for n, line in enumerate(lines)
        )
        return "<table>" + "".join(f"<tr>{''.join(row)}</tr>" for row in rows) + "</table>"

    # The classes keep a notebook from reading a name between dollar signs as mathematics.
    body = _document(found, table, lambda caption: element("p", caption))
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _latex(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        sign = match[0]
        if sign in "[]*":  # After the end of a row, these would be read as its options.
            return f"{{{sign}}}"
        return rf"\text{_LATEX.get(sign, 'bar')}{{}}" if sign in (*_LATEX, "|") else f"\\{sign}"

    text = re.sub(r"[\\~^<>|&%$#_{}\[\]*]", escaped, _printable(text))
    return re.sub(f"[{_GREEK}]", _latex_greek, text)


def _latex_greek(match: re.Match[str]) -> str:
    """pdfLaTeX stops at a Greek letter, and methods' names often have one."""
    letter = unicodedata.name(match[0]).split()[-1].lower().replace("lamda", "lambda")
    return f"$\\{letter.capitalize() if match[0].isupper() else letter}$"


def _latex_column(column: Iterable[_Shown | None], size: str) -> list[str]:
    """Each score above its interval, so that seven columns fit on a page."""
    entries = list(column)
    best = max((round(entry.interval.value, 1) for entry in entries if entry), default=None)

    def cell(entry: _Shown) -> str:
        value, low, high = (f"{number:.1f}".replace("-", "$-$") for number in entry.interval)
        if round(entry.interval.value, 1) == best:
            value = rf"\textbf{{{value}}}"
        bounds = rf"\\[-2pt]{{\{size}({low},\,{high})}}" * entry.interval.has_bounds
        star = "$^*$" * bool(entry.star)
        return _stacked(value + star + bounds)

    return [cell(entry) if entry else "--" for entry in entries]


def _stacked(lines: str) -> str:
    return r"\begin{tabular}[t]{@{}c@{}}" + lines + r"\end{tabular}"


def as_latex(found: Comparison) -> str:
    hashes = ", ".join(rf"{_latex(t)} \texttt{{{_latex(h)}}}" for t, h in found.tasks.items())
    any_marked = len(found.baselines) < len(found.methods)
    caption = (
        f"{_latex(_caption(found))} The best in each column is in bold."
        + r" $\dagger$ marks a method or settings of our own." * any_marked
        + f" The table was made with pong-mcts {VERSION}. Task hashes: {hashes}."
    )
    tables = [_latex_table(found, _score_columns(found), caption, "pong-mcts")]
    if found.against is not None:
        caption, label = _latex(_difference_caption(found)), "pong-mcts-differences"
        tables.append(_latex_table(found, _difference_columns(found), caption, label))
    return "\n".join([r"% Needs \usepackage{booktabs}", *tables])


def _latex_table(found: Comparison, shown: Columns, caption: str, label: str) -> str:
    titles, columns = zip(*shown, strict=True)
    names = [_latex(name) + r"$^\dagger$" * (name not in found.baselines) for name in found.methods]
    if max(map(len, found.methods)) > 14:  # Long names wrap, in the width that the scores leave.
        width = max(0.16, min(0.5, 0.95 - 0.125 * len(titles)))
        names = [name.replace("=", r"=\allowbreak{}") for name in names]
        names = [rf"\parbox[t]{{{width:.2f}\linewidth}}{{\raggedright {n}\strut}}" for n in names]
    heading = ["Method", *map(_latex, titles)]
    if is_wide := len(titles) > 4:
        heading = [_stacked(t.replace("-", r"-\\")) if "-" in t else t for t in heading]
    size = "tiny" if is_wide else "scriptsize"
    rows = zip(names, *(_latex_column(column, size) for column in columns), strict=True)
    top, *body = (" & ".join(line) + r" \\" for line in (heading, *rows))
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\footnotesize\setlength{\tabcolsep}{2.5pt}",
            rf"\caption{{{caption}}}",
            rf"\label{{tab:{label}}}\smallskip",
            rf"\begin{{tabular}}{{l{'c' * len(titles)}}}",
            *(r"\toprule", top, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


def as_csv(found: Comparison, scores: Sequence[Score]) -> str:
    def as_text(name: str) -> str:
        """A spreadsheet takes a cell that begins with one of these signs for a formula."""
        return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + _printable(name)

    normalised, rows = PROTOCOLS[found.trial.protocol].normalised, []
    for score in scores:
        mean, trial = fmean(score.returns), score.trial
        row = {"method": as_text(score.method), "task": as_text(score.task), "seed": score.seed}
        row |= {"mean_return": mean}
        row |= {"normalised_score": normalised(mean) if _is_normalised(found) else None}
        row |= {"protocol": trial.protocol, "episodes": trial.episodes, "games_seed": trial.seed}
        row |= {"max_steps": trial.max_steps, "seconds": score.seconds}
        row |= {"task_hash": as_text(score.task_hash)}
        rows.append(row | {"version": as_text(", ".join(sorted(score.versions)))})
    writer = csv.DictWriter(text := io.StringIO(), [*rows[0]], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


# Plots.


def plot_format(path: Path) -> str:
    if path.suffix.lower() not in _PICTURES:
        raise UsageError(f"A plot's name must end in {', '.join(_PICTURES)}; got {path}.")
    return path.suffix[1:].lower()


def check_plot_path(path: Path) -> None:
    """Refuse anything but a new picture's name."""
    plot_format(path)
    check_new_file(path)


def saved(figure: Figure, path: StrPath | None) -> Figure:
    if path is not None:
        kind = plot_format(path := Path(path).expanduser())
        with staged_file(path) as file:
            figure.savefig(file, format=kind, dpi=130)
    return figure


def scores_figure(found: Comparison) -> Figure:
    """A panel for each column of the table."""
    from matplotlib.figure import Figure

    columns = _score_columns(found)
    names = [textwrap.wrap(_printable(name), 28, max_lines=6) for name in found.methods]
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
    caption = scale if _is_normalised(found) else "Mean return in games that were cut short."
    caption += "\nBars are 95% intervals."
    caption += " A star marks a single seed." * (1 in _seed_counts(found))
    more = textwrap.wrap(_printable(_privileges(found)), int(11 * size[0]))
    figure.set_figheight(size[1] + 0.18 * len(more))
    figure.supxlabel("\n".join([caption, *more]), fontsize="medium", parse_math=False)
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
        panel.set_title(_printable(task), fontsize="medium", parse_math=False)
        panel.set_ylabel(_printable(metric), parse_math=False)
        panel.grid(alpha=0.3)
    # The names are set afterwards, because Matplotlib drops one that begins with an underscore.
    legend = figure.legend([*lines.values()], ["name"] * len(lines), loc="outside right upper")
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=textwrap.fill(_printable(name), 24, max_lines=4), parse_math=False)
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
