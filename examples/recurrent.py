"""A recurrent `Method`: an LSTM that clones the expert from single frames.

    python examples/recurrent.py data runs/recurrent
    pong-mcts eval runs/recurrent --method examples/recurrent.py:RecurrentCloning

One frame does not show where the ball is going, so the LSTM has to remember it. The batches come
from a standard `DataLoader`. `make_loader` gives the same windows faster.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import pong_mcts


class Network(nn.Module):
    def __init__(self, lstm_type: str) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(1, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 7 * 10, 128), nn.LayerNorm(128), nn.ReLU()),
        )
        self.lstm, self.head = pong_mcts.get_lstm(lstm_type, 128, 128), nn.Linear(128, 6)

    def forward(self, stacks: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Logits `[B, T, 6]` and each row's next state, from uint8 `[B, T, stack, 96, 96, 3]`."""
        green = stacks[:, :, -1:, 16:88, :, 1].flatten(0, 1)  # The newest frame's playing area.
        seen = self.encoder((green.float() - 72) / 16).unflatten(0, stacks.shape[:2])
        remembered, state = self.lstm(seen.transpose(0, 1), state)  # It takes time first.
        return self.head(seen + remembered.transpose(0, 1)), state


class RecurrentAgent(pong_mcts.Agent):
    """Samples from the network. Its memory of each game is the LSTM's state."""

    network: Network

    def __init__(self, network: Network) -> None:
        self.network = network.eval()

    @torch.no_grad()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> pong_mcts.Decision:
        device = self.network.head.weight.device
        logits, states = self.network(torch.from_numpy(stacks)[:, None].to(device), memories)
        return pong_mcts.Decision((logits[:, 0] / 0.25).softmax(1).cpu().numpy(), states)


class RecurrentCloning(pong_mcts.Method):
    CONFIG = None  # It reads its own rows, in `batches`.

    folder: str = Field("data", description="The dataset's folder.")
    window: int = Field(32, ge=1, description="Steps in a sequence.")
    lstm_type: str = Field("normal", description="normal, pytorch or gru.")

    def batches(self, training: pong_mcts.Training) -> Iterator[pong_mcts.Batch]:
        loader = DataLoader(
            pong_mcts.windows(pong_mcts.load(self.folder, "light"), self.window),
            batch_size=max(1, self.batch // self.window),
            shuffle=True,
            collate_fn=pong_mcts.collate_sequences,
        )
        while True:
            for batch in loader:
                yield batch.to(training.device)

    def network(self, own: nn.Module | None) -> Network:
        return Network(self.lstm_type)

    def losses(self, network: Network, batch: pong_mcts.Batch, step: int) -> dict[str, Any]:
        logits, _ = network(batch.observations)
        real = pong_mcts.sequence_mask(batch.lengths)  # A game's last window is padded.
        loss = F.cross_entropy(logits[real], batch.actions[real])
        return {"cloning": pong_mcts.Term(loss, real.sum())}

    def agent(self, network: Network) -> RecurrentAgent:
        return RecurrentAgent(network)


def main(data: str, out: Path, updates: int = 4_000, episodes: int = 10) -> None:
    pong_mcts.fit(RecurrentCloning, out=out, folder=data, steps=updates)
    agent = pong_mcts.load_agent(out, method=RecurrentCloning)
    print("Mean return:", pong_mcts.evaluate(agent, episodes, "sticky").mean_return)


if __name__ == "__main__":
    typer.run(main)
