"""What the commands share: their options, and the user's code that one may name."""

import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pong_mcts.errors import UsageError, summary
from pong_mcts.game.protocols import PROTOCOLS

_CODE = re.compile(r"(?P<where>.+\.py|[\w.]+):(?P<name>[A-Za-z_]\w*)")

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
_PROTOCOLS = "; ".join(f"{name}: {protocol.summary}" for name, protocol in PROTOCOLS.items())
Protocol = Annotated[str, Option(help=f"The emulator's settings. {_PROTOCOLS}.")]
Workers = Annotated[
    int | None,
    Option(help="The number of worker processes.", show_default="one for each core, up to 4"),
]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Run the workers on the Ray cluster at HOST:PORT, or on a temporary one with `local`. "
        "By default there is one worker for each of its CPUs.",
    ),
]
Simulations = Annotated[
    int | None,
    Option(
        help="The number of simulations in each search. 0 plays the prior, without search.",
        show_default="50; self-taught, 16",
    ),
]
POLICY = (
    "Who plays: expert, self-taught, medium, random, a run's folder, a checkpoint, a Hub id, or "
    "your own code as FILE.py:NAME."
)
FrameStack = Annotated[
    int | None, Option(help="For your own code: the number of frames that it sees, 1 to 4.")
]
BlockSize = Annotated[
    int | None,
    Option(
        help="The number of games that a worker plays at once. Fewer keeps more workers busy.",
        show_default="up to 32, in at least two blocks",
    ),
]
MaxSteps = Annotated[int, Option(help="Truncate each game after this many steps.")]
Data = Annotated[
    str | None, Argument(help="A dataset folder or a Hub id.", show_default="the bundled release")
]
Out = Annotated[Path, Argument(help="A new or empty folder.")]
OwnMethod = Annotated[
    str | None, Option(metavar="FILE.py:Class", help="For a run of your own Method: its class.")
]
Source = Annotated[
    str | None, Option(help="A dataset folder or a Hub id.", show_default="the bundled release")
]


def find_policy(text: str) -> Any:
    """As `find_code`, but an instance if that is a class.

    Any other text is a name, a run or a Hub id, and stays as it is.
    """
    if os.path.exists(text) or not names_code(text):
        return text
    policy = find_code(text)
    return policy() if isinstance(policy, type) else policy


def find_method_class(text: str) -> Any:
    """The subclass of `Method` that `FILE.py:Class` or `MODULE:Class` defines."""
    from pong_mcts.train.method import Method

    kind = find_code(text) if names_code(text) else None
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UsageError(f"{text} is not a subclass of `Method`, given as FILE.py:Class.")
    return kind


def names_code(text: str) -> bool:
    return bool(_CODE.fullmatch(text))


def find_code(text: str) -> Any:
    """What `FILE.py:NAME` or `MODULE:NAME` defines."""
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
