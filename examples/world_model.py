"""Does a world model that has seen only expert play know what other actions would have done?

    python examples/world_model.py --out world_model.json

A small model predicts the positions of the ball and the paddles, which are read from the frames.
It is trained on expert games, and again on as many steps of a beginner's games. Both are scored
from rows of held-out expert games: on the actions that were played, and on actions that were not,
whose true outcome comes from resetting the emulator to the row.
"""

import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor, nn

import pong_mcts

HISTORY, HORIZON = 4, 5
POSITIONS = "player_y", "enemy_y", "ball_y", "ball_x"
TASKS = "expert-small", "replay"
BATCH = 250


class Sequences(NamedTuple):
    past: Tensor  # [N, HISTORY, 4]
    actions: Tensor  # [N, HORIZON]
    future: Tensor  # [N, HORIZON, 4], the positions after each action


def positions(frames: Tensor) -> Tensor:
    """`POSITIONS` `[..., 4]` in pixels, from uint8 `[..., 96, 96, 3]`. Absent objects are at 0."""
    brightness = (frames[..., 17:88, :, 1].float() - 80).relu()  # The background's green is 72.

    def centre(weights: Tensor) -> Tensor:
        return weights @ torch.arange(1.0, weights.shape[-1] + 1) / (weights.sum(-1) + 1e-6)

    player, enemy, ball = brightness[..., 85], brightness[..., 10], brightness[..., 13:83]
    return torch.stack([*map(centre, (player, enemy, ball.sum(-1), ball.sum(-2)))], -1)


class WorldModel(nn.Module):
    """A GRU that starts from the last positions, and takes one action at each step."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(4 * HISTORY, width), nn.ReLU(), nn.Linear(width, width), nn.Tanh()
        )
        self.dynamics = nn.GRU(6, width, batch_first=True)
        self.movement = nn.Linear(width, 4)

    def forward(self, past: Tensor, actions: Tensor) -> Tensor:
        now, speeds = past[:, -1:], past.diff(dim=1).clamp(-16, 16)
        state = self.encoder(torch.cat([now / 18 - 2, speeds / 4], 1).flatten(1))
        states, _ = self.dynamics(torch.eye(6)[actions], state[None])
        return now + 4 * self.movement(states).cumsum(1)


def sequences(batch: pong_mcts.Batch) -> tuple[Sequences, Tensor]:
    """The batch's windows that are not padded, and their indices."""
    whole = batch.mask.all(1).nonzero()[:, 0]
    seen = positions(batch.observations[:, :, 0])[whole]
    actions = batch.actions[whole, HISTORY - 1 : -1]
    return Sequences(seen[:, :HISTORY], actions, seen[:, HISTORY:]), whole


def train(data: str | None, task: str, steps: int, updates: int, seed: int) -> WorldModel:
    """A model of the task's first `steps` steps."""
    loader = pong_mcts.make_loader(
        data, task=task, batch_size=BATCH, window=HISTORY + HORIZON, stride=1, shuffle=False
    )
    parts = [sequences(batch)[0] for batch in islice(loader, max(1, steps // BATCH))]
    past, actions, future = map(torch.cat, zip(*parts, strict=True))
    torch.manual_seed(seed)
    model = WorldModel()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, updates)
    for chosen in torch.randint(len(past), (updates, BATCH)):
        optimiser.zero_grad()
        nn.functional.l1_loss(model(past[chosen], actions[chosen]), future[chosen]).backward()
        optimiser.step()
        schedule.step()
    return model


def held_out(data: str | None, rows: int, seed: int) -> dict[str, Sequences]:
    """From the same rows: what was played, and other actions with the emulator's answer to them."""
    loader = pong_mcts.make_loader(
        data,
        task="expert",
        split="validation",
        batch_size=rows,
        window=HISTORY + HORIZON,
        seed=seed,
    )
    batch = next(iter(loader))
    assert batch.episode_ids is not None and batch.timesteps is not None
    played, whole = sequences(batch)
    shifts = np.random.default_rng(seed).integers(1, 6, played.actions.shape)
    others = (played.actions + torch.from_numpy(shifts)) % 6
    starts = batch.episode_ids[whole], batch.timesteps[whole, HISTORY - 1]
    env, frames = pong_mcts.make_env(), []
    for episode_id, step, actions in zip(*starts, others, strict=True):
        env.reset(options={"source": data, "episode_id": episode_id, "step": step})
        ended = False
        for action in actions:
            if not ended:  # Other actions may end the game early. Its last frame then repeats.
                frame, _, ended, _, _ = env.step(action)
            frames.append(frame)
    future = positions(torch.from_numpy(np.stack(frames))).view_as(played.future)
    return {"played": played, "never played": Sequences(played.past, others, future)}


def main(
    out: Annotated[Path | None, typer.Option(help="A new file for each row's errors.")] = None,
    data: str | None = None,
    steps: int = 20_000,
    updates: int = 4_000,
    rows: int = 500,
    seed: int = 0,
) -> None:
    if out is not None and out.exists():
        raise typer.BadParameter(f"{out} exists. Name a new file.")
    tests, results = held_out(data, rows, seed), []
    models = {task: train(data, task, steps, updates, seed) for task in TASKS}
    print(f"{f'error in pixels after {HORIZON} steps':<32}", *(f"{name:>9}" for name in POSITIONS))
    predictors: dict[str, Callable[..., Tensor]] = {"no movement": lambda past, _: past[:, -1:]}
    for name, model in (predictors | models).items():
        for kind, (past, actions, future) in tests.items():
            with torch.no_grad():
                errors = (model(past, actions) - future).abs()  # [rows, HORIZON, 4]
            print(f"{f'{name}, {kind}':<32}", *(f"{e:>9.2f}" for e in errors[:, -1].mean(0)))
            means, deviations = errors.mean(0).tolist(), errors.std(0) / len(errors) ** 0.5
            facts = {"model": name, "actions": kind, "rows": len(errors)}
            results.append(facts | {"errors": means, "standard_errors": deviations.tolist()})
    if out is not None:
        out.write_text(json.dumps(results))


if __name__ == "__main__":
    typer.run(main)
