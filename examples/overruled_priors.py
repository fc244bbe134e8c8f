"""Where a search overrules its prior, how often is it right in the emulator, and by how much?

    python examples/overruled_priors.py medium --rows 76000 --pairs 5000 --out medium.json
    python examples/overruled_priors.py expert --rows 24000 --pairs 1200 --out expert.json

At a sample of such rows, the search's action and the prior's are each played once, with the same
random draws. The prior then plays on to the next point, so the difference is what that one use of
the search gained. A second sample holds the tenth of those rows where the search expected most.
"""

import json
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import pong_mcts

CONFIGS = {"medium": "medium", "expert": "light"}  # The games that each agent played.
Z = 1.96  # For 95% intervals.
Columns = dict[str, np.ndarray]


def overruled_rows(data: str | None, agent: str, rows: int) -> Columns:
    """Their ids and steps, the search's and the prior's `actions`, and the `expected` gain."""
    trees = pong_mcts.search_trees(data, config=CONFIGS[agent], rows=range(rows))
    parts = []
    for batch in trees.with_format("numpy").iter(1000):
        actions = np.column_stack([batch["chosen_action"], batch["priors"][:, 0].argmax(1)])
        q = np.take_along_axis(batch["action_values"], actions, 1)
        found = {"episode_id": batch["episode_id"], "step": batch["step"], "actions": actions}
        parts.append(found | {"expected": q[:, 0] - q[:, 1]})
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    overruled = columns["actions"][:, 0] != columns["actions"][:, 1]
    return {name: values[overruled] for name, values in columns.items()}


def paired_returns(data: str | None, agent: str, rows: Columns, seed: int) -> np.ndarray:
    """`[rows, 2]`: the returns of the two actions, with the discount of the agent's Q-values."""
    prior = pong_mcts.load_agent(agent, simulations=0)
    assert prior.world_model is not None
    found = pong_mcts.true_action_values(
        data,
        rows["episode_id"],
        rows["step"],
        prior,
        actions=rows["actions"],
        rollouts=1,
        discount=prior.world_model.config.discount,
        max_steps=500,
        seed=seed,
    )
    return np.take_along_axis(found.values, rows["actions"], 1)


def summary(expected: np.ndarray, returns: np.ndarray) -> dict[str, str]:
    """The figures of one sample, with 95% intervals."""
    points, gains = np.sign(returns[:, 0]) - np.sign(returns[:, 1]), returns[:, 0] - returns[:, 1]
    better, changed = (points > 0).sum(), (points != 0).sum()
    # Wilson's interval, for the share of the changed points that the search's action won.
    middle = (better + Z**2 / 2) / (changed + Z**2)
    variance = better * (changed - better) / max(changed, 1)
    radius = Z * (variance + Z**2 / 4) ** 0.5 / (changed + Z**2)
    mean, error = gains.mean(), Z * gains.std(ddof=1) / len(gains) ** 0.5
    return {
        "Pairs": f"{len(gains):,}",
        "Point changed": f"{changed:,}",
        "Search was right": f"{better / max(changed, 1):.0%} "
        f"({middle - radius:.0%} to {middle + radius:.0%})",
        "Expected gain": f"{expected.mean():.3f}",
        "True gain": f"{mean:.3f} ({mean - error:.3f} to {mean + error:.3f})",
    }


def main(
    agent: Annotated[str, typer.Argument(help="medium or expert.")],
    rows: Annotated[int, typer.Option(help="The first rows of its training games.")] = 10_000,
    pairs: Annotated[int, typer.Option(help="The most rows in a sample.")] = 500,
    out: Annotated[Path | None, typer.Option(help="A new file for each pair's returns.")] = None,
    data: str | None = None,
    seed: int = 0,
) -> None:
    if agent not in CONFIGS:
        raise typer.BadParameter(f"The agent must be {' or '.join(CONFIGS)}.")
    if out is not None and out.exists():
        raise typer.BadParameter(f"{out} exists. Name a new file.")
    overruled, rng = overruled_rows(data, agent, rows), np.random.default_rng(seed)
    order, games = np.argsort(-overruled["expected"]), len(set(overruled["episode_id"]))
    print(f"The search overruled the prior at {len(order):,} of {rows:,} rows, in {games} games.")
    samples = {}
    for name, group in {"all": order, "top tenth": order[: max(2, len(order) // 10)]}.items():
        chosen = rng.permutation(group)[:pairs]
        sample = {column: values[chosen] for column, values in overruled.items()}
        measured = {
            "expected": sample["expected"].astype(float).round(4),
            "returns": paired_returns(data, agent, sample, seed).round(4),
        }
        samples[name] = {column: values.tolist() for column, values in measured.items()}
        figures = summary(**measured).items()
        print(f"{name}:", "; ".join(f"{heading} {text}" for heading, text in figures), flush=True)
    if out is not None:
        options = f"--rows {rows} --pairs {pairs} --seed {seed}"
        command = f"examples/overruled_priors.py {agent} {options}"
        counts = {"rows": rows, "games": games, "overruled": len(order)}
        out.write_text(json.dumps({"command": command, **counts, "samples": samples}))


if __name__ == "__main__":
    typer.run(main)
