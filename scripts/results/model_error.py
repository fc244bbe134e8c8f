"""How far a bundled agent's imagined rewards and values drift from the real ones, by depth.

    python scripts/results/model_error.py
    python scripts/results/model_error.py --config medium --beside RUN/points/NEXT.safetensors

From each step of the release's `test` games, the dynamics follow the actions that were played.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from pong_mcts.agents.expert import Expert, ModelRollout
from pong_mcts.dataset.configs import bundled_games, bundled_players, games_of
from pong_mcts.game.log import GameLog
from pong_mcts.game.replay import replay
from pong_mcts.nets.checkpoint import load_model
from pong_mcts.nets.world_model import Latent, WorldModel
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.search.mcts import root_action_values
from pong_mcts.spec import COURT

DEPTHS = (1, 2, 3, 5, 10)


def world_model(path: Path) -> WorldModel:
    model = load_model(path)
    assert isinstance(model, WorldModel)
    return model


def stacks_of(log: GameLog) -> tuple[torch.Tensor, np.ndarray]:
    """Each step's stack of courts, and its reward."""
    frames, outcomes = zip(*replay(log), strict=True)
    steps = np.arange(len(log))
    stacks = torch.from_numpy(np.stack(frames)[COURT][stack_rows(steps, steps)])
    return stacks, np.array([outcome.reward for outcome in outcomes])


def gaps(model: WorldModel, stacks: torch.Tensor) -> list[np.ndarray]:
    """RIGHT's lead over LEFT at each step, in the search's action values and in the prior."""
    tree, _ = Expert(model, plain_puct=True).grow(stacks)
    return [x[:, 2] - x[:, 3] for x in (root_action_values(tree), np.log(tree.priors[:, 0]))]


def errors_in(model: WorldModel, log: GameLog) -> np.ndarray:
    """`[depths, 4, roots]`: the table's columns, NaN where one does not apply."""
    stacks, rewards = stacks_of(log)
    seen = model.represent(stacks)
    values = model.predict(seen)[1].numpy()

    roots = len(log) - max(DEPTHS)
    rollout = ModelRollout(model, Latent(*(part[:roots] for part in seen)), max(DEPTHS))
    rally_on, rows = np.ones(roots, bool), []
    for depth in range(1, max(DEPTHS) + 1):
        step = np.arange(roots) + depth - 1
        found = rollout(np.full(roots, depth - 1), log.actions[step].astype(np.int64), depth)
        missed = np.where(rally_on, abs(found.reward - rewards[step]), np.nan)
        at_points = np.where(rewards[step] != 0, missed, np.nan)
        rally_on &= rewards[step] == 0  # The search does not look past a point.
        drifts = abs(np.stack([found.value, values[:roots]]) - values[step + 1])
        if depth in DEPTHS:
            rows.append([missed, at_points, *np.where(rally_on, drifts, np.nan)])
    return np.array(rows)


@torch.inference_mode()
def main(
    config: str = "default",
    beside: Annotated[Path | None, typer.Option(help="Its run's next saved point.")] = None,
) -> None:
    logs = games_of(config, bundled_games([config]))["test"]
    model = world_model(bundled_players()[logs[0].agent])
    errors = np.concatenate([errors_in(model, log) for log in logs], axis=2)
    print(f"Mean absolute error over {errors.shape[2]:,} steps of {len(logs)} games\n")
    print("| Depth | Reward | Reward, on steps with a point | Value | Value, baseline |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for depth, row in zip(DEPTHS, np.nanmean(errors, axis=2), strict=True):
        print(f"| {depth} | {' | '.join(f'{error:.4f}' for error in row)} |")
    if beside:
        one, other = (gaps(each, stacks_of(logs[0])[0]) for each in (model, world_model(beside)))
        print("\nUp less down, at two saved points | Root mean square | Correlation")
        for name, a, b in zip(("action values", "the prior's logits"), one, other, strict=True):
            print(f"{name} | {np.sqrt(np.mean(a**2)):.3f} | {np.corrcoef(a, b)[0, 1]:.2f}")


if __name__ == "__main__":
    typer.run(main)
