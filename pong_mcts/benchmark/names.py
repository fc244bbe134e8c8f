"""The name of a user's training function in tables. It is the same in every process."""

import hashlib
import re
from collections.abc import Mapping, Set
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

_MAX_VALUE = 60  # Characters. A longer setting is named by its type and a hash.
_MAX_DEPTH = 8


def name_of(function: Any, depth: int = 0) -> str:
    """A function's own name. A `functools.partial` adds its arguments, as in `train lr=0.1`."""
    if not isinstance(function, partial):
        return getattr(function, "__name__", type(function).__name__)
    positional = [_short(value, depth) for value in function.args]
    keywords = [f"{k}={_short(value, depth)}" for k, value in sorted(function.keywords.items())]
    own = getattr(function, "__name__", None) or name_of(function.func, depth)
    return " ".join([own, *positional, *keywords])


def _short(value: Any, depth: int) -> str:
    text = _text(value, depth + 1)
    return text if len(text) <= _MAX_VALUE else _hashed(value, text.encode(errors="replace"))


def _hashed(value: Any, content: bytes) -> str:
    return f"{type(value).__name__}#{hashlib.sha256(content).hexdigest()[:8]}"


def _text(value: Any, depth: int) -> str:
    """Like `str`, but without memory addresses, and with sets in order."""
    if depth > _MAX_DEPTH:  # An object may contain itself.
        return type(value).__name__
    inner = partial(_text, depth=depth + 1)
    if isinstance(value, partial):
        return f"({name_of(value, depth)})"
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _hashed(value, str(value.shape).encode() + value.tobytes())
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{inner(k)}:{inner(v)}" for k, v in value.items())) + "}"
    if isinstance(value, Set):
        return "{" + ",".join(sorted(map(inner, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(inner, value)) + "]"
    if isinstance(value, PathLike):
        return str(fspath(value))
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if type(value).__repr__ is object.__repr__ or hasattr(value, "__dataclass_fields__"):
        return type(value).__name__ + inner(getattr(value, "__dict__", {}))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))
