"""The commands of the benchmark, and of its off-policy evaluation."""

import json
import math
import textwrap
from collections.abc import Callable, Collection
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from pong_mcts.benchmark import BENCHMARK_MARK, TUNING_MARK
from pong_mcts.cli import options as o
from pong_mcts.cli.options import Output, Result, command, find_method_class, find_policy, importing
from pong_mcts.cli.train import check_settings, parse_settings, parse_values
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.runtime.files import check_free
from pong_mcts.runtime.progress import aligned
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS

app = Typer(rich_markup_mode=None)

_WITH_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_ESTIMATORS = "model", "fqe", "doubly-robust", "importance-sampling", "agreement"
_FORMATS: dict[str, Callable[[Any], str]] = {
    "text": str,
    "markdown": lambda found: found.to_markdown(),
    "latex": lambda found: found.to_latex(),
    "csv": lambda found: found.to_csv().removesuffix("\n"),
    "json": lambda found: json.dumps(found.to_dict()),
}
Format = Annotated[str, Option(help=f"One of {', '.join(_FORMATS)}.")]
Out = Annotated[Path, Option(help="A new or empty folder, or one to go on with.")]
Episodes = Annotated[int, Option(help="The number of games that each run plays.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Train again each run that other code or settings made.")
]


def describe_tasks() -> dict[str, Result]:
    """Each task's size and returns, from the bundled game logs. No data is built."""
    with importing():
        from pong_mcts.dataset.tasks import TASKS
    described = {}
    for name, task in TASKS.items():
        logs = [log for part in task.logs.values() for log in part]
        described[name] = {
            "asks": task.asks,
            "games": len(logs),
            "steps": sum(map(len, logs)),
            "mean_return": fmean(log.score for log in logs),
            "best_return": max(log.score for log in logs),
            "columns": list(task.columns),
            "hash": task.hash,
        }
    return described


@command(app)
def tasks() -> Output:
    """List the benchmark's tasks, with their sizes and returns."""
    found = describe_tasks()
    cells = "{games}", "{steps:,}", "{mean_return:.2f}", "{best_return:.0f}", "{asks}"
    lines = ([name, *(cell.format(**task) for cell in cells)] for name, task in found.items())
    heading = ["task", "games", "steps", "mean return", "best", "question"]
    return found, aligned([heading, *lines], right=range(1, 5))


def _keywords(context: Context, mark: Path) -> Result:
    """Those of `run_benchmark` or `tune` that were typed. Only they can clash with a setting."""
    if not mark.expanduser().exists():
        check_free(mark.expanduser().parent)
    return {
        name: value
        for name, value in context.params.items()
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
        if name not in ("method", "task", "over", "out", "format", "as_json")
    }


@command(app, context_settings=_WITH_SETTINGS)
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
    episodes: Episodes = MAX_NOOPS,
    max_steps: o.MaxSteps = MAX_STEPS,
    device: o.Device = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
    overwrite: Overwrite = False,
    format: Format = "text",
) -> Output:
    """Train and score a method on the benchmark's tasks, with several seeds.

    It also takes the options of `train METHOD`, such as --tuned or --steps 1000. The same command
    resumes after an interruption.
    """
    check_choice("format", format, _FORMATS)
    keywords, trainer, settings = _keywords(context, out / BENCHMARK_MARK), o.find_code(method), {}
    if isinstance(trainer, str | type):
        check_settings(method, settings := parse_settings(method, context.args))
    elif context.args:
        raise UsageError(f"A function takes only a task and a seed. Leave out {context.args[0]}.")
    with importing():
        from pong_mcts.benchmark.grid import run_benchmark
    found = run_benchmark(trainer, task or None, out=out, **keywords, **settings)
    return found.to_dict(), _FORMATS[format](found)


@command(app, context_settings=_WITH_SETTINGS)
def tune(
    context: Context,
    method: Annotated[str, Argument(help="A method of `train`, or your own as FILE.py:Class.")],
    task: Annotated[str, Option(help="A task from `pong-mcts tasks`.")],
    over: Annotated[
        list[str],
        Option(metavar="NAME=A,B,C", help="A setting and the values to try. May be repeated."),
    ],
    out: Out,
    seeds: Annotated[int, Option(help="Training seeds in each trial. They start at 100.")] = 1,
    source: o.Source = None,
    protocol: o.Protocol = "sticky",
    episodes: Episodes = 12,
    max_steps: o.MaxSteps = MAX_STEPS,
    device: o.Device = None,
    workers: o.Workers = None,
    ray: o.Ray = None,
    overwrite: Overwrite = False,
) -> Output:
    """Run a grid search over a method's settings.

    It uses seeds and games that the benchmark never reports. Any other option of `train METHOD`,
    such as --steps 1000, is fixed for all trials. The same command resumes after an interruption.
    """
    keywords, settings = _keywords(context, out / TUNING_MARK), parse_settings(method, context.args)
    grid: dict[str, list[Any]] = {}
    for text in over:
        name, _, values = text.partition("=")
        if not ((name := name.strip().replace("-", "_")) and values):
            raise UsageError(f"--over must be like lr=0.001,0.004, got {text!r}.")
        for value in parse_values(method, name, values):
            check_settings(method, settings | {name: value})
            grid.setdefault(name, []).append(value)
    with importing():
        from pong_mcts.benchmark.tune import tune
    found = tune(o.find_code(method), task, grid, out=out, **keywords, **settings)
    lines = [[*found.best, "mean return"]]
    for trial in found.trials:
        mean = "failed" if trial.error else f"{trial.mean_return:+.2f}"
        lines.append([*map(str, trial.settings.values()), mean])
    best = " ".join(f"{name}={value}" for name, value in found.best.items())
    budgets = ", ".join(f"{value:+.2f}" for value in found.by_budget)
    text = f"{aligned(lines)}\n\nExpected best of 1, 2, ... trials: {budgets}\nBest: {best}"
    return found.to_dict(), text


@command(app, unchecked=["task"])  # A score may be of a task of the user's own.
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
        str | None, Option(help="Use only this protocol's scores.", show_default="the shared one")
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Allow methods that were not run on every task.")
    ] = False,
    method: o.OwnMethods = None,
    device: o.Device = None,
    workers: o.Workers = None,
) -> Output:
    """Make a table of runs that were trained on tasks.

    A run that has no score yet is scored first.
    """
    from pong_mcts.benchmark.formats import plot_format

    check_choice("format", format, _FORMATS)
    for path in filter(None, (plot, curves)):
        plot_format(path)
    classes = [*map(find_method_class, method or ())]
    with importing():
        from pong_mcts.benchmark.compare import compare
    found = compare(
        runs or (),
        baselines=baselines,
        tasks=task or None,
        protocol=protocol,
        partial=partial,
        device=device,
        workers=o.players(workers, device),
        method=classes,
    )
    if names := dict(_renaming(text, found.methods) for text in rename or ()):
        found = found.renamed(names)
    if against is not None:  # By its old name or its new one.
        row = against if against in found.methods else names.get(against, against)
        found = found.differences_from(row)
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


@command(app)
def rank(
    runs: Annotated[list[str], Argument(help="Runs, or any other policies that `eval` takes.")],
    task: Annotated[str, Option(help="The task whose games are the data.")],
    estimator: Annotated[
        str, Option(help=f"{', '.join(_ESTIMATORS)}, or your own function as FILE.py:NAME.")
    ] = "model",
    source: o.Source = None,
    method: o.OwnMethods = None,
    frame_stack: o.FrameStack = None,
) -> Output:
    """Order runs by off-policy estimates, without playing them.

    It also prints how well that estimator ordered the bundled policies on that task.
    """
    if not o.names_code(estimator):
        check_choice("estimator", estimator, _ESTIMATORS)
    classes = {kind.__name__: kind for kind in map(find_method_class, method or ())}
    with importing():
        from pong_mcts.nets.checkpoint import Checkpoint
        from pong_mcts.ope.estimators import NOT_VALUES, estimate
        from pong_mcts.ope.rallies import naming, refuse_duplicates
        from pong_mcts.ope.scores import stored_score
        from pong_mcts.run.load import open_agent
        from pong_mcts.runtime.hub import weights_path

    refuse_duplicates(runs)
    agents = {}
    for run in runs:
        with naming(run):
            policy, kind = find_policy(run), None
            if classes and isinstance(policy, str) and policy != "random":
                kind = classes.get(Checkpoint.read(weights_path(run)).method or "")
            agents[run] = open_agent(policy, frame_stack=frame_stack, method=kind)
    estimates = estimate(agents, task, estimator=find_policy(estimator), source=source)
    known = {run: value for run, value in estimates.items() if not math.isnan(value)}
    ranking: list[Result] = [
        {"rank": 1 + sum(other > value for other in known.values()), "run": run, "estimate": value}
        for run, value in sorted(known.items(), key=lambda item: -item[1])
    ]
    ranking += [{"rank": None, "run": run, "estimate": None} for run in runs if run not in known]
    result: Result = {"task": task, "estimator": estimator, "ranking": ranking, "reliability": None}
    result["estimates_point_value"] = estimator not in NOT_VALUES
    if score := stored_score(estimator, task):
        figures = {name: interval.value for name, interval in score.intervals.items()}
        rest = {"intervals": score.to_dict()["intervals"], "policies": len(score.estimates)}
        result["reliability"] = figures | rest
    return result, _ranking_text(result)


def _ranking_text(result: Result) -> str:
    is_value, reliability = result["estimates_point_value"], result["reliability"]
    lines = [["rank", "run", "estimated point value" if is_value else result["estimator"]]]
    ranked = [row for row in result["ranking"] if row["rank"]]
    lines += [[str(row["rank"]), row["run"], f"{row['estimate']:+.3f}"] for row in ranked]
    lines += [["unranked", row["run"], "none"] for row in result["ranking"][len(ranked) :]]
    notes = ["These are estimates from the data, not scores. `pong-mcts eval` gives a score."]
    if len(ranked) < len(result["ranking"]):
        notes.append(
            "An unranked run plays too differently from the data for importance sampling to "
            "estimate it. Try `--estimator model`."
        )
    if reliability is None:
        notes.append(
            "The reliability of {estimator} on {task} has not been measured. "
            "`pong_mcts.score_estimator` measures it.".format(**result)
        )
    else:

        def figure(name: str) -> str:
            return "{:.2f} ({:.2f} to {:.2f})".format(
                reliability[name], *reliability["intervals"][name]
            )

        error = f", an absolute error of {figure('absolute_error')}" if is_value else ""
        notes.append(
            f"Reliability: on {result['task']}, {result['estimator']} ordered "
            f"{reliability['policies']} bundled policies with a rank correlation of "
            f"{figure('rank_correlation')}{error} and a regret at 1 of {figure('regret_at_1')}. "
            "Brackets are 95% intervals. Those policies range from losing to winning nearly every "
            "point, and similar runs are harder to order."
        )
    return "\n\n".join([aligned(lines), *(textwrap.fill(note, 100) for note in notes)])
