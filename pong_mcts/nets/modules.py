"""Handling any torch module alike: its mode, its device, its wrappers and its state."""

import io
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from pong_mcts.errors import UsageError, summary
from pong_mcts.runtime.torch_state import keeping_random_state

Thing = TypeVar("Thing")

_SHARED = io.TextIOWrapper, io.BufferedWriter, type(threading.Lock()), type(threading.RLock())
_COMPILED = "_orig_mod"  # Where `torch.compile` keeps the module that it wraps.


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Use eval mode without gradients inside the block, then restore each submodule's mode."""
    modes = {part: part.training for part in module.modules()}
    with suppress(NotImplementedError):  # A module from `torch.export` has only one mode.
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


@contextmanager
def scratch_copy(thing: Thing) -> Iterator[Thing]:
    """A copy to try a call on, so that neither its state nor any random stream is changed."""
    try:
        thing = deepcopy(thing, _stand_ins(thing))
    except Exception as error:  # A user's `__deepcopy__` may raise anything.
        raise UsageError(
            f"{type(thing).__name__} is tried out on a copy, but it cannot be copied "
            f"({summary(error)}). Keep that part outside it, or give it a `__deepcopy__`."
        ) from error
    with keeping_random_state(), evaluating(thing if isinstance(thing, nn.Module) else nn.Module()):
        yield thing


def _stand_ins(thing: object) -> dict[int, Any]:
    """A memo for `deepcopy`, with the attributes that it would refuse and that modules often have.

    A computed tensor is copied without its graph. A lock or an open file is shared.
    """
    parts = thing.modules() if isinstance(thing, nn.Module) else [thing]
    memo: dict[int, Any] = {}
    for value in tree_leaves([getattr(part, "__dict__", {}) for part in parts]):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, _SHARED):
            memo[id(value)] = value
    return memo


def _is_one_of_many(device: torch.device) -> bool:
    """Whether its kind has a current device, as CUDA has and the CPU and MPS have not."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "set_device")


def pick_device(name: str) -> torch.device:
    """The device `name`, once it has been tried. Under `torchrun`, `cuda` is the rank's own GPU."""
    try:
        device = torch.device(name)
        # A caller who has set up the process group has chosen the current device too.
        is_rank = dist.is_available() and dist.is_torchelastic_launched()
        if is_rank and not dist.is_initialized() and _is_one_of_many(device):
            index = int(os.environ["LOCAL_RANK"]) if device.index is None else device.index
            device = torch.device(device.type, index)
            torch.get_device_module(device).set_device(index)
        torch.zeros(1, device=device).item()
    except (AssertionError, AttributeError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"The device {name!r} cannot be used ({summary(error)}). Try `cpu`."
        ) from None
    return device


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Inside the block, a name without an index, such as `cuda`, stands for `device`."""
    is_chosen = _is_one_of_many(device)
    return torch.get_device_module(device).device(device.index) if is_chosen else nullcontext()


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Set torch up to train inside the block."""
    with as_current(device), ExitStack() as stack:  # Seeding and pinning act on the current one.
        # A confident policy's tiny gradients are denormal floats, which CPUs multiply very slowly.
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        yield


def device_of(module: nn.Module) -> torch.device:
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def can_pin(device: torch.device) -> bool:
    """Whether copies to `device` can come from pinned memory, and so need not wait for it."""
    return device.type not in ("cpu", "mps")


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """`array` on `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return (
        tensor.pin_memory().to(device, non_blocking=True) if can_pin(device) else tensor.to(device)
    )


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return _COMPILED if _COMPILED in module._modules else None


def unwrapped(module: Any) -> Any:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`, if any."""
    while isinstance(module, nn.Module) and (child := _wrapped_child(module)):
        module = getattr(module, child)
    return module


def _plain_keys(module: nn.Module) -> dict[str, str]:
    """For each key of the state dict, the key that it would have without any wrappers."""
    keys = {key: key for key in module.state_dict()}
    for path, part in reversed([*module.named_modules(remove_duplicate=False)]):
        if child := _wrapped_child(part):
            outer = f"{path}." if path else ""
            for key, plain in keys.items():
                if plain.startswith(inner := f"{outer}{child}."):
                    keys[key] = outer + plain.removeprefix(inner)
    return keys


def state_of(module: nn.Module) -> dict[str, Any]:
    """Its state dict, with the same keys whether or not it is compiled or wrapped."""
    plain = _plain_keys(module)
    return {plain[key]: value for key, value in module.state_dict().items()}


def load_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Undo `state_of`."""
    wrapped = {plain: key for key, plain in _plain_keys(module).items()}
    module.load_state_dict({wrapped.get(key, key): value for key, value in state.items()})
