"""Policies from pixels: ours, a user's own network in its place, and either with a value head.

A user's network is called with uint8 `[N, 4, 96, 96, 3]`: stacks of frames, oldest first.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pong_mcts.errors import PongError, ShapeError, UsageError, check_choice, check_count, summary
from pong_mcts.nets.frames import FrameEncoder, Readout, court, read_features
from pong_mcts.nets.modules import device_of, evaluating, scratch_copy, unwrapped
from pong_mcts.nets.recurrent import get_lstm
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS

CORES = ("none", "normal", "pytorch", "gru")
_TRIAL_STACKS = 2


class PolicyNetwork(nn.Module):
    """A network that scores the actions. A feed-forward one defines only `scores`.

    Attributes:
        AGENT: For a network with other inputs, the class that plays it in place of `PolicyAgent`.
    """

    AGENT: ClassVar[Callable[..., Any] | None] = None

    def forward(
        self, observations: Tensor, lengths: Tensor | None = None, state: Any = None
    ) -> Any:
        """Scores `[B, A]` from stacks of frames, uint8 `[B, 4, 96, 96, 3]`.

        Given a time axis, `[B, T, 4, 96, 96, 3]`, it returns scores `[B, T, A]` and the next state.
        """
        if has_time_axis(observations):
            return self.sequences(observations, lengths, state)
        return self.scores(observations)

    def scores(self, stacks: Tensor) -> Tensor:
        raise NotImplementedError

    def sequences(self, stacks: Tensor, lengths: Tensor | None, state: Any) -> tuple[Tensor, Any]:
        return self.scores(stacks.flatten(0, 1)).unflatten(0, stacks.shape[:2]), None


def has_time_axis(stacks: Tensor) -> bool:
    return court(stacks).ndim == 5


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

    def trunk(self, stacks: Tensor) -> Tensor:
        """`[B, width]`, the features before the core, from uint8 `[B, 4, 96, 96, 3]`."""
        return read_features(self.encoder, self.readout, court(stacks))

    def scores(self, stacks: Tensor) -> Tensor:
        if self.core is not None:
            raise ShapeError("A recurrent policy needs a time axis: uint8 [B, T, 4, 96, 96, 3].")
        return self.head(self.trunk(stacks))

    def sequences(self, stacks: Tensor, lengths: Tensor | None, state: Any) -> tuple[Tensor, Any]:
        features, state = self.features(court(stacks).transpose(0, 1), state, lengths=lengths)
        return self.head(features).transpose(0, 1), state


def outputs_of(answer: Any) -> tuple[Any, ...]:
    """What a network returned, as a tuple whose first entry is its scores or its actions."""
    if isinstance(answer, Mapping) and "logits" in answer:
        answer = answer["logits"]
    several = isinstance(answer, tuple | list) and answer and not isinstance(answer[0], Number)
    first, *rest = answer if several else (answer,)
    if isinstance(first, torch.distributions.Categorical):
        first = first.logits
    return first, *(part for part in rest if part is not None)


def trial_outputs(network: nn.Module) -> tuple[Tensor, ...]:
    """Its outputs for two blank stacks. A network that cannot read them is refused."""
    if not isinstance(network, nn.Module):
        raise UsageError(f"network must be a torch.nn.Module, got {type(network).__name__}.")
    shape = [_TRIAL_STACKS, FRAME_STACK, *FRAME_SHAPE]
    stacks = torch.zeros(shape, dtype=torch.uint8, device=device_of(network))
    try:
        if any(map(nn.parameter.is_lazy, network.state_dict(keep_vars=True).values())):
            with evaluating(network):  # Lazy layers make their weights in their first call.
                network(stacks)
        with scratch_copy(unwrapped(network)) as copy:
            parts = outputs_of(copy(stacks))
    except PongError:
        raise
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(
            f"The network failed on stacks of frames, uint8 {shape} ({summary(error)})."
        ) from error
    if not all(isinstance(p, Tensor) and p.shape[:1] == (_TRIAL_STACKS,) for p in parts):
        found = [list(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        raise ShapeError(f"For uint8 {shape} the network must give a row a stack; got {found}.")
    return parts


class CustomPolicy(PolicyNetwork):
    """Adapts a network that returns logits `[N, A]`, or logits and values `[N]`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        logits, *rest = parts = trial_outputs(network)
        if logits.shape[1:] != (NUM_ACTIONS,) or [p[0].numel() for p in rest] not in ([], [1]):
            raise ShapeError(
                f"The network must give logits [N, {NUM_ACTIONS}], or those and values [N]. For "
                f"N = {_TRIAL_STACKS} it gave {[list(part.shape) for part in parts]}."
            )
        self.own, self.gives_values = network, bool(rest)

    def outputs(self, stacks: Tensor) -> tuple[Tensor, Tensor | None]:
        """Logits `[..., A]` and values `[...]`, from uint8 `[..., 4, 96, 96, 3]`."""
        logits, *rest = outputs_of(self.own(stacks.flatten(0, -5).contiguous()))
        shape = stacks.shape[:-4]
        return logits.reshape(*shape, NUM_ACTIONS), rest[0].reshape(shape) if rest else None

    def scores(self, stacks: Tensor) -> Tensor:
        return self.outputs(stacks)[0]


def new_policy(config: PolicyConfig, own: nn.Module | None) -> Any:
    """Our `Policy` with random weights, or else the user's network, called in the same way."""
    if own is None:
        return Policy(config)
    if config.core != "none":
        raise UsageError("A core is part of our network. With your own, leave out `core`.")
    return own if isinstance(unwrapped(own), PolicyNetwork) else CustomPolicy(own)


class ActorCritic(nn.Module):
    """`policy`, and a value head on its features.

    A user's network does not expose its features. Its values are its second output if it has
    one, and otherwise come from a separate critic of ours.
    """

    def __init__(self, policy: Policy | CustomPolicy, sparse_encoder: bool = False) -> None:
        super().__init__()
        self.policy = policy
        if isinstance(policy, Policy):
            self.value_head = nn.Linear(policy.config.width, 1)
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        elif not policy.gives_values:
            self.critic = Policy(PolicyConfig(sparse_encoder=sparse_encoder))

    def forward(self, stacks: Tensor, state: Any = None, resets: Tensor | None = None) -> Any:
        """Logits and values from uint8 `[T, B, 4, 96, 96, 3]`, or from its `court`.

        Without the time axis, it gives only the policy's scores `[B, A]`.
        """
        if not has_time_axis(stacks):
            return self.policy(stacks)
        if isinstance(self.policy, CustomPolicy):
            logits, values = self.policy.outputs(stacks)
            return logits, self.critic(stacks)[0][..., 0] if values is None else values
        features, _ = self.policy.features(court(stacks), state, resets=resets)
        return self.policy.head(features), self.value_head(features).squeeze(-1)
