"""The benchmark's commands."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_code, find_method_class, names_code
from pong_mcts.cli.output import Result, prints, tasks_text, tuning_text
from pong_mcts.cli.train import parse_settings, parse_values
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS

if TYPE_CHECKING:
    from pong_mcts.benchmark.comparison import Comparison

app = Typer(rich_markup_mode=None)

_WITH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_FORMATS: dict[str, Callable[["Comparison"], str]] = {
    "text": str,
    "markdown": lambda found: found.to_markdown(),
    "latex": lambda found: found.to_latex(),
    "csv": lambda found: found.to_csv().removesuffix("\n"),
    "json": lambda found: json.dumps(found.to_dict()),
}
Format = Annotated[str, Option(help=f"One of {', '.join(_FORMATS)}.")]
Out = Annotated[Path, Option(help="A new or empty folder, or one to go on with.")]
Device = Annotated[str | None, Option(help="A torch device, such as cuda.", show_default="cpu")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Train again each run that other code or settings made.")
]


def _given(context: Context, *names: str) -> dict[str, Any]:
    """Those of the options `names` that were typed. Only they can clash with a method's own."""
    typed = (
        name
        for name in names
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    )
    return {name: context.params[name] for name in typed}


_SHARED = (
    "seeds",
    "source",
    "protocol",
    "episodes",
    "max_steps",
    "device",
    "workers",
    "ray",
    "overwrite",
)


@app.command()
@prints(tasks_text)
def tasks() -> Result:
    """List the benchmark's tasks, with their sizes and returns."""
    from pong_mcts.benchmark.grid import describe_tasks

    return describe_tasks()


@app.command(context_settings=_WITH_SETTINGS)
@prints()
def benchmark(
    context: Context,
    method: Annotated[
        str, Argument(help="A method of `train`, or your own class or function as FILE.py:NAME.")
    ],
    out: Out,
    task: Annotated[
        list[str] | None, Option(help="A task; may be repeated.", show_default="all that suit it")
    ] = None,
    seeds: Annotated[int, Option(help="The number of training seeds. They start at 0.")] = 3,
    name: Annotated[
        str | None, Option(help="The row's name.", show_default="the method and its settings")
    ] = None,
    without_search: Annotated[
        bool, Option("--without-search", help="For muzero: score its prior policy.")
    ] = False,
    source: o.Source = None,
    protocol: o.Protocol = "sticky",
    episodes: Annotated[int, Option(help="The number of games that each run plays.")] = MAX_NOOPS,
    max_steps: o.MaxSteps = MAX_STEPS,
    device: Device = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
    overwrite: Overwrite = False,
    format: Format = "text",
) -> tuple[Result, str]:
    """Train and score a method on the benchmark's tasks, with several seeds.

    It also takes the options of `train METHOD`, such as --tuned or --steps 1000. The same command
    resumes after an interruption.
    """
    from pong_mcts.benchmark.grid import run_benchmark
    from pong_mcts.benchmark.jobs import is_function

    check_choice("format", format, _FORMATS)
    trainer = find_code(method) if names_code(method) else method
    if is_function(trainer) and context.args:
        raise UsageError(f"A function takes only a task and a seed. Leave out {context.args[0]}.")
    settings = {} if is_function(trainer) else parse_settings(method, context.args)
    options = _given(context, *_SHARED, "name", "without_search")
    found = run_benchmark(trainer, task or None, out=out, **options, **settings)
    return found.to_dict(), _FORMATS[format](found)


@app.command()
@prints()
def compare(
    runs: Annotated[
        list[Path] | None, Argument(help="Runs, score files, or folders that hold them.")
    ] = None,
    baselines: Annotated[
        bool, Option("--baselines", help="Add our published scores on the runs' tasks.")
    ] = False,
    task: Annotated[
        list[str] | None, Option(help="Use only this task; may be repeated.", show_default="all")
    ] = None,
    format: Format = "text",
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a row. May be repeated.")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="ROW", help="Add each row's paired differences from this one.")
    ] = None,
    plot: Annotated[
        Path | None, Option(help="Draw the table into this .png, .pdf or .svg, or replace it.")
    ] = None,
    curves: Annotated[Path | None, Option(help="Likewise, draw the learning curves.")] = None,
    metric: Annotated[str, Option(help="What --curves shows, such as a loss.")] = "mean_return",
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
) -> tuple[Result, str]:
    """Make a table of runs that were trained on tasks.

    A run that has no score yet is scored first.
    """
    from pong_mcts.benchmark.compare import compare
    from pong_mcts.benchmark.formats import plot_format
    from pong_mcts.runtime.processes import default_workers

    check_choice("format", format, _FORMATS)
    for path in filter(None, (plot, curves)):
        plot_format(path)
    found = compare(
        runs or (),
        baselines=baselines,
        tasks=task or None,
        protocol=protocol,
        partial=partial,
        workers=default_workers() if workers is None else workers,
        method=[find_method_class(text) for text in method or ()],
    )
    names = dict(_renaming(text, found.methods) for text in rename or ())
    if names:
        found = found.renamed(names)
    if against is not None:  # By its old name or its new one.
        found = found.differences_from(
            against if against in found.methods else names.get(against, against)
        )
    if plot:
        found.plot(plot)
    if curves:
        found.plot_curves(curves, metric)
    return found.to_dict(), _FORMATS[format](found)


def _renaming(text: str, rows: Collection[str]) -> tuple[str, str]:
    """Either name may have `=` in it, so the old one is the longest row's name that fits."""
    if not (old := max((row for row in rows if text.startswith(f"{row}=")), key=len, default=None)):
        raise UsageError(f"--rename {text!r} must be OLD=NEW, with one of: {', '.join(rows)}.")
    return old, text.removeprefix(f"{old}=")


@app.command(context_settings=_WITH_SETTINGS)
@prints(tuning_text)
def tune(
    context: Context,
    method: Annotated[str, Argument(help="A method of `train`, or your own as FILE.py:Class.")],
    task: Annotated[str, Option(help="A task from `pong-mcts tasks`.")],
    over: Annotated[
        list[str],
        Option(metavar="NAME=A,B,C", help="A setting and the values to try. May be repeated."),
    ],
    out: Out,
    seeds: Annotated[
        int, Option(help="The number of training seeds in each trial. They start at 100.")
    ] = 1,
    source: o.Source = None,
    protocol: o.Protocol = "sticky",
    episodes: Annotated[int, Option(help="The number of games that each policy plays.")] = 12,
    max_steps: o.MaxSteps = MAX_STEPS,
    device: Device = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
    overwrite: Overwrite = False,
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
    kind = find_method_class(method) if names_code(method) else method
    options, settings = _given(context, *_SHARED), parse_settings(method, context.args)
    return tune(kind, task, grid, out=out, **options, **settings).to_dict()
