"""The Decision Transformer (Chen et al., arXiv 2106.01345): its agent, network and loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.agents.policy import PolicyAgent
from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.game.agent import Decision
from pong_mcts.kernels.fast_paths import causal_attention, linear, through
from pong_mcts.nets.frames import FrameEncoder, Readout, court, read_features
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.ops.losses import Term
from pong_mcts.spec import FRAME_STACK, MAX_STEPS, NUM_ACTIONS
from pong_mcts.train.method import Method
from pong_mcts.train.settings import Decay, Rate, Updates

MAX_CONTEXT = 64
_HEADS = 4
# Steps of a game that share a timestep embedding. One for each step would barely be trained.
_TIMESTEP_BUCKET = 256
_ALL_TOKENS, _STATE_TOKENS = slice(None), slice(1, None, 3)
_RETURN_SCALE = 10.0  # Returns-to-go, from -21 to 21, are divided by this.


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
    sparse_encoder: bool = False


@dataclass
class _History:
    """One game's latest steps. `returns` and `actions` have a place for the step to come."""

    returns: list[float]
    actions: list[int] = field(default_factory=lambda: [0])
    seen: list[Tensor] = field(default_factory=list)
    steps: int = 0


class TransformerAgent(PolicyAgent):
    """Samples at `temperature`. Its return-to-go is the target less what it has scored so far."""

    policy: "DecisionTransformer"
    _games: Sequence[_History] = ()

    @torch.no_grad()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        config, device = self.policy.config, device_of(self.policy)
        games = self._games = [history or _History([config.target_return]) for history in memories]
        seen = self.policy.see(torch.from_numpy(stacks)[:, None].to(device))
        for game, (now,) in zip(games, seen, strict=True):
            game.seen.append(now)
            for steps in (game.seen, game.returns, game.actions):
                del steps[: -config.context]
        # The games of a block began together, so their histories are equally long.
        logits = self.policy(
            torch.stack([torch.stack(game.seen) for game in games]),
            torch.tensor([game.returns for game in games], dtype=torch.float32, device=device),
            torch.tensor([game.actions for game in games], device=device),
            games[0].steps + torch.arange(1 - len(games[0].seen), 1, device=device)[None],
        )
        return self.decision(logits[:, -1], games)

    def observe(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        for game, action, reward in zip(self._games, actions, rewards, strict=True):
            game.actions[-1:] = int(action), 0
            game.returns.append(game.returns[-1] - float(reward))
            game.steps += 1


class CausalBlock(nn.TransformerEncoderLayer):
    """A pre-norm transformer block that computes its output only for the tokens asked for."""

    def __init__(self, width: int) -> None:
        super().__init__(width, _HEADS, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)

    def forward(self, tokens: Tensor, queries: slice) -> Tensor:  # type: ignore[override]
        """What torch's layer gives under a causal mask at `[:, queries]`, from `[B, L, width]`."""
        x = tokens[:, queries] + self._attend(self.norm1(tokens), queries)
        return x + through(self.linear2, F.gelu(through(self.linear1, self.norm2(x))))

    def _attend(self, x: Tensor, queries: slice) -> Tensor:
        attention, sizes = self.self_attn, [x.shape[2], 2 * x.shape[2]]
        weights, biases = attention.in_proj_weight.split(sizes), attention.in_proj_bias.split(sizes)
        asked = linear(x[:, queries].contiguous(), weights[0], biases[0])
        memory = linear(x, weights[1], biases[1])
        return through(attention.out_proj, causal_attention(asked, memory, queries, _HEADS))


class DecisionTransformer(PolicyNetwork):
    """Causal attention over each step's return-to-go, frames and action, in that order."""

    METHOD, AGENT = "dt", TransformerAgent

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.encoder = FrameEncoder(FRAME_STACK, config.sparse_encoder)
        self.readout = Readout(width)
        self.return_embedding = nn.Linear(1, width)
        self.action_embedding = nn.Embedding(NUM_ACTIONS, width)
        # Checkpoints fix these two names: the embeddings of timesteps, and of token positions.
        self.era_embedding = nn.Embedding(MAX_STEPS // _TIMESTEP_BUCKET + 1, width)
        self.places = nn.Parameter(0.02 * torch.randn(3 * config.context * width))
        self.blocks = nn.ModuleList(CausalBlock(width) for _ in range(config.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, NUM_ACTIONS))
        nn.init.normal_(self.action_embedding.weight, std=0.02)
        nn.init.zeros_(self.era_embedding.weight)

    def see(self, observations: Tensor) -> Tensor:
        """The state embeddings `[B, T, width]`, from uint8 `[B, T, 4, 96, 96, 3]`."""
        features = read_features(self.encoder, self.readout, court(observations))
        return features.unflatten(0, observations.shape[:2])

    def forward(  # type: ignore[override]
        self, seen: Tensor, returns: Tensor, actions: Tensor, steps: Tensor
    ) -> Tensor:
        """Logits `[B, T, A]`. A step's own action, and all later steps, are hidden from it.

        Args:
            seen: From `see`.
            returns, actions, steps: `[B, T]`: returns-to-go, and each step's index in its game.
        """
        return_tokens = self.return_embedding(returns[..., None] / _RETURN_SCALE).tanh()
        tokens = torch.stack([return_tokens, seen, self.action_embedding(actions)], dim=2)
        tokens = (tokens + self.era_embedding(steps // _TIMESTEP_BUCKET)[:, :, None]).flatten(1, 2)
        length = tokens.shape[1] - 1  # No prediction can see the last action.
        tokens = tokens[:, :length] + self.places.view(-1, self.config.width)[:length]
        *earlier, last = self.blocks
        for block in earlier:
            tokens = block(tokens, _ALL_TOKENS)
        return self.head(last(tokens, _STATE_TOKENS))


class ReturnConditioned(Method):
    """Predicts each action from the latest returns-to-go, frames and actions."""

    CONFIG = "mixed"
    COLUMNS = ("reward",)
    TAKES_NETWORK = False
    CROPPED = True
    SAMPLES = True

    steps: Updates = 4_000
    learning_rate: Rate = 4e-3
    weight_decay: Decay = 0.1
    context: int = Field(4, ge=1, le=MAX_CONTEXT, description="Steps that it attends to.")
    target_return: float | None = Field(
        None, description="What it is asked to score. If left out, the data's best."
    )
    width: int = Field(
        128, ge=_HEADS, le=4096, multiple_of=_HEADS, description="The embeddings' size."
    )
    layers: int = Field(2, ge=1, le=64, description="Transformer blocks.")

    def for_games(self, returns: Mapping[int, float]) -> tuple[Self, list[int]]:
        asked = max(returns.values()) if self.target_return is None else self.target_return
        return self.model_copy(update={"target_return": asked}), list(returns)

    def loader(self) -> partial[Loader[Batch]]:
        size = self.windows_in_batch(self.context)
        return partial(make_loader, batch_size=size, window=self.context, stride=1)

    def network(self, own: nn.Module | None) -> DecisionTransformer:
        sizes = self.width, self.layers, self.sparse_encoder
        config = TransformerConfig(self.context, self.target_return or 0.0, *sizes)
        return DecisionTransformer(config)

    def logits(self, player: DecisionTransformer, batch: Batch) -> Tensor:
        assert batch.returns_to_go is not None and batch.timesteps is not None
        steps = player.see(batch.observations), batch.returns_to_go, batch.actions, batch.timesteps
        pieces = zip(*(part.split(self.context, dim=1) for part in steps), strict=True)
        return torch.cat([player(*piece) for piece in pieces], dim=1)

    def losses(self, network: DecisionTransformer, batch: Batch, step: int) -> dict[str, Term]:
        nll = F.cross_entropy(self.logits(network, batch).mT, batch.actions, reduction="none")
        return {"loss": Term.mean_of(nll, batch.labels.assistant_mask.bool())}
