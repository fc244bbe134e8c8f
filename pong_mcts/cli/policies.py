"""A policy named on the command line."""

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
    if os.path.exists(text) or not (found := _CODE.fullmatch(text)):
        return text
    where = found["where"]
    is_file = where.endswith(".py")
    path = Path(where if is_file else "").expanduser().resolve()
    sys.path.insert(0, str(path.parent if is_file else path))
    try:
        module = import_module(path.stem if is_file else where)
        if is_file and Path(module.__file__ or "").resolve() != path:
            raise ImportError(f"the name {path.stem} belongs to another module")
        policy = getattr(module, found["name"])
    except (AttributeError, ImportError) as error:
        raise UsageError(f"{text} cannot be loaded ({summary(error)}).") from None
    return policy() if isinstance(policy, type) else policy
