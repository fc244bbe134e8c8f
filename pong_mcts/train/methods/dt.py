"""The Decision Transformer (Chen et al., arXiv 2106.01345)."""

from collections.abc import Mapping
from functools import partial
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.nets.transformer import MAX_CONTEXT, DecisionTransformer, TransformerConfig
from pong_mcts.ops.losses import Term, cloning_loss
from pong_mcts.train.method import Method
from pong_mcts.train.settings import Updates


class ReturnConditioned(Method):
    """Predicts each action from the latest returns-to-go, frames and actions."""

    CONFIG = "mixed"
    COLUMNS = ("reward",)
    TAKES_NETWORK = False
    ONLY_COURTS = True

    steps: Updates = 2_000
    context: int = Field(4, ge=1, le=MAX_CONTEXT, description="Steps that it attends to.")
    target_return: float | None = Field(
        None, ge=-21, le=21, description="What it is asked to score. If left out, the data's best."
    )

    def for_games(self, returns: Mapping[int, float]) -> tuple[Self, list[int]]:
        asked = max(returns.values()) if self.target_return is None else self.target_return
        return self.model_copy(update={"target_return": asked}), list(returns)

    def loader(self) -> partial[Loader[Batch]]:
        size = self.windows_in_batch(self.context)
        return partial(make_loader, batch_size=size, window=self.context, stride=1)

    def network(self, own: nn.Module | None) -> DecisionTransformer:
        return DecisionTransformer(TransformerConfig(self.context, self.target_return or 0.0))

    def logits(self, player: DecisionTransformer, batch: Batch) -> Tensor:
        assert batch.returns_to_go is not None and batch.timesteps is not None
        steps = player.see(batch.observations), batch.returns_to_go, batch.actions, batch.timesteps
        pieces = zip(*(part.split(self.context, dim=1) for part in steps), strict=True)
        return torch.cat([player(*piece) for piece in pieces], dim=1)

    def losses(self, network: DecisionTransformer, batch: Batch, step: int) -> dict[str, Term]:
        loss = cloning_loss(self.logits(network, batch), batch.actions, batch.mask)
        return {"loss": Term(loss, batch.mask.sum())}
