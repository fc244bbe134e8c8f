"""A policy or a method that is named on the command line."""

import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from pong_mcts.errors import UsageError, summary

_CODE = re.compile(r"(?P<where>.+\.py|[\w.]+):(?P<name>[A-Za-z_]\w*)")


def find_policy(text: str) -> Any:
    """What `FILE.py:NAME` or `MODULE:NAME` defines, or an instance if that is a class.

    Any other text is a name, a run or a Hub id, and stays as it is.
    """
    if os.path.exists(text) or not names_code(text):
        return text
    policy = _imported(text)
    return policy() if isinstance(policy, type) else policy


def find_method_class(text: str) -> Any:
    """The subclass of `Method` that `FILE.py:Class` or `MODULE:Class` defines."""
    from pong_mcts.train.method import Method

    kind = _imported(text) if names_code(text) else None
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UsageError(f"{text} is not a subclass of `Method`, given as FILE.py:Class.")
    return kind


def names_code(text: str) -> bool:
    return bool(_CODE.fullmatch(text))


def _imported(text: str) -> Any:
    found = _CODE.fullmatch(text)
    assert found is not None
    where = found["where"]
    is_file = where.endswith(".py")
    path = Path(where if is_file else "").expanduser().resolve()
    sys.path.insert(0, str(path.parent if is_file else path))
    try:
        module = import_module(path.stem if is_file else where)
        if is_file and Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"the name {path.stem} belongs to another module")
        return getattr(module, found["name"])
    except (AttributeError, ImportError) as error:
        raise UsageError(f"{text} cannot be loaded ({summary(error)}).") from None
