"""A user's own network, in the place of ours.

It is called with uint8 `[N, 4, 96, 96, 3]`: stacks of frames, oldest first.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pong_mcts.errors import ShapeError, UsageError, summary
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS

_TRIAL_STACKS = 2


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and then put each part back in its mode."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def device_of(module: nn.Module) -> torch.device:
    return next((weight.device for weight in module.parameters()), torch.device("cpu"))


def trial_outputs(network: nn.Module) -> tuple[Tensor, ...]:
    """What it makes of two blank stacks. A network that cannot read them is refused."""
    if not isinstance(network, nn.Module):
        raise UsageError(f"network must be a torch.nn.Module, got {type(network).__name__}.")
    shape = [_TRIAL_STACKS, FRAME_STACK, *FRAME_SHAPE]
    try:
        with evaluating(network):
            answer = network(torch.zeros(shape, dtype=torch.uint8, device=device_of(network)))
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ShapeError(
            f"The network failed on stacks of frames, uint8 {shape} ({summary(error)})."
        ) from error
    parts = tuple(answer) if isinstance(answer, tuple | list) else (answer,)
    if not all(isinstance(p, Tensor) and p.shape[:1] == (_TRIAL_STACKS,) for p in parts):
        found = [list(p.shape) if isinstance(p, Tensor) else type(p).__name__ for p in parts]
        raise ShapeError(f"For uint8 {shape} the network must give a row a stack; got {found}.")
    return parts


class CustomPolicy(nn.Module):
    """A network that gives logits `[N, A]`, or those and values `[N]`, called as a `Policy` is."""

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
        answer, shape = self.own(stacks.flatten(0, -5).contiguous()), stacks.shape[:-4]
        logits, *rest = answer if isinstance(answer, tuple | list) else (answer,)
        return logits.unflatten(0, shape), rest[0].reshape(shape) if rest else None

    def forward(
        self, observations: Tensor, lengths: Tensor | None = None, state: Any = None
    ) -> tuple[Tensor, None]:
        return self.outputs(observations)[0], None


def new_policy(core: str, own: nn.Module | None) -> Policy | CustomPolicy:
    """Ours from random weights, or else the user's."""
    if own is None:
        return Policy(PolicyConfig(core=core))
    if core != "none":
        raise UsageError("A core is part of our network. With your own, leave out `core`.")
    return own if isinstance(own, Policy) else CustomPolicy(own)
