"""The Decision Transformer's network: a small GPT over returns-to-go, frames and actions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pong_mcts.errors import check_count
from pong_mcts.nets.frames import FrameEncoder, Readout, court
from pong_mcts.spec import FRAME_STACK, MAX_STEPS, NUM_ACTIONS

MAX_CONTEXT = 64
_HEADS = 4
_ERA = 256  # Steps of a game that share an embedding. One for each step would barely be trained.
_RETURN_SCALE = 10.0


@dataclass(frozen=True)
class TransformerConfig:
    """A `DecisionTransformer`'s architecture, and what it is asked to score.

    Attributes:
        context: Steps that it attends to. Each is three tokens.
    """

    context: int
    target_return: float
    width: int = 128
    layers: int = 2

    def __post_init__(self) -> None:
        check_count("context", self.context, 1, MAX_CONTEXT)
        check_count("width", self.width, _HEADS, 4096)
        check_count("layers", self.layers, 1, 64)


class DecisionTransformer(nn.Module):
    """Causal attention over each step's return-to-go, frames and action, in that order."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.encoder, self.readout = FrameEncoder(FRAME_STACK), Readout(width)
        self.return_embedding = nn.Linear(1, width)
        self.action_embedding = nn.Embedding(NUM_ACTIONS, width)
        self.era_embedding = nn.Embedding(MAX_STEPS // _ERA + 1, width)
        self.places = nn.Parameter(0.02 * torch.randn(3 * config.context * width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, _HEADS, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(config.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, NUM_ACTIONS))
        nn.init.normal_(self.action_embedding.weight, std=0.02)
        nn.init.zeros_(self.era_embedding.weight)

    def see(self, observations: Tensor) -> Tensor:
        """`[B, T, width]` from uint8 `[B, T, 4, 96, 96, 3]`."""
        pooled = self.encoder(court(observations), self.readout.patterns)
        return self.readout.mlp(pooled.flatten(1)).unflatten(0, observations.shape[:2])

    def forward(self, seen: Tensor, returns: Tensor, actions: Tensor, steps: Tensor) -> Tensor:
        """Logits `[B, T, A]`. A step's own action, and all later steps, are hidden from it.

        Args:
            seen: From `see`.
            returns, actions, steps: `[B, T]`: returns-to-go, and each step's index in its game.
        """
        wanted = self.return_embedding(returns[..., None] / _RETURN_SCALE).tanh()
        tokens = torch.stack([wanted, seen, self.action_embedding(actions)], dim=2)
        tokens = (tokens + self.era_embedding(steps // _ERA)[:, :, None]).flatten(1, 2)
        length = tokens.shape[1]
        tokens = tokens + self.places.view(-1, self.config.width)[:length]
        later = nn.Transformer.generate_square_subsequent_mask(length, tokens.device, tokens.dtype)
        for block in self.blocks:
            tokens = block(tokens, later, is_causal=True)
        return self.head(tokens[:, 1::3])
