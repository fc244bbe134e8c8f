"""Do `cql`'s and `iql`'s Q-values lie below the true ones, on actions in and out of the data?

    pong-mcts train cql --task medium --steps 3000 --lr 0.0025 --alpha 0.02 --out runs/cql
    pong-mcts train iql --task medium --steps 2000 --lr 0.0025 --beta 30 --out runs/iql
    python examples/q_values.py runs/cql runs/iql --out q_values.json

The rows are drawn from the runs' training games. A true value is the return of taking the action
and then following the run's own policy, with the run's discount. One rollout for each action is a
noisy estimate, but an unbiased one, so the errors are averaged over many rows.
"""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

import pong_mcts


def values_of(
    run: Path, data: str | None, games: int, rows: int, max_steps: int, seed: int
) -> dict[str, np.ndarray]:
    """The data's `actions` `[rows]`, and the `learned` and `true` Q-values `[rows, 6]`."""
    settings = json.loads((run / "run.json").read_bytes())["settings"]
    if settings["method"] not in ("cql", "iql") or "task" not in settings:
        raise typer.BadParameter(f"{run} must be a run of cql or iql that was trained with --task.")
    task = settings["task"]
    episodes = pong_mcts.TASKS[task].games[:games]
    loader = pong_mcts.make_transitions(
        data, task=task, episodes=episodes, batch_size=rows, seed=seed
    )
    batch = next(iter(loader))
    with torch.no_grad():
        outputs = pong_mcts.load_network(run).online(batch.observations)
    learned = outputs[0] if settings["method"] == "iql" else outputs  # `iql` gives Q and V.
    true = pong_mcts.true_action_values(
        data,
        batch.episode_ids.numpy(),
        batch.steps.numpy(),
        run,
        rollouts=1,
        discount=settings["discount"],
        max_steps=max_steps,
        seed=seed,
    )
    return {"actions": batch.actions.numpy(), "learned": learned.numpy(), "true": true.values}


def taken_and_others(values: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `[rows, 6]`, the value of the data's action and the mean of the other five."""
    taken = values[np.arange(len(values)), actions]
    return taken, (values.sum(1) - taken) / 5


def main(
    runs: list[Path],
    out: Annotated[Path | None, typer.Option(help="A new file for each row's values.")] = None,
    data: str | None = None,
    games: int = 8,
    rows: int = 200,
    max_steps: Annotated[int, typer.Option(help="A rollout's limit; 0.98 ** 250 < 0.01.")] = 250,
    seed: int = 0,
) -> None:
    if out is not None and out.exists():
        raise typer.BadParameter(f"{out} exists. Name a new file.")
    results = {}
    for run in runs:
        found = values_of(run, data, games, rows, max_steps, seed)
        results[str(run)] = {name: values.tolist() for name, values in found.items()}
        errors = taken_and_others(found["learned"] - found["true"], found["actions"])
        for actions, error in zip(("the data's action", "other actions"), errors, strict=True):
            radius = 1.96 * error.std(ddof=1) / len(error) ** 0.5
            print(f"{run}, {actions}: Q - true Q = {error.mean():+.3f} ± {radius:.3f}", flush=True)
    if out is not None:
        out.write_text(json.dumps(results))


if __name__ == "__main__":
    typer.run(main)
