"""A method with a network of its own, whose score shows what it was trained to do."""

from pathlib import Path

import torch

import pong_mcts
from pong_mcts.dataset import tasks
from pong_mcts.game.log import read_logs

# In this many steps, following the ball scores 0, and standing still or fleeing from it -1.
SHORT = {"episodes": 1, "max_steps": 70}


class Tracker(torch.nn.Module):
    """Moves the paddle toward the ball if `gain` is positive, and away if it is negative."""

    def __init__(self, gain=0.0):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(float(gain)))

    def forward(self, stacks):
        red, green, blue = stacks[:, -1, 16:88].float().unbind(-1)
        ball = blue.amax(2).argmax(1)
        paddle = ((green - red)[:, :, 80:].amax(2) > 40).float()
        below = ball - (paddle * torch.arange(72)).sum(1) / paddle.sum(1).clamp(min=1)
        move = 1000 * self.gain * below.sign() * (below.abs() > 3)
        return move[:, None] * torch.tensor([0, 0, -1, 1, 0, 0]) + torch.eye(6)[0] * 0.01


class Tracking(pong_mcts.Method):
    steps: int = 2
    batch: int = 2
    temperature: float = 0
    target: float = 1.0

    def network(self, own):
        return Tracker()

    def losses(self, network, batch, step):
        return {"loss": pong_mcts.Term((network.gain - self.target) ** 2, len(batch))}


class Elsewhere(Tracking):
    """Learns `target` with an even seed and its opposite with an odd one, in any process.

    A worker lacks the fixture `small_tasks`, so this makes `replay` from the games in `folder`.
    """

    folder: str

    def model_post_init(self, context):
        logs, task = Path(self.folder, "logs/games.parquet"), tasks.TASKS["replay"]
        if task.only_lost:
            tasks._bundled = lambda _: read_logs(logs)
            tasks.TASKS["replay"] = tasks.Task(task.asks, task.takes, task.columns)

    def losses(self, network, batch, step):
        target = self.target * (-1) ** self.seed
        return {"loss": pong_mcts.Term((network.gain - target) ** 2, len(batch))}
