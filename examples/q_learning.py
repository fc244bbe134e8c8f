"""Conservative Q-learning in a plain PyTorch loop.

python examples/q_learning.py data
"""

from copy import deepcopy
from itertools import chain, islice, repeat

import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F

import pong_mcts


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 10 * 10, 256), nn.ReLU(), nn.Linear(256, 6)),
        )

    def forward(self, stacks: Tensor) -> Tensor:
        """Action values `[B, 6]` from uint8 `[B, 4, 96, 96, 3]`. The court's green is 72."""
        return self.layers((stacks[..., 1].float() - 72) / 64)


def main(data: str, config: str = "mixed", updates: int = 20_000, episodes: int = 10) -> None:
    torch.manual_seed(0)
    online = QNetwork()
    target, optimiser = deepcopy(online), torch.optim.Adam(online.parameters(), 3e-4)
    loader = pong_mcts.make_transitions(
        data, config=config, batch_size=64, n_step=3, stop_at_points=True
    )

    for update, batch in enumerate(islice(chain.from_iterable(repeat(loader)), updates)):
        with torch.no_grad():
            wanted = batch.rewards + batch.discounts * target(batch.next_observations).amax(1)
        values = online(batch.observations)
        taken = values.gather(1, batch.actions[:, None])[:, 0]
        # The second term keeps down the values of actions that the data did not take.
        loss = F.smooth_l1_loss(taken, wanted) + F.cross_entropy(values, batch.actions)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if update % 500 == 0:
            target.load_state_dict(online.state_dict())

    print("Mean return:", pong_mcts.evaluate(online, episodes, "sticky").mean_return)


if __name__ == "__main__":
    typer.run(main)
