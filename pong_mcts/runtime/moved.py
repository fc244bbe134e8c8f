"""Import paths that a release made public, for modules that now live elsewhere."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Aliases(MetaPathFinder, Loader):
    """An import hook that gives the new module itself for an old name."""

    def __init__(self, moves: Mapping[str, str]) -> None:
        self._moves = moves

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._moves else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self._moves[module.__name__])


def keep_old_paths(package: str, moves: Mapping[str, str]) -> None:
    """`moves` maps old names to new ones, both below `package`."""
    sys.meta_path.insert(
        0, _Aliases({f"{package}.{k}": f"{package}.{v}" for k, v in moves.items()})
    )
