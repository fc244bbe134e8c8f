"""`pong-mcts rank`: ordering runs from a task's data, without playing them."""

import math
import textwrap
from typing import Annotated, Any

from typer import Argument, Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.options import find_method_class, find_policy
from pong_mcts.cli.output import Result, prints

app = Typer(rich_markup_mode=None)


def _ranking_text(result: Result) -> str:
    from pong_mcts.benchmark.formats import aligned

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


@app.command()
@prints(_ranking_text)
def rank(
    runs: Annotated[
        list[str], Argument(help="Runs, checkpoints, or any other policies that `eval` takes.")
    ],
    task: Annotated[str, Option(help="The task whose games are the data.")],
    estimator: Annotated[
        str,
        Option(
            help="model, fqe, doubly-robust, importance-sampling, agreement, or your own function "
            "as FILE.py:NAME."
        ),
    ] = "model",
    source: o.Source = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:Class", help="The class, for runs of your own method; repeatable."),
    ] = None,
    frame_stack: o.FrameStack = None,
) -> Result:
    """Order runs by off-policy estimates, without playing them.

    It also prints how well that estimator ordered the bundled policies on that task.
    """
    from pong_mcts.ope.estimators import NOT_VALUES, estimate
    from pong_mcts.ope.rallies import refuse_duplicates
    from pong_mcts.ope.scores import stored_score

    refuse_duplicates(runs)
    classes = {kind.__name__: kind for kind in map(find_method_class, method or ())}
    agents = {run: _agent(run, classes, frame_stack) for run in runs}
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
    return result


def _agent(run: str, classes: dict[str, Any], frame_stack: int | None) -> Any:
    """The agent, made by that one of `classes` which its checkpoint names."""
    from pong_mcts.nets.checkpoint import Checkpoint, weights_path
    from pong_mcts.ope.rallies import naming
    from pong_mcts.run.load import open_agent

    with naming(run):
        policy, method = find_policy(run), None
        if classes and isinstance(policy, str) and policy != "random":
            method = classes.get(Checkpoint.read(weights_path(run)).method or "")
        return open_agent(policy, frame_stack=frame_stack, method=method)
