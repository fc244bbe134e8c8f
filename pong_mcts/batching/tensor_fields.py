"""Dataclasses of tensors, which other people's training loops can move, cut and join."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from dataclasses import MISSING, dataclass, fields, replace
from functools import wraps
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

Kind = TypeVar("Kind", bound=type)


def is_mps() -> bool:
    """Whether the accelerator is Apple's, which shares the CPU's memory and cannot pin it."""
    return torch.backends.mps.is_available()


@dataclass(eq=False)
class TensorFields:
    """A dataclass whose tensors can be moved, pinned and compared together."""

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self, **{f.name: _mapped(getattr(self, f.name), change) for f in fields(self)}
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A copy with every tensor on `device`."""
        target = torch.device(device)  # Refuses a dtype, which would spoil the integer fields.
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A pinned copy. `DataLoader(pin_memory=True)` calls this. On MPS it is not pinned."""
        if is_mps():
            return self
        return self._map(lambda tensor: tensor.contiguous().pin_memory())

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, TensorFields):
        return value._map(change)
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple) and not (value and isinstance(value[0], int | float)):
        return type(value)(_mapped(item, change) for item in value)
    return value


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)


def also_from_mapping(kind: Kind) -> Kind:
    """Let a dataclass be made as `kind(mapping)`, which is how frameworks rebuild a batch.

    A field that has no default and is not in the mapping is `None`.
    """
    init = kind.__init__  # type: ignore[misc]
    required = dict.fromkeys(
        f.name for f in fields(kind) if f.default is f.default_factory is MISSING
    )

    @wraps(init)
    def from_either(self: object, *args: Any, **named: Any) -> None:
        if len(args) == 1 and not named and isinstance(args[0], Mapping):
            init(self, **required | dict(args[0]))
        else:
            init(self, *args, **named)

    kind.__init__ = from_either  # type: ignore[misc]
    return kind


@dataclass(eq=False)
class TensorMapping(TensorFields, Mapping[str, Any]):
    """A batch that is also a mapping of the fields that it has. Its `len` is still `B`."""

    def __iter__(self) -> Iterator[str]:
        held = {f.name: getattr(self, f.name) for f in fields(self)}
        return (k for k, v in held.items() if v is not None and not (type(v) is dict and not v))

    def __getitem__(self, key: str) -> Any:
        if not isinstance(key, str) or key not in iter(self):
            raise KeyError(key)
        return getattr(self, key)

    def _as_dict(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    # The inherited views would take their length from `len`.
    def keys(self) -> KeysView[str]:
        return dict.fromkeys(self).keys()

    def values(self) -> ValuesView[Any]:
        return self._as_dict().values()

    def items(self) -> ItemsView[str, Any]:
        return self._as_dict().items()
