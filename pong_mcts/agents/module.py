"""A user's torch module as an agent."""

import operator
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.agents.function import FunctionAgent, keeps_state
from pong_mcts.agents.policy import check_temperature, probabilities_of
from pong_mcts.errors import ShapeError, UsageError, summary
from pong_mcts.game.play import Decision, hook_of
from pong_mcts.nets.custom import outputs_of
from pong_mcts.nets.modules import device_of, evaluating, scratch_copy, unwrapped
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
        super().__init__(module, frame_stack, batched or not keeps_state(unwrapped(module)))
        inner = unwrapped(module)  # `DataParallel` hides its module's methods.
        self._reset, self._observe = hook_of(inner, "reset", 0), hook_of(inner, "observe", 2)
        check_temperature(temperature)
        self._temperature = temperature

    def at_temperature(self, temperature: float) -> "ModuleAgent":
        check_temperature(temperature)
        agent = copy(self)
        agent._temperature = temperature
        return agent

    def _decide(self, observations: np.ndarray) -> Decision:
        with evaluating(self.function):
            answer = self.function(torch.from_numpy(observations).to(device_of(self.function)))
        answer, shape = outputs_of(answer)[0], len(observations)
        if isinstance(answer, Tensor) and answer.is_floating_point():
            answer = torch.atleast_2d(answer)  # `squeeze()` drops the axis of a batch of one.
            if answer.shape != (shape, NUM_ACTIONS) or answer.isnan().any():
                raise ShapeError(
                    f"The module must give scores {[shape, NUM_ACTIONS]} without NaN, or actions "
                    f"{[shape]}. It gave {list(answer.shape)} with {answer.isnan().sum()} NaN."
                )
            answer = probabilities_of(answer, self._temperature)
        elif self._temperature:
            raise UsageError("This module gives actions, not scores. Leave out `temperature`.")
        return self._read(answer, shape)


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
            answer = outputs_of(answer)[0]
            if not isinstance(answer, Tensor) or answer.shape in (
                (1,),
                (1, NUM_ACTIONS),
                (NUM_ACTIONS,),
            ):
                return frames
            errors.append(f"uint8 {shape} (it gave the shape {list(answer.shape)})")
    raise ShapeError(
        f"The module must map frames to scores [B, {NUM_ACTIONS}], but it failed on "
        f"{' and on '.join(errors)}. For another stack, pass `frame_stack`."
    )


def _on_a_copy(module: nn.Module, observation: Any) -> Any:
    with scratch_copy(unwrapped(module)) as trial:
        if reset := hook_of(trial, "reset", 0):
            reset()
        return trial(observation)
