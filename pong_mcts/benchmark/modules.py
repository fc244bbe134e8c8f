"""Keeping a torch module that a user's function has returned, so that it can play more games.

Its weights are a model file. A second file holds its layout: each part's class and attributes. No
pickle is read and nothing is imported: a name in that file only chooses among the torch modules
that are loaded, torch's activations, and what the user's function itself refers to.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pong_mcts.agents.policy import as_agent
from pong_mcts.errors import CheckpointError
from pong_mcts.nets.checkpoint import Checkpoint, read_tensors, write_tensors
from pong_mcts.nets.modules import scratch_copy, unwrapped
from pong_mcts.run.code import definitions_of
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, MODEL_FILE
from pong_mcts.train.model import write_module

LAYOUT_FILE = "layout.safetensors"
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_ACTIVATIONS = "relu", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid"
_OF_TORCH: dict[str, Any] = {
    f"{home.__name__}.{name}": getattr(home, name)
    for home in (torch, nn.functional)
    for name in _ACTIVATIONS
    if hasattr(home, name)
} | {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def keep_module(folder: Path, module: nn.Module, function: Callable[..., Any]) -> bool:
    """Write what `function` has returned into `folder`. Return whether its weights were kept."""
    try:
        write_module(folder / MODEL_FILE, module)
    except (CheckpointError, ValueError) as error:  # A lazy layer that was never used has no data.
        say(f"The weights are not kept in {folder}. {error}")
        return False
    module = unwrapped(module)
    with suppress(Exception):  # It is a user's code. Without a layout, `function` is called again.
        names = {id(value): name for name, value in _known(function).items()}
        weights = {id(value): name for name, value in module.state_dict(keep_vars=True).items()}
        state = {"layout": _describe(module, names, weights), "answer": _answer(module)}
        write_tensors(folder / LAYOUT_FILE, state, {"kind": "layout"})
    return True


def kept_module(folder: Path, function: Callable[..., Any]) -> nn.Module | None:
    """The module in `folder`, if it can be rebuilt and still gives the answer that it gave."""
    with suppress(Exception):
        state, _ = read_tensors(folder / LAYOUT_FILE)
        weights = Checkpoint.read(folder / MODEL_FILE).state
        module = _rebuild(state["layout"], _known(function), weights)
        # It differs if the module reads something outside itself that training had set.
        if np.allclose(_answer(module), state["answer"], rtol=1e-4, atol=1e-6):
            return module
    return None


def _known(function: Callable[..., Any]) -> dict[str, Any]:
    return _OF_TORCH | definitions_of(function)


def _answer(module: nn.Module) -> np.ndarray:
    """Its scores, or else its choice, on fixed noise."""
    noise = np.random.default_rng(0).integers(0, 256, (1, FRAME_STACK, *FRAME_SHAPE), np.uint8)
    with scratch_copy(module) as copy, seeded(0):
        decision = as_agent(copy).act(noise, [None])
    return np.asarray(decision.probabilities if decision.scores is None else decision.scores)


def _describe(value: Any, names: Mapping[int, str], weights: Mapping[int, str]) -> list[Any]:
    """`value` as a list of its kind and its contents. Names and weights are found by their ids."""
    kind = type(value)
    if id(value) in names:
        return ["name", names[id(value)]]
    if kind in (torch.Tensor, nn.Parameter):
        return ["tensor", weights.get(id(value), value), kind is nn.Parameter]
    if kind is torch.device:
        return ["device"]
    if kind in _SEQUENCES.values():
        return [kind.__name__, *(_describe(item, names, weights) for item in value)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *(_describe(item, names, weights) for item in value.items())]
    if id(kind) in names or isinstance(value, nn.Module):
        name = names.get(id(kind), f"{kind.__module__}:{kind.__qualname__}")
        return ["object", name, _describe(value.__getstate__() or {}, names, weights)]
    return ["plain", value]  # A checkpoint refuses anything but numbers, text and arrays.


def _rebuild(layout: list[Any], known: Mapping[str, Any], weights: Mapping[str, Any]) -> Any:
    match layout:
        case ["name", name]:
            return known[name]
        case ["tensor", data, is_parameter]:
            tensor = weights[data] if isinstance(data, str) else data
            return nn.Parameter(tensor, tensor.is_floating_point()) if is_parameter else tensor
        case ["device"]:
            return torch.device("cpu")
        case ["object", name, attributes]:
            made = object.__new__(known.get(name) or _loaded_class(name))
            restore = getattr(made, "__setstate__", vars(made).update)
            restore(_rebuild(attributes, known, weights))
            return made
        case ["plain", value]:
            return value
    container = (_SEQUENCES | _MAPPINGS)[layout[0]]
    return container([_rebuild(item, known, weights) for item in layout[1:]])


def _loaded_class(name: str) -> type[nn.Module]:
    home, _, inner = name.partition(":")
    # `vars`, because a lazy package imports more when it is asked for an attribute.
    if not issubclass(kind := vars(sys.modules[home])[inner], nn.Module):
        raise TypeError(f"{name} is not a torch module.")
    return kind
