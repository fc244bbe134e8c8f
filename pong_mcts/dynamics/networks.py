"""Small networks on object positions: their inputs' encoding, their MLP and their training loop."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pong_mcts.nets.optimiser import Muon, descend, learning_rate
from pong_mcts.runtime.progress import progress_bar

BATCH = 512
TYPICAL_MOVE = 4.0  # In pixels a step. It scales the networks' inputs.

_FREQUENCIES = torch.pi * torch.tensor([1.0, 2.0, 4.0])
_MOST_EPOCHS = 32


class Schedule(NamedTuple):
    """How long and how hard a network is trained."""

    updates: int
    learning_rate: float = 1e-2
    weight_decay: float = 0.1


def waves(numbers: Tensor) -> Tensor:
    """Numbers `[B]` of about -1 to 1, with Fourier features that help to learn sharp edges."""
    angles = _FREQUENCIES[:, None] * numbers
    return torch.cat([2 * numbers[None], angles.sin(), angles.cos()]).T


def joined(*parts: Tensor) -> Tensor:
    """float32 `[B, D]`, from parts `[B, ...]`. What is NaN, because it is unseen, becomes 0."""
    # Here and in `waves` the batch is last in memory, so that every operation is on long runs.
    return torch.cat([part.reshape(len(part), -1).T for part in parts]).nan_to_num_().T


def mlp(inputs: int, *widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, width in zip((inputs, *widths), widths, strict=False):
        layers += nn.Linear(before, width), nn.LayerNorm(width), nn.ReLU()
    return nn.Sequential(*layers)


def train(
    network: nn.Module,
    loss: Callable[[Tensor], Tensor],
    weights: Tensor,
    schedule: Schedule,
    title: str,
) -> None:
    """Minimise `loss(rows)`, on batches of rows that are drawn in proportion to `weights`."""
    updates = min(schedule.updates, math.ceil(_MOST_EPOCHS * len(weights) / BATCH))
    optimiser = Muon(network, schedule.weight_decay, newton_schulz_steps=3)
    batches = torch.multinomial(weights, updates * BATCH, replacement=True).view(updates, BATCH)
    with torch.enable_grad():
        for step, rows in enumerate(progress_bar(title, updates, "update", iterable=batches)):
            descend(optimiser, loss(rows), learning_rate(schedule.learning_rate, step, updates))
    network.requires_grad_(False)
