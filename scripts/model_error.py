"""How far the expert's imagined rewards and values drift from the real ones, by depth.

    python scripts/model_error.py

From each step of the release's `test` games, the dynamics follow the actions that were played.
"""

import numpy as np
import torch
import typer

from pong_mcts.agents.expert import Imagination
from pong_mcts.dataset.configs import games_of
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.game.replay import replay
from pong_mcts.nets.checkpoint import load_model
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import Latent, WorldModel
from pong_mcts.spec import EXPERT_WEIGHTS, FRAME_STACK, RELEASE_LOGS

DEPTHS = (1, 2, 3, 5, 10)


def errors_in(model: WorldModel, log: GameLog) -> np.ndarray:
    """`[depths, 4, roots]`: the table's columns, NaN where one does not apply."""
    frames, outcomes = zip(*replay(log), strict=True)
    rewards = np.array([outcome.reward for outcome in outcomes])
    stacks = (np.arange(len(log))[:, None] + np.arange(1 - FRAME_STACK, 1)).clip(0)
    seen = model.represent(court(np.stack(frames))[stacks])
    values = model.predict(seen)[1].numpy()

    roots = len(log) - max(DEPTHS)
    imagination = Imagination(model, Latent(*(part[:roots] for part in seen)), max(DEPTHS))
    rally_on, rows = np.ones(roots, bool), []
    for depth in range(1, max(DEPTHS) + 1):
        step = np.arange(roots) + depth - 1
        found = imagination(np.full(roots, depth - 1), log.actions[step].astype(np.int64), depth)
        missed = np.where(rally_on, abs(found.reward - rewards[step]), np.nan)
        at_points = np.where(rewards[step] != 0, missed, np.nan)
        rally_on &= rewards[step] == 0  # The search does not look past a point.
        drifts = abs(np.stack([found.value, values[:roots]]) - values[step + 1])
        if depth in DEPTHS:
            rows.append([missed, at_points, *np.where(rally_on, drifts, np.nan)])
    return np.array(rows)


@torch.inference_mode()
def main(config: str = "default") -> None:
    model = load_model(EXPERT_WEIGHTS)
    assert isinstance(model, WorldModel)
    logs = games_of(config, read_logs(RELEASE_LOGS))["test"]
    errors = np.concatenate([errors_in(model, log) for log in logs], axis=2)
    print(f"Mean absolute error over {errors.shape[2]:,} steps of {len(logs)} games\n")
    print("| Depth | Reward | Reward, at points | Value | Value, if the root's were kept |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for depth, row in zip(DEPTHS, np.nanmean(errors, axis=2), strict=True):
        print(f"| {depth} | {' | '.join(f'{error:.4f}' for error in row)} |")


if __name__ == "__main__":
    typer.run(main)
