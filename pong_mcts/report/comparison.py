"""A `Comparison` as a table and as a picture. Methods' names are users' text, and stay text."""

import json
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from pong_mcts.benchmark.compare import Comparison
from pong_mcts.errors import UsageError
from pong_mcts.ops.intervals import Interval
from pong_mcts.runtime.files import check_new_file, new_file

_LATEX = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_PICTURES = ".png", ".pdf", ".svg"


def _shown(interval: Interval | None) -> str:
    return "" if interval is None else "{:.1f} ({:.1f} to {:.1f})".format(*interval)


def _lines(found: Comparison, escape: Callable[[str], str]) -> tuple[list[list[str]], str]:
    """The table's cells, heading first, and its caption."""
    lines, lone = [["Method", *found.tasks, "IQM"]], False
    for method, row in found.methods.items():
        cells = [row.cells.get(task) for task in found.tasks]
        lone |= any(cell and cell.seeds == 1 for cell in cells)
        shown = [_shown(c.normalised_score) + "*" * (c.seeds == 1) if c else "" for c in cells]
        single = all(cell.seeds == 1 for cell in row.cells.values())  # Nothing to resample.
        iqm = f"{row.iqm.value:.1f}*" if row.iqm and single else _shown(row.iqm)
        lines.append([method, *shown, iqm])
    caption = (
        f"Normalised scores on {found.trial}: 0 is random play and 100 the expert. Brackets hold "
        "95% bootstrap intervals: over seeds and games for a task, and over each task's seeds for "
        "the interquartile mean (IQM)."
    )
    caption += " A star marks one seed, so at most the games are resampled." * lone
    plain = [["".join(c if c.isprintable() else " " for c in text) for text in r] for r in lines]
    return [[*map(escape, line)] for line in plain], escape(caption)


def as_text(found: Comparison) -> str:
    lines, caption = _lines(found, str)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n".join([*padded, "", textwrap.fill(caption, 100)])


def as_markdown(found: Comparison) -> str:
    (heading, *rows), caption = _lines(found, lambda t: re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", t))
    lines = heading, ["---", *["---:"] * (len(heading) - 1)], *rows
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", caption])


def _latex(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        sign = match[0]
        if sign in "[]*":  # After the end of a row, these would be read as its options.
            return f"{{{sign}}}"
        return rf"\text{_LATEX.get(sign, 'bar')}{{}}" if sign in (*_LATEX, "|") else f"\\{sign}"

    return re.sub(r"[\\~^<>|&%$#_{}\[\]*]", escaped, text)


def as_latex(found: Comparison) -> str:
    (heading, *rows), caption = _lines(found, _latex)
    heading_line, *body = (" & ".join(line) + r" \\" for line in (heading, *rows))
    return "\n".join(
        [
            *(r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"),
            rf"\begin{{tabular}}{{l{'r' * (len(heading) - 1)}}}",
            *(r"\hline", heading_line, r"\hline", *body, r"\hline"),
            *(r"\end{tabular}", r"\end{table}"),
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
    """A panel for each task and one for the IQM, into the new file `path`."""
    from matplotlib.figure import Figure

    check_plot_path(path)
    rows = found.methods.values()
    panels = {
        task: [row.cells[task].normalised_score if task in row.cells else None for row in rows]
        for task in found.tasks
    }
    panels["interquartile mean"] = [row.iqm for row in rows]
    figure = Figure((1.6 + 1.7 * len(panels), 1.2 + 0.3 * len(rows)), layout="constrained")
    every = figure.subplots(1, len(panels), sharex=True, sharey=True)
    for axes, (title, intervals) in zip(every, panels.items(), strict=True):
        for y, interval in enumerate(intervals):
            if interval is not None:
                axes.plot(interval[1:], [y, y], color=f"C{y}", linewidth=3, alpha=0.5)
                axes.plot(interval.value, y, "o", color=f"C{y}")
        axes.set_title(title, fontsize="medium", parse_math=False)
        axes.grid(axis="x", alpha=0.3)
    every[0].set_yticks(range(len(rows)), list(found.methods), parse_math=False)
    every[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel("normalised score, with 95% intervals: 0 is random play, 100 the expert")
    with new_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
