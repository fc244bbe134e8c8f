"""Results as text for people, or as JSON."""

import json
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from inspect import Parameter, signature
from typing import Any

from pong_mcts.cli.options import Json
from pong_mcts.errors import UsageError
from pong_mcts.spec import AGENTS, POLICY_FILES

Result = dict[str, Any]
Command = Callable[..., Any]


def show(result: Result, as_json: bool, as_text: Callable[[Result], str]) -> None:
    print(json.dumps(result) if as_json else as_text(result))


def prints(as_text: Callable[[Result], str] | None = None) -> Callable[[Command], Command]:
    """Make a command of a function that returns a result. It gains the option `--json`.

    Args:
        as_text: If left out, the function returns both its result and the text to print.
    """

    def decorate(function: Command) -> Command:
        @wraps(function)
        def command(as_json: bool, **arguments: Any) -> None:
            _refuse_missing_values(arguments)
            with redirect_stdout(sys.stderr):  # A user's code may print.
                result = function(**arguments)
            if as_text is None:
                print(json.dumps(result[0]) if as_json else result[1])
            else:
                show(result, as_json, as_text)

        own = signature(function)
        added = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)
        vars(command)["__signature__"] = own.replace(parameters=[*own.parameters.values(), added])
        command.__annotations__ = function.__annotations__ | {"as_json": Json}
        return command

    return decorate


def _refuse_missing_values(arguments: dict[str, Any]) -> None:
    """The parser takes the next option for a missing value, as in `--out --json`."""
    for name, given in arguments.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, str | os.PathLike) and str(value).startswith("--"):
                raise UsageError(f"`{name}` needs a value, but the option {value} is in its place.")


def _table(*lines: list[str], right: range = range(0)) -> str:
    from pong_mcts.benchmark.formats import aligned

    return aligned(lines, right)


def dataset_text(manifest: Result) -> str:
    lines = [["config", "split", "games", "rows", "mean return"]]
    for name, config in manifest["configs"].items():
        for split, facts in config["splits"].items():
            mean = "?" if facts["mean_return"] is None else f"{facts['mean_return']:.2f}"
            lines.append([name, split, str(facts["games"] or "?"), f"{facts['rows']:,}", mean])
    columns = [f"{name}: {', '.join(c['columns'])}" for name, c in manifest["configs"].items()]
    made = [f"{key}: {value}" for key, value in manifest.items() if key not in ("configs", "files")]
    return "\n".join([_table(*lines, right=range(2, 5)), "", *columns, "", *made])


def tasks_text(tasks: Result) -> str:
    cells = "{games}", "{steps:,}", "{mean_return:.2f}", "{best_return:.0f}", "{asks}"
    lines = ([name, *(cell.format(**task) for cell in cells)] for name, task in tasks.items())
    heading = ["task", "games", "steps", "mean return", "best", "question"]
    return _table(heading, *lines, right=range(1, 5))


def tuning_text(result: Result) -> str:
    lines = [[*result["best"], "mean return"]]
    for trial in result["trials"]:
        mean = "failed" if trial["error"] else f"{trial['mean_return']:+.2f}"
        lines.append([*map(str, trial["settings"].values()), mean])
    best = " ".join(f"{name}={value}" for name, value in result["best"].items())
    budgets = ", ".join(f"{value:+.2f}" for value in result["by_budget"])
    return f"{_table(*lines)}\n\nExpected best of 1, 2, ... trials: {budgets}\nBest: {best}"


def exported_text(result: Result) -> str:
    return f"Exported {result['rows']:,} rows of {result['config']} to {result['out']}"


def viewed_text(result: Result) -> str:
    lines = [f"Wrote game {result['episode_id']} to {result['page']}. Open it in a browser."]
    if "agent" in result:
        lines.append(
            "{agent} would have moved the paddle differently at {disagreements:,} of {steps:,} "
            "steps.".format(**result)
        )
    return "\n".join(lines)


def acted_text(result: Result) -> str:
    return f"Played {result['steps']:,} game steps for {result['store']}"


def verified_text(report: Result) -> str:
    return f"Verified {report['files']} files, {report['games']} games, {report['rows']:,} rows."


def published_text(result: Result) -> str:
    amount = f"{len(result['files'])} files, {result['bytes'] / 1e6:,.1f} MB"
    if result["dry_run"]:
        return "\n".join([*result["files"], f"Would upload {amount}, to {result['repo_id']}."])
    return f"Published {amount}, at {result['url']}"


def score_text(result: Result) -> str:
    returns, error = result["returns"], result["standard_error"]
    score = result["normalised_score"]
    lines = [
        f"Mean return {result['mean_return']:+.2f} under {result['protocol']} "
        + ("in 1 game" if error is None else f"over {len(returns)} games (s.e. {error:.2f})"),
        "There is no normalised score, because --max-steps cut games short."
        if score is None
        else f"Normalised score: {score:.1f} (0 is random play, 100 the expert)",
        "Returns: " + " ".join(f"{score:+.0f}" for score in returns),
        f"Mean length: {sum(result['lengths']) / len(returns):,.0f} steps",
    ]
    return "\n".join(lines + _details(result))


def run_text(result: Result) -> str:
    unit = "game steps" if {"steps_per_second", "games"} & result.keys() else "updates"
    run = result["run"]  # A bare name may be that of a bundled agent, or look like an option.
    is_ambiguous = run.startswith(("-", "~")) or run in ("random", *AGENTS, *POLICY_FILES)
    command = ["pong-mcts", "eval", os.path.join(".", run) if is_ambiguous else run]
    command += ["--method", result["method"]] if "method" in result else []
    return "\n".join(
        [
            f"Trained for {result['steps']:,} {unit} in {result['seconds']:.0f} s",
            *_details(result),
            f"Score it with: {shlex.join(command)}",
        ]
    )


def _details(result: Result) -> list[str]:
    lines = []
    if result.get("accuracy") is not None:
        lines.append(f"Accuracy on held-out games: {result['accuracy']:.1%}")
    if "policy_lag" in result:
        lag, replaced = result["policy_lag"], result["actors_replaced"]
        lines.append(f"Policy lag: {lag:.1f} updates. Actors replaced: {replaced}")
    return lines + [f"{k.title()}: {result[k]}" for k in ("data", "run", "video") if k in result]
