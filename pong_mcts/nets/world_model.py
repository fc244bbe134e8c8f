"""The expert's network, after EfficientZero (Ye et al., arXiv 2111.00210)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.errors import check_choice, check_count, check_fraction
from pong_mcts.kernels.fast_paths import has_hooks, is_eager_on_cpu, layer_types, linear, through
from pong_mcts.nets.frames import CHANNELS, PATTERNS, FrameEncoder, Readout, court, smooth_patterns
from pong_mcts.spec import FRAME_STACK, HIDDEN_SHAPE, NUM_ACTIONS

# The value prefix is the reward summed since its LSTM was last reset, which happens every
# PREFIX_HORIZON steps. Points lie further apart than that, so the sum is -1, 0 or +1.
PREFIX_HORIZON = 5


@dataclass(frozen=True)
class WorldModelConfig:
    """A `WorldModel`'s architecture.

    Attributes:
        width: Units in each MLP layer.
        prefix_width: Units in the value-prefix LSTM.
        discount: The values' discount. They also stop at the next point.
        search: The search that it was trained with and plays by: `puct` or `gumbel`.
        sparse_encoder: See `FrameEncoder`.
        threshold: Search rules out an action whose prior is below this share of the largest.
    """

    width: int = 256
    prefix_width: int = 32
    discount: float = 0.99
    search: str = "puct"
    sparse_encoder: bool = False
    threshold: float = 0.0

    def __post_init__(self) -> None:
        check_count("width", self.width, 1, 4096)
        check_count("prefix_width", self.prefix_width, 1, 4096)
        check_choice("search", self.search, ("puct", "gumbel"))
        check_fraction("threshold", self.threshold)


class Latent(NamedTuple):
    """A latent state, encoded from frames or predicted by the dynamics."""

    cells: Tensor  # [B, 36, 64]: the hidden state itself
    features: Tensor  # [B, width]: its readout, kept because heads and dynamics all need it


class WorldModel(nn.Module):
    """A MuZero-style model, with representation, dynamics, value-prefix and prediction networks."""

    def __init__(self, config: WorldModelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.encoder = FrameEncoder(FRAME_STACK, config.sparse_encoder)
        self.readout = Readout(width)
        self.action_embedding = nn.Embedding(NUM_ACTIONS, width)
        self.transition_in = nn.Linear(width, width)
        self.transition_out = nn.Sequential(
            nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, PATTERNS * CHANNELS)
        )
        self.write_patterns = nn.Parameter(smooth_patterns().T.contiguous())
        self.prefix_lstm = nn.LSTMCell(width, config.prefix_width)
        self.prefix_head = nn.Linear(config.prefix_width, 3)
        self.policy_head = nn.Linear(width, NUM_ACTIONS)
        self.value_head = nn.Linear(width, 1)
        nn.init.normal_(self.action_embedding.weight, std=0.3)
        for head in (self.policy_head, self.value_head):
            nn.init.zeros_(head.weight)
        self.stock_layers = layer_types(self)

    def represent(self, courts: Tensor | np.ndarray) -> Latent:
        """Encode stacks of frames, uint8 `[B, 4, 96, 96, 3]` or cropped to `[B, 4, 72, 96]`."""
        cells = self.encoder(court(courts))
        return Latent(cells, self.readout(cells))

    def dynamics(self, latent: Latent, actions: Tensor) -> Latent:
        """Predict the latent state after `actions` `[B]`, by adding a residual to `latent`.

        An action of -1, the padding of a `search_path`, leaves its state as it is.
        """
        mixed = self.transition_in(latent.features) + self.action_embedding(actions.clamp(min=0))
        change = self.transition_out(mixed) * (actions >= 0)[:, None]
        change = change.unflatten(1, (PATTERNS, CHANNELS))
        cells = torch.baddbmm(latent.cells, self.write_patterns.expand(len(change), -1, -1), change)
        return Latent(cells, self.readout(cells))

    def predict(self, latent: Latent) -> tuple[Tensor, Tensor]:
        """Policy logits `[B, A]` and values `[B]`."""
        return self.policy_head(latent.features), self.value_head(latent.features).squeeze(1)

    def value_prefix(self, latent: Latent, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, 3]` for a prefix of -1, 0 or +1 on reaching `latent`, and the next memory."""
        h, c = self.prefix_lstm(latent.features, memory.chunk(2, dim=1))
        return self.prefix_head(h), torch.cat([h, c], dim=1)

    def blank_memory(self, latent: Latent) -> Tensor:
        """`[B, 2 * prefix_width]`: the value-prefix LSTM's state after a reset."""
        return latent.features.new_zeros(len(latent.features), 2 * self.config.prefix_width)

    def unroll(self, root: Latent, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the dynamics to `root` along `actions` `[K, B]`.

        Returns:
            The features `[K + 1, B, width]` from the root on, and prefix logits `[K * B, 3]`.
        """
        latents, memory, prefix_logits = [root], self.blank_memory(root), []
        for action in actions:
            latents.append(self.dynamics(latents[-1], action))
            logits, memory = self.value_prefix(latents[-1], memory)
            prefix_logits.append(logits)
        return torch.stack([latent.features for latent in latents]), torch.cat(prefix_logits)

    def from_hidden_states(self, hidden_states: Tensor) -> Latent:
        """Convert the dataset's `hidden_state`, `[B, 64, 6, 6]`, to a latent state."""
        cells = hidden_states.flatten(2).transpose(1, 2)
        return Latent(cells, self.readout(cells))


class FoldedModel:
    """A `WorldModel`'s functions at a third of the cost, equal up to floating-point error.

    The dynamics' last layer, the pooling and the readout's first layer are all linear, so they
    fold into one matrix. In place of a `Latent`'s cells this keeps that first layer's output
    `[B, width]`. The folded matrix is computed once: make a new one after the weights change.
    """

    def __init__(self, model: WorldModel) -> None:
        self.config, self.predict = model.config, model.predict
        self.model, self._first, last = model, model.readout.mlp[0], model.transition_out[-1]
        self._rest = [*model.readout.mlp][1:]
        overlap = model.readout.patterns @ model.write_patterns
        weight: Any = self._first.weight
        mixed = (overlap.T @ weight.unflatten(1, (PATTERNS, CHANNELS))).flatten(1)
        self.weight, self.bias = mixed @ last.weight, mixed @ last.bias

    def represent(self, courts: Tensor) -> Latent:
        pooled = self.model.encoder(courts, self.model.readout.patterns)
        return self._latent(through(self._first, pooled.flatten(1)))

    def unroll(self, root: Latent, actions: Tensor) -> tuple[Tensor, Tensor]:
        """As `WorldModel.unroll`. The embedding and the head serve all steps in one call."""
        model, latents, outputs, memory = self.model, [root], [], None
        is_stepwise = is_eager_on_cpu(root.features)
        for embedded in model.action_embedding(actions) + model.transition_in.bias:
            mixed = linear(latents[-1].features, model.transition_in.weight) + embedded
            inner = through(model.transition_out[1], mixed.relu_()).relu_()
            latents.append(self._latent(latents[-1].cells + linear(inner, self.weight, self.bias)))
            if is_stepwise:
                memory = model.prefix_lstm(latents[-1].features, memory)
                outputs.append(memory[0])
        features = torch.stack([latent.features for latent in latents])
        hidden = torch.cat(outputs) if is_stepwise else _over_steps(model.prefix_lstm, features[1:])
        return features, model.prefix_head(hidden)

    def _latent(self, first: Tensor) -> Latent:
        features = first
        for layer in self._rest:
            features = through(layer, features)
        return Latent(first, features)


def _over_steps(cell: nn.LSTMCell, inputs: Tensor) -> Tensor:
    """Its outputs `[K * B, H]` for `inputs` `[K, B, in]` from a blank state, in one operation."""
    weights = [*cell.parameters()]
    # As in `nn.LSTM`, the weights lie end to end in one buffer.
    pieces = nn.utils.parameters_to_vector(weights).split([weight.numel() for weight in weights])
    weights = [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]
    blank = inputs.new_zeros(1, inputs.shape[1], cell.hidden_size)
    options = {"num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
    lstm: Any = torch.lstm
    return lstm(inputs, (blank, blank), weights, True, train=True, **options)[0].flatten(0, 1)


def can_fold(model: WorldModel) -> bool:
    """Folding skips some layers' calls, so no layer may have a hook or have been replaced."""
    is_stock = type(model) is WorldModel and layer_types(model) == model.stock_layers
    return is_stock and not has_hooks(*model.modules())


def to_hidden_states(cells: Tensor) -> Tensor:
    """`[B, 36, 64]` as the dataset stores it: `[B, 64, 6, 6]`."""
    return cells.transpose(1, 2).reshape(-1, *HIDDEN_SHAPE).contiguous()
