"""Train and score each run that the docs report and that has no score under `results/` yet.

    python scripts/run_grid.py [--suite tuned] [--method cql] [--task replay] [--seed 0]

The suites are `tuned` and `benchmark`, which are the two groups of the benchmark's table,
`defaults`, `controls` and `agents`. A method is tuned on a task before its first tuned run there.
Training uses one core, so start the script once for each core, with another method or task. The
runs stay in `runs/`.
"""

import torch
import typer

import pong_mcts
from pong_mcts.run.run import Run
from pong_mcts.run.scores import NO_TASK, Score, Trial
from results.plan import RESULTS, Reported, planned
from results.tuning import tune_once


def make(row: Reported) -> Score:
    if row.task == NO_TASK:
        return play_bundled(row)
    if row.settings.get("tuned"):
        tune_once(str(row.method), row.task)
    options = {"out": row.folder, "workers": 1, **row.settings}
    pong_mcts.run_benchmark(row.method, row.task, [row.seed], **options)
    return Run.open(row.folder / f"{row.task}-{row.seed}").score(Trial())


def play_bundled(row: Reported) -> Score:
    trial, agent = Trial(), pong_mcts.load_agent(row.method, **row.settings)
    returns = pong_mcts.evaluate(agent, **trial._asdict(), workers=1).returns
    run = {"method": row.name, "task": NO_TASK, "task_hash": NO_TASK}
    return Score(**run, seed=0, trial=trial, returns=returns, version=pong_mcts.__version__)


def main(
    suite: str | None = None,
    method: str | None = None,
    task: str | None = None,
    seed: int | None = None,
) -> None:
    torch.set_num_threads(1)
    asked = {"suite": suite, "task": task, "seed": seed}
    runs = [r for r in planned() if all(v in (None, getattr(r, k)) for k, v in asked.items())]
    runs = [run for run in runs if method in (None, run.name, run.method)]
    if not runs:
        raise typer.BadParameter("No reported run matches these options.")
    for run in runs:
        if not (path := RESULTS / run.file).exists():
            (score := make(run)).model_copy(update={"method": run.name}).write(path)
            print(run.file, f"{sum(score.returns) / len(score.returns):.1f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
