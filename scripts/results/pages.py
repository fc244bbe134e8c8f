"""Markdown tables, and putting them into pages."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pong_mcts.ops.intervals import Interval, mean_of_runs
from pong_mcts.run.scores import MAX_RETURN
from pong_mcts.runtime.files import write_atomically

ROOT = Path(__file__).parents[2]


def table(heading: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> str:
    """The first `texts` columns are set to the left, and the others to the right."""
    rule = ["---"] * texts + ["---:"] * (len(heading) - texts)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in (heading, rule, *rows))


def interval_text(interval: Interval, digits: int = 1) -> str:
    value, low, high = (f"{number:z.{digits}f}" for number in interval)
    return f"{value} ({low} to {high})" if interval.has_bounds else value


def mean_return_text(returns: Sequence[Sequence[float]]) -> str:
    """The mean over runs and games, and its interval within the possible returns."""
    return interval_text(mean_of_runs(returns).clipped(-MAX_RETURN, MAX_RETURN))


def put_table(page: Path, new: str) -> None:
    """Replace the table whose first two headings are `new`'s, or else whose first one is."""
    old = page.read_text(encoding="utf-8")
    start = "|".join(new.split("|")[:3])
    start = re.escape(start if start in old else start.rpartition("|")[0])
    text, found = re.subn(rf"^{start}\|.*\n(\|.*\n)*", lambda _: new, old, flags=re.M)
    if found != 1:
        raise SystemExit(f"{page} has {found} tables that begin as {new.splitlines()[0]}")
    write_atomically(page, text.encode())
