"""A user's own network, in the place of ours.

It is called with uint8 `[N, 4, 96, 96, 3]`: stacks of frames, oldest first.
"""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from pong_mcts.errors import ShapeError, UsageError, summary
from pong_mcts.nets.modules import device_of, evaluating, scratch_copy, unwrapped
from pong_mcts.nets.policy import Policy, PolicyConfig, PolicyNetwork
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS

_TRIAL_STACKS = 2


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

    def forward(
        self, observations: Tensor, lengths: Tensor | None = None, state: Any = None
    ) -> tuple[Tensor, None]:
        return self.outputs(observations)[0], None


def new_policy(config: PolicyConfig, own: nn.Module | None) -> Any:
    """Our `Policy` with random weights, or else the user's network, called in the same way."""
    if own is None:
        return Policy(config)
    if config.core != "none":
        raise UsageError("A core is part of our network. With your own, leave out `core`.")
    is_ours = isinstance(own, nn.Module) and isinstance(unwrapped(own), PolicyNetwork)
    return own if is_ours else CustomPolicy(own)
