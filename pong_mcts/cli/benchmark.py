"""The benchmark's commands."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_method_class, names_code
from pong_mcts.cli.output import Result, prints, tasks_text, tuning_text
from pong_mcts.cli.train import parse_settings, parse_values
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.spec import MAX_STEPS

app = Typer(rich_markup_mode=None)


@app.command()
@prints(tasks_text)
def tasks() -> Result:
    """List the benchmark's tasks, with their sizes and returns."""
    from pong_mcts.benchmark.grid import describe_tasks

    return describe_tasks()


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(help="Runs, score files, or folders that hold them.")],
    task: Annotated[
        list[str] | None, Option(help="Use only this task; may be repeated.", show_default="all")
    ] = None,
    format: Annotated[str, Option(help="text, markdown, latex or json.")] = "text",
    plot: Annotated[
        Path | None,
        Option(help="A new .png, .pdf or .svg file for the plot.", show_default="comparison.png"),
    ] = None,
    protocol: Annotated[
        str | None,
        Option(help="Use the scores under this protocol.", show_default="the shared one"),
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Allow methods that were not run on every task.")
    ] = False,
    method: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:Class",
            help="Your Method's class, for runs that have no score yet. May be repeated.",
        ),
    ] = None,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Make a table and a plot of runs that were trained on tasks.

    A run that has no score yet is scored first.
    """
    from pong_mcts.benchmark.compare import compare
    from pong_mcts.benchmark.formats import FORMATS, check_plot_path, write_plot
    from pong_mcts.runtime.files import first_free
    from pong_mcts.runtime.processes import default_workers
    from pong_mcts.runtime.progress import say

    check_choice("format", format, FORMATS)
    check_plot_path(plot := plot or first_free("comparison", ".png"))
    workers = default_workers() if workers is None else workers
    with redirect_stdout(sys.stderr):  # A user's code may print.
        found = compare(
            runs,
            tasks=task or None,
            protocol=protocol,
            partial=partial,
            workers=workers,
            method=[find_method_class(text) for text in method or ()],
        )
    print(FORMATS["json" if as_json else format](found))
    write_plot(plot, found)
    say(f"The plot is in {plot}.")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@prints(tuning_text)
def tune(
    context: Context,
    method: Annotated[str, Argument(help="A method of `train`, or your own as FILE.py:Class.")],
    task: Annotated[str, Option(help="A task from `pong-mcts tasks`.")],
    over: Annotated[
        list[str],
        Option(metavar="NAME=A,B,C", help="A setting and the values to try. May be repeated."),
    ],
    out: Annotated[Path, Option(help="A new or empty folder, or that of an earlier tuning.")],
    seeds: Annotated[
        int, Option(help="The number of training seeds in each trial. They start at 100.")
    ] = 1,
    source: o.Source = None,
    protocol: o.Protocol = "sticky",
    episodes: Annotated[int, Option(help="The number of games that each policy plays.")] = 12,
    max_steps: o.MaxSteps = MAX_STEPS,
    device: Annotated[str, Option(help="A torch device, such as cpu or cuda.")] = "cpu",
    workers: o.Workers = None,
    ray: o.Ray = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Train again each run that other code or weights made.")
    ] = False,
) -> Result:
    """Run a grid search over a method's settings.

    It uses seeds and games that the benchmark never reports. Any other option of `train METHOD`,
    such as --steps 1000, is fixed for all trials. The same command resumes after an interruption.
    """
    from pong_mcts.benchmark.tune import tune

    grid: dict[str, list[Any]] = {}
    for text in over:
        name, _, values = text.partition("=")
        if not ((name := name.strip().replace("-", "_")) and values):
            raise UsageError(f"--over must be like lr=0.001,0.004, got {text!r}.")
        grid.setdefault(name, []).extend(parse_values(method, name, values))
    return tune(
        find_method_class(method) if names_code(method) else method,
        task,
        grid,
        out=out,
        seeds=seeds,
        source=source,
        protocol=protocol,
        episodes=episodes,
        max_steps=max_steps,
        device=device,
        workers=workers,
        ray=ray,
        overwrite=overwrite,
        **parse_settings(method, context.args),
    ).to_dict()
