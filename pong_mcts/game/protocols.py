"""The protocols, which are the emulator's settings for a game, and their ids in Gymnasium.

`import pong_mcts` runs this module, so it imports nothing heavy, and not Gymnasium either.
"""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pong_mcts.errors import check_choice, check_count
from pong_mcts.spec import MAX_NOOPS, MAX_SEED


@dataclass(frozen=True)
class Protocol:
    """The emulator's settings under one name.

    Attributes:
        repeat_probability: The probability, at each frame, that the previous action is repeated
            (sticky actions).
        random_return, expert_return: The returns that normalise to 0 and 100: the means of `eval`'s
            default games. The variants use those of `sticky`, on which the expert was trained.
        difficulty, mode: The console's switches, as ALE numbers them.
    """

    summary: str
    repeat_probability: float
    random_return: float
    expert_return: float
    difficulty: int = 0
    mode: int = 0

    def normalised(self, mean_return: float) -> float:
        """The normalised score: 0 for random play, and 100 for the expert."""
        return 100 * (mean_return - self.random_return) / (self.expert_return - self.random_return)


_STICKY = 0.25, -20.13, 20.73

PROTOCOLS = {
    "v4": Protocol("actions never repeat", 0.0, -20.33, 20.77),
    "sticky": Protocol("actions repeat with probability 0.25", *_STICKY),
    "small-opponent": Protocol("sticky, and the opponent's paddle is half as long", *_STICKY, 1),
    "small-paddle": Protocol("sticky, and the player's paddle is half as long", *_STICKY, 2),
    "small-paddles": Protocol("sticky, and both paddles are half as long", *_STICKY, 3),
    "whammy": Protocol("sticky, and FIRE gives a sharper angle, not more speed", *_STICKY, 0, 1),
}


@dataclass(frozen=True)
class Start:
    """The seed, no-op count and protocol. Together with the actions, they determine a game."""

    seed: int
    noops: int
    protocol: str

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0, MAX_SEED)
        check_count("noops", self.noops, 1, MAX_NOOPS)
        check_choice("protocol", self.protocol, PROTOCOLS)


def spec_fields(protocol: str, entry_point: str, **arguments: Any) -> dict[str, Any]:
    """Those of an `EnvSpec`. It asks for no wrappers, whose copies would share one game."""
    return {
        "id": f"pong_mcts/Pong-{protocol}-v0",
        "entry_point": entry_point,
        "order_enforce": False,
        "disable_env_checker": True,
        "kwargs": {"protocol": protocol, **arguments},
    }


def register_environments(entry_point: str) -> None:
    """Register the ids now if Gymnasium has been imported, or else as soon as it is."""
    if (gymnasium := sys.modules.get("gymnasium")) is None:
        sys.meta_path.insert(0, _AfterImport(entry_point))
        return
    for protocol in PROTOCOLS:
        if (fields := spec_fields(protocol, entry_point))["id"] not in gymnasium.registry:
            gymnasium.register(**fields)


class _AfterImport:
    """Lets the other finders find Gymnasium, and has its loader register the ids afterwards."""

    def __init__(self, entry_point: str) -> None:
        self._entry_point = entry_point

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (other.find_spec(name, *where) for other in others if hasattr(other, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve many modules.
                    register_environments(self._entry_point)

            spec.loader.exec_module = execute_and_register
        return spec
