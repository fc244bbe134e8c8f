"""An id in Gymnasium's registry for each protocol, without importing Gymnasium to add them."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pong_mcts.game.protocols import PROTOCOLS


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
