"""A user's torch module as an agent."""

import operator
from contextlib import suppress
from copy import deepcopy
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.agents.function import FunctionAgent, keeps_state
from pong_mcts.agents.policy import check_temperature, probabilities_of
from pong_mcts.errors import ShapeError, UsageError, summary
from pong_mcts.game.play import Decision
from pong_mcts.nets.custom import device_of, evaluating
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS


class ModuleAgent(FunctionAgent):
    """Plays a module from a batch of observations to six scores each, or to actions.

    One that has `reset` or `observe` keeps state, so its batches hold one game unless it is
    `batched`.
    """

    function: nn.Module

    def __init__(
        self, module: nn.Module, frame_stack: int | None, temperature: float, batched: bool
    ) -> None:
        super().__init__(module, frame_stack, batched or not keeps_state(module))
        check_temperature(temperature)
        self._temperature = temperature

    def _decide(self, observations: np.ndarray) -> Decision:
        with evaluating(self.function):
            answer = self.function(torch.from_numpy(observations).to(device_of(self.function)))
        answer, shape = answer[0] if _is_several(answer) else answer, len(observations)
        if isinstance(answer, torch.distributions.Categorical):
            answer = answer.logits
        if isinstance(answer, Tensor) and answer.is_floating_point():
            if answer.shape != (shape, NUM_ACTIONS) or answer.isnan().any():
                raise ShapeError(
                    f"The module must give scores {[shape, NUM_ACTIONS]} without NaN, or actions "
                    f"{[shape]}. It gave {list(answer.shape)} with {answer.isnan().sum()} NaN."
                )
            answer = probabilities_of(answer, self._temperature)
        elif self._temperature:
            raise UsageError("This module gives actions, not scores. Leave out `temperature`.")
        return self._read(answer, shape)


def _is_several(answer: Any) -> bool:
    """Such as logits and values, of which only the first plays."""
    return isinstance(answer, tuple | list) and bool(answer) and not isinstance(answer[0], Number)


def is_a_function(module: nn.Module, frame_stack: int | None) -> bool:
    """Whether it turns one NumPy observation into one action, as a plain function does."""
    shape = FRAME_SHAPE if frame_stack is None else (frame_stack, *FRAME_SHAPE)
    with suppress(Exception):
        operator.index(_on_a_copy(module, np.zeros(shape, np.uint8)))
        return True
    return False


def frames_taken(module: nn.Module) -> int | None:
    """A stack of 4 if it can read one; or else `None`, if it can read single frames."""
    device, errors = device_of(module), []
    for frames in (FRAME_STACK, None):
        shape = [1, *([frames] if frames else []), *FRAME_SHAPE]
        try:
            answer = _on_a_copy(module, torch.zeros(shape, dtype=torch.uint8, device=device))
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
            errors.append(f"uint8 {shape} ({summary(error)})")
        else:
            answer = answer[0] if _is_several(answer) else answer
            if not isinstance(answer, Tensor) or answer.shape in ((1,), (1, NUM_ACTIONS)):
                return frames
            errors.append(f"uint8 {shape} (it gave the shape {list(answer.shape)})")
    raise ShapeError(
        f"The module must map frames to scores [B, {NUM_ACTIONS}], but it failed on "
        f"{' and on '.join(errors)}. For another stack, pass `frame_stack`."
    )


def _on_a_copy(module: nn.Module, observation: Any) -> Any:
    """So that the trial leaves no trace in its state, or in torch's random stream."""
    with suppress(RuntimeError, TypeError):
        module = deepcopy(module)
    with evaluating(module), torch.random.fork_rng(devices=[]):
        getattr(module, "reset", lambda: None)()
        return module(observation)
