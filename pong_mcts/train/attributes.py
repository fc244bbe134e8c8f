"""What a method's hooks keep on `self`: copying it, saving it, and putting it back.

A checkpoint holds no classes, so an object's state goes back into the object that the method has
made in its place. An entry is `None` for what has no state that can be saved, or else a pair of a
kind and its contents.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.errors import CheckpointError, PongError
from pong_mcts.nets.checkpoint import MAX_WEIGHT_BYTES, serialise
from pong_mcts.nets.modules import scratch_copy
from pong_mcts.runtime.libraries import is_installed_class
from pong_mcts.train.method import Method

Entry: TypeAlias = tuple[str, Any] | None
_INITIAL: Entry = "initial", None


def attributes_of(method: Method) -> dict[str, Any]:
    """Everything on `method` that a hook can change, which includes a list among its settings."""
    every = vars(method) | (method.__pydantic_private__ or {})
    fixed = method.__class_vars__ | {
        name
        for name, field in type(method).model_fields.items()
        if field.exclude or not isinstance(every.get(name), list | dict | set | deque)
    }
    return {name: value for name, value in every.items() if name not in fixed}


def _set(method: Method, name: str, value: object) -> None:
    private = method.__pydantic_private__
    is_declared = private is not None and name in method.__private_attributes__
    (private if is_declared else vars(method))[name] = value  # type: ignore[index]


@contextmanager
def scratch(method: Method, network: nn.Module) -> Iterator[tuple[Method, nn.Module]]:
    """Copies of both, on which hooks can be called without changing the run."""
    spare = method.model_copy()
    for name, value in attributes_of(method).items():
        with suppress(PongError), scratch_copy(value) as copy:  # A logger, say, stays shared.
            _set(spare, name, copy)
    with scratch_copy(network) as copy:
        yield spare, copy


def saved_attributes(method: Method) -> dict[str, Entry]:
    """An entry for each attribute. What the class makes by itself, such as a password, has none."""
    if not attributes_of(method):
        return {}
    settings = type(method).model_fields
    initial = {name: data for name, _, data in _entries(_unused(method)) if name not in settings}
    return {
        name: _INITIAL if data == initial.get(name) else entry
        for name, entry, data in _entries(method)
    }


def restore_attributes(method: Method, saved: Mapping[str, Entry]) -> list[str]:
    """Undo `saved_attributes`, and return the names whose objects the method has not made yet."""
    unmade, initial = [], attributes_of(_unused(method)) if saved else {}
    for name, entry in saved.items():
        if entry == _INITIAL:
            entry = _entry(initial.get(name), method) if name in initial else None
        try:
            if entry is not None:
                _set(method, name, _restored(attributes_of(method).get(name), entry))
        except LookupError:
            unmade.append(name)
    return unmade


def mark_unmade(method: Method, names: list[str]) -> None:
    """Make any use of these attributes an error, so that a default never plays in their place."""
    for name in names:
        _set(method, name, _Unmade(unmade_error(name)))


def unmade_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"`self.{name}` holds an object that was made during training, so there is none to load "
        "its state into. Make it in `network`, or as the attribute's default."
    )


class _Unmade:
    """Stands for an object that could not be loaded, and raises `error` when it is used."""

    def __init__(self, error: CheckpointError) -> None:
        self._error = error

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise self._error

    __getattr__ = __getitem__ = __call__ = __bool__ = __len__ = _refuse


def _unused(method: Method) -> Method:
    settings = {name: getattr(method, name) for name in type(method).model_fields}
    return type(method).model_construct(**settings)


def _entries(method: Method) -> Iterator[tuple[str, Entry, bytes]]:
    for name, value in attributes_of(method).items():
        with suppress(CheckpointError):
            entry = _entry(value, method)
            if entry and len(data := serialise({name: entry}, {})) <= MAX_WEIGHT_BYTES:
                yield name, entry, data


def _entry(value: Any, *owners: object) -> Entry:
    """What is saved of `value`. `owners` hold it, and the first of them is the method."""
    if any(value is owner for owner in owners):
        return None
    if _is_plain(value) or isinstance(value, Tensor):
        return "value", value.detach() if isinstance(value, Tensor) else value
    if isinstance(value, Enum):
        return "member", value.name
    if access := _access(value):
        return "state", access[0]
    if isinstance(value, list | tuple | deque):
        items = [_entry(item, *owners, value) for item in value]
        return ("items", items) if any(items) else None
    if isinstance(value, dict):
        if not _is_plain([*value]):
            return None
        return "mapping", {key: _entry(item, *owners, value) for key, item in value.items()}
    fields = _fields(value)
    # A library's other objects, such as a logger or an emulator, would not survive in part.
    is_record = is_dataclass(value) or isinstance(value, SimpleNamespace) or _is_plain(fields)
    if fields and (is_record or not is_installed_class(type(value), type(owners[0]))):
        kept = {k: v for k, v in fields.items() if not isinstance(v, str)}  # It may be a password.
        parts = {name: _entry(field, *owners, value) for name, field in kept.items()}
        return "object", (type(value).__name__, parts)
    return None


def _restored(present: Any, entry: Entry) -> Any:
    """`present` with the state in `entry`, or a `LookupError` if it is not that kind of object."""
    match entry, present:
        case None, _:
            return present
        case ("value", Tensor() as value), Tensor() if present.requires_grad and present.is_leaf:
            present.data = value.to(present.device, copy=True)  # An optimiser may hold it.
            return present
        case ("value", Tensor() as value), Tensor():
            return value.to(present.device, copy=True)
        case ("value", [*values]), list() if any(isinstance(item, Tensor) for item in present):
            return _restored(present, ("items", [("value", item) for item in values]))
        case ("value", dict() as values), dict():
            return _restored(present, ("mapping", {k: ("value", v) for k, v in values.items()}))
        case ("value", value), _:
            return value
        case ("member", name), Enum():
            return type(present)[name]
        case ("state", state), _ if access := _access(present):
            access[1](state)
        case ("mapping", parts), dict():
            kept = [key for key, part in parts.items() if part or key in present]
            _refill(present, {key: _restored(present.get(key), parts[key]) for key in kept})
        case ("items", parts), list() | tuple() | deque():
            # A buffer that has grown is filled with copies of its first item.
            homes = [*present] or [None]
            homes += [deepcopy(homes[0]) for _ in parts[len(homes) :]]
            values = [*map(_restored, homes, parts)]
            if isinstance(present, tuple):
                return getattr(type(present), "_make", tuple)(values)
            _refill(present, values)
        case ("object", (kind, parts)), _ if type(present).__name__ == kind:
            for name, part in parts.items():
                if part is not None:
                    object.__setattr__(present, name, _restored(_fields(present).get(name), part))
        case _:
            raise LookupError
    return present


def _is_plain(value: Any) -> bool:
    """Whether it comes back from a checkpoint as what it was."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or type(value) in (type(None), bool, int, float, str, Tensor)


def _fields(value: object) -> dict[str, Any]:
    own, state = getattr(value, "__dict__", None), object.__getstate__(value)
    held = (state[1] if isinstance(state, tuple) else {}) | (own if type(own) is dict else {})
    return {name: field for name, field in held.items() if not name.startswith("__")}


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(items)


def _access(value: Any) -> tuple[Any, Callable[[Any], object]] | None:
    """The state of an object that has its own, and the function that puts such a state back."""
    match value:
        case _ if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            return dict(value.state_dict()), value.load_state_dict
        case set() | deque() if _is_plain(elements := [*value]):
            return elements, partial(_refill, value)
        case random.Random():
            return value.getstate(), value.setstate
        case torch.Generator():
            return value.get_state(), value.set_state
        case np.random.Generator(bit_generator=bits):
            return bits.state, partial(setattr, bits, "state")
        case np.random.RandomState():
            return value.get_state(legacy=False), value.set_state
    return None
