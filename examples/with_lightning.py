"""Behaviour cloning with Lightning. Its checkpoints keep the loader's place.

python examples/with_lightning.py data
"""

import lightning
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F

import pong_mcts


class Clone(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 10 * 10, 256), nn.ReLU(), nn.Linear(256, 6)),
        )

    def forward(self, stacks: Tensor) -> Tensor:
        """Logits `[B, 6]` from uint8 `[B, 4, 96, 96, 3]`. The court's green is 72."""
        return self.layers((stacks[..., 1].float() - 72) / 64)

    def training_step(self, batch: pong_mcts.Batch) -> Tensor:
        return F.cross_entropy(self(batch.observations[:, 0]), batch.actions[:, 0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def main(data: str, updates: int = 10_000, episodes: int = 10) -> None:
    lightning.seed_everything(0)
    loader = pong_mcts.make_loader(data, config="light", batch_size=128, window=1, frame_stack=4)
    model = Clone()
    lightning.Trainer(max_steps=updates, default_root_dir="runs/lightning").fit(model, loader)
    print("Mean return:", pong_mcts.evaluate(model, episodes, "sticky").mean_return)


if __name__ == "__main__":
    typer.run(main)
