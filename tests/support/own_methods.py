"""Subclasses of `Method` as users write them. They also run with earlier releases."""

from functools import partial

import torch
from pydantic import Field
from torch.nn import functional as F

from pong_mcts.batching.loader import make_loader
from pong_mcts.ops.losses import Term
from pong_mcts.train.method import Method


class WeightedCloning(Method):
    CONFIG = "mixed"
    COLUMNS = ("reward",)

    sharpness: float = Field(2.0, ge=0, description="How much more a won rally counts.")

    def loader(self):
        return partial(make_loader, batch_size=self.batch, window=1, stop_at_points=True)

    def losses(self, network, batch, step):
        logits, _ = network(batch.observations)  # [B, 1, 6]
        surprise = F.cross_entropy(logits[:, 0], batch.actions[:, 0], reduction="none")
        weights = (self.sharpness * logits.new_tensor(batch.labels.scores)).exp()
        return {"loss": Term((weights * surprise).mean(), len(batch))}


class Rows(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(384, width), torch.nn.Linear(width, 6))

    def forward(self, stacks):
        return super().forward(stacks[..., 1].float().mean(3).flatten(1) / 255)


class OwnNetwork(Method):
    width: int = 4

    def network(self, own):
        return Rows(self.width)

    def losses(self, network, batch, step):
        loss = F.cross_entropy(network(batch.observations[:, 0]), batch.actions[:, 0])
        return {"loss": Term(loss, len(batch))}
