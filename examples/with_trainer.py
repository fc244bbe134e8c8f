"""A return-conditioned sequence model with the Hugging Face `Trainer`.

It reads returns-to-go in training, and counts down its own as it plays.

python examples/with_trainer.py data
"""

from typing import Any

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Trainer, TrainingArguments, set_seed

import pong_mcts

WINDOW = 8


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.see = nn.Sequential(
            *(nn.Conv2d(1, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 10 * 10, 127), nn.ReLU()),
        )
        self.remember, self.head = nn.GRU(128, 128, batch_first=True), nn.Linear(128, 6)

    def forward(
        self, observations: Tensor, returns_to_go: Tensor, labels: Any = None, **_: Any
    ) -> dict[str, Tensor]:
        """A batch's fields arrive by name. Frames are uint8 `[B, T, 1, 96, 96, 3]`."""
        seen = self.see((observations[..., 1].flatten(0, 1).float() - 72) / 64)
        steps = torch.cat(
            [seen.unflatten(0, returns_to_go.shape), returns_to_go[..., None] / 21], 2
        )
        logits = self.head(self.remember(steps)[0])
        if labels is None:
            return {"logits": logits}
        return {"logits": logits, "loss": F.cross_entropy(logits.mT, labels.target_ids)}


class Player:
    """Asks the model for a perfect game."""

    def __init__(self, model: Model) -> None:
        self.model = model.cpu().eval()

    def reset(self) -> None:
        self.frames: list[np.ndarray] = []
        self.wanted = [21.0]

    @torch.no_grad()
    def __call__(self, frame: np.ndarray) -> Tensor:
        self.frames = [*self.frames, frame][-WINDOW:]
        frames = torch.from_numpy(np.stack(self.frames))[None, :, None]
        logits = self.model(frames, torch.tensor([self.wanted[-WINDOW:]]))["logits"]
        return logits[0, -1].argmax()

    def observe(self, action: int, reward: float) -> None:
        self.wanted.append(self.wanted[-1] - reward)


def main(data: str, config: str = "mixed", updates: int = 10_000, episodes: int = 10) -> None:
    class FromLoader(Trainer):
        def get_train_dataloader(self) -> Any:
            return pong_mcts.make_loader(data, config=config, batch_size=16, window=WINDOW)

    set_seed(0)
    model = Model()
    arguments = TrainingArguments(
        "runs/trainer", max_steps=updates, learning_rate=1e-3, report_to=[]
    )
    FromLoader(model, arguments).train()
    print("Mean return:", pong_mcts.evaluate(Player(model), episodes, "sticky").mean_return)


if __name__ == "__main__":
    typer.run(main)
