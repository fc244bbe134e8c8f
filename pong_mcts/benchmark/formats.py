"""A `Comparison` as a table or a plot. Methods' names are users' text, and are always escaped."""

from __future__ import annotations

import io
import json
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pong_mcts.errors import UsageError
from pong_mcts.ops.intervals import Interval
from pong_mcts.runtime.files import check_new_file, new_file
from pong_mcts.spec import VERSION
from pong_mcts.train.methods import METHODS

if TYPE_CHECKING:
    from pong_mcts.benchmark.comparison import Comparison

_LATEX = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # Those that LaTeX has a command for.
TUNED_PRIOR = "muzero tuned-prior"  # Our row for the tuned `muzero` when it plays without search.
_BASELINES = {*METHODS, *(f"{name} tuned" for name in METHODS), TUNED_PRIOR}
_PICTURES = ".png", ".pdf", ".svg"
_IMPROVEMENT = (
    "Probability of improvement: how often a run of the row's method beats a run of the column's, "
    "on a task chosen at random."
)
Lines = Sequence[Sequence[str]]


class _Shown(NamedTuple):
    """A normalised score. `star` is `*` if it rests on a task with one seed."""

    interval: Interval
    star: str

    def __str__(self) -> str:
        bounds = " ({1:.1f} to {2:.1f})".format(*self.interval) * self.interval.has_bounds
        return f"{self.interval.value:.1f}{bounds}{self.star}"


def _columns(found: Comparison) -> list[tuple[str, list[_Shown | None]]]:
    """Each column's title, and its entry for each method. One task has no IQM column."""
    rows, columns = found.methods.values(), []
    for task in found.tasks:
        cells = (row.cells.get(task) for row in rows)
        shown = [_Shown(c.normalised_score, "*" * (c.seeds == 1)) if c else None for c in cells]
        columns.append((_printable(task), shown))
    if len(columns) > 1:
        stars = ("*" * any(cell.seeds == 1 for cell in row.cells.values()) for row in rows)
        shown = [row.iqm and _Shown(row.iqm, star) for row, star in zip(rows, stars, strict=True)]
        columns.append(("IQM", shown))
    return columns


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _seed_counts(found: Comparison) -> set[int]:
    return {cell.seeds for row in found.methods.values() for cell in row.cells.values()}


def _caption(found: Comparison) -> str:
    several, counts = len(found.tasks) > 1, _seed_counts(found)
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return (
        f"Normalised scores on {found.trial}, where 0 is random play and 100 the expert. Each is a "
        f"mean over {seeds} training seed{'s' * (max(counts) > 1)}, with its 95% interval."
        + " IQM is the interquartile mean over the tasks' runs." * several
        + (
            " A star marks a single seed, whose interval covers only the games"
            + ("; such an IQM has no interval." if several else ".")
        )
        * (1 in counts)
    )


def _scores_table(found: Comparison) -> Lines:
    titles, columns = zip(*_columns(found), strict=True)
    rows = zip(map(_printable, found.methods), *columns, strict=True)
    return [["Method", *titles], *([str(entry or "") for entry in row] for row in rows)]


def _improvement_table(found: Comparison) -> Lines:
    """The columns go by the rows' numbers, since names can be long. Empty for one method."""
    rows = {name: row.improvement for name, row in found.methods.items() if row.improvement}
    lines = [
        [f"({n}) {_printable(name)}", *(f"{own[o]:.2f}" if o in own else "" for o in rows)]
        for n, (name, own) in enumerate(rows.items(), 1)
    ]
    return lines and [["Beats", *(f"({n})" for n in range(1, len(rows) + 1))], *lines]


def _document(found: Comparison, table: Callable[[Lines], str], text: Callable[[str], str]) -> str:
    parts = [table(_scores_table(found)), text(_caption(found))]
    if lines := _improvement_table(found):
        parts += [table(lines), text(_IMPROVEMENT)]
    return "\n\n".join(parts)


def aligned(lines: Lines, right: range = range(0)) -> str:
    """A table as plain text. The columns whose numbers are in `right` are set to the right."""
    table, text = Table.grid(padding=(0, 2)), io.StringIO()
    for column in range(len(lines[0])):
        table.add_column(justify="right" if column in right else "left")
    for line in lines:
        table.add_row(*map(Text, line))  # As `Text`, a user's brackets are not read as markup.
    Console(file=text, width=10**6, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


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
    """A `table` for a paper. It needs the package `booktabs`."""
    titles, columns = zip(*_columns(found), strict=True)
    names = [_latex(name) + r"$^\dagger$" * (name not in _BASELINES) for name in found.methods]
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
    hashes = ", ".join(rf"{_latex(t)} \texttt{{{_latex(h)}}}" for t, h in found.tasks.items())
    any_marked = not found.methods.keys() <= _BASELINES
    caption = (
        f"{_latex(_caption(found))} The best in each column is in bold."
        + r" $\dagger$ marks a method or settings of our own." * any_marked
        + f" Made with pong-mcts {VERSION}. Task hashes: {hashes}."
    )
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}",
            r"\begin{table}",
            r"\centering\footnotesize\setlength{\tabcolsep}{2.5pt}",
            rf"\caption{{{caption}}}",
            r"\label{tab:pong-mcts}\smallskip",
            rf"\begin{{tabular}}{{l{'c' * len(titles)}}}",
            *(r"\toprule", top, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    )


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "latex": as_latex,
    "json": lambda found: json.dumps(found.to_dict()),
}


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise UsageError(f"A plot's name must end in {', '.join(_PICTURES)}; got {path}.")
    check_new_file(path)


def write_plot(path: Path, found: Comparison) -> None:
    """Draw a panel for each column of the table, into the new file `path`."""
    from matplotlib.figure import Figure

    check_plot_path(path)
    columns = _columns(found)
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
    caption = "Normalised score: 0 is random play, 100 the expert.\nBars are 95% intervals."
    caption += " A star marks a single seed." * (1 in _seed_counts(found))
    figure.supxlabel(caption, fontsize="medium")
    with new_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
