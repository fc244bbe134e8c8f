"""A policy from pixels, feed-forward or recurrent."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from pong_mcts.errors import check_choice, check_count
from pong_mcts.nets.frames import FrameEncoder, Readout, court, read_features
from pong_mcts.nets.recurrent import get_lstm
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS

CORES = ("none", "normal", "pytorch", "gru")


class PolicyNetwork(nn.Module):
    """A network that plays by sampling its logits.

    It is called with uint8 observations `[B, T, 4, 96, 96, 3]`, their lengths and a recurrent
    state, and returns logits `[B, T, A]` and the next state.

    Attributes:
        AGENT: For a network with other inputs, the class that plays it in place of `PolicyAgent`.
    """

    AGENT: ClassVar[Callable[..., Any] | None] = None


@dataclass(frozen=True)
class PolicyConfig:
    """A `Policy`'s architecture.

    Attributes:
        core: `none`, or a type for `get_lstm`.
        width: Units in the MLP and the core.
        sparse_encoder: See `FrameEncoder`.
    """

    core: str = "none"
    width: int = 192
    sparse_encoder: bool = False

    def __post_init__(self) -> None:
        check_choice("core", self.core, CORES)
        check_count("width", self.width, 1, 4096)


class Policy(PolicyNetwork):
    """An encoder, an MLP, an optional recurrent core with a skip connection, and a linear head."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.encoder = FrameEncoder(FRAME_STACK, config.sparse_encoder)
        self.readout = Readout(width)
        self.core = None if config.core == "none" else get_lstm(config.core, width, width)
        self.head = nn.Linear(width, NUM_ACTIONS)
        nn.init.zeros_(self.head.weight)

    def features(
        self,
        courts: Tensor,
        state: Any = None,
        *,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """`[T, B, width]` and the core's state, from uint8 `[T, B, 4, 72, 96]`."""
        features = read_features(self.encoder, self.readout, courts).unflatten(0, courts.shape[:2])
        if self.core is not None:
            remembered, state = self.core(features, state, lengths=lengths, resets=resets)
            features = features + remembered
        return features, state

    def forward(
        self, observations: Tensor, lengths: Tensor | None = None, state: Any = None
    ) -> tuple[Tensor, Any]:
        """Logits `[B, T, A]` and the core's state, from uint8 `[B, T, 4, 96, 96, 3]`."""
        features, state = self.features(court(observations).transpose(0, 1), state, lengths=lengths)
        return self.head(features).transpose(0, 1), state
