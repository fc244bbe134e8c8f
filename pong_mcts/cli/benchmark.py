"""The benchmark's commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.output import show, tasks_text
from pong_mcts.errors import check_choice

app = Typer(rich_markup_mode=None)


@app.command()
def tasks(as_json: o.Json = False) -> None:
    """Show the benchmark's tasks: their sizes, and the returns of their games."""
    from pong_mcts.benchmark.tasks import describe_tasks

    show(describe_tasks(), as_json, tasks_text)


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(help="Runs, scores' files, or folders of either.")],
    task: Annotated[
        list[str] | None, Option(help="Use only its runs. It may be repeated.", show_default="all")
    ] = None,
    format: Annotated[str, Option(help="text, markdown, latex or json.")] = "text",
    plot: Annotated[
        Path | None, Option(help="A new .png, .pdf or .svg.", show_default="comparison.png")
    ] = None,
    protocol: Annotated[
        str | None, Option(help="Use the scores under it.", show_default="what the runs share")
    ] = None,
    partial: Annotated[bool, Option("--partial", help="Allow methods that lack tasks.")] = False,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Make a table and a plot of runs that were trained on tasks.

    A run that has no score yet plays first.
    """
    from pong_mcts.benchmark.compare import compare
    from pong_mcts.report.comparison import FORMATS, check_plot_path, write_plot
    from pong_mcts.runtime.files import first_free
    from pong_mcts.runtime.processes import default_workers
    from pong_mcts.runtime.progress import say

    check_choice("format", format, FORMATS)
    check_plot_path(plot := plot or first_free("comparison", ".png"))
    workers = default_workers() if workers is None else workers
    found = compare(runs, tasks=task or None, protocol=protocol, partial=partial, workers=workers)
    print(FORMATS["json" if as_json else format](found))
    write_plot(plot, found)
    say(f"The plot is in {plot}.")
