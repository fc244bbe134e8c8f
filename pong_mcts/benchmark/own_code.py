"""Sending a user's method to workers, and to machines that do not have its files."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import cloudpickle

from pong_mcts.errors import UsageError
from pong_mcts.runtime.processes import pack


def forget_enclosing_scope(method: object) -> None:
    """Keep the local variables of the function that defined a class out of the class's pickle.

    pydantic holds them to resolve annotations, and has no use for them once the class is complete.
    They may be large, or be open files.
    """
    for kind in getattr(method, "__mro__", ()):
        if vars(kind).get("__pydantic_parent_namespace__") and kind.__pydantic_complete__:
            kind.__pydantic_parent_namespace__ = None


@contextmanager
def sent_by_value(method: object) -> Iterator[None]:
    """Inside the block, a pickle of `method` holds its code, and not just its module's name.

    That covers its own module and those imported from the same folder, unless they are installed
    packages. If their code cannot be pickled, the other machines must be able to import them.
    """
    inner = method
    while isinstance(inner, partial):
        inner = inner.func
    root = _import_root(sys.modules.get(getattr(inner, "__module__", "")))
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if root and _import_root(module) == root and name == module.__name__
        if name not in registered and name.partition(".")[0] != "pong_mcts"
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        try:
            pack(method)
        except UsageError:
            _unregister(modules)
        yield
    finally:
        _unregister(modules)


def _unregister(modules: list[ModuleType]) -> None:
    while modules:
        cloudpickle.unregister_pickle_by_value(modules.pop())


def _import_root(module: object) -> Path | None:
    """The folder that `module` was imported from, or `None` for an installed one."""
    # `vars`, because a lazy module imports more when it is asked for an attribute.
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if not (isinstance(file, str) and file.endswith(".py")):
        return None
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & {*path.parts}
    if installed or path.is_relative_to(sysconfig.get_path("stdlib")):
        return None
    depth = vars(module)["__name__"].count(".") + (path.name == "__init__.py")
    return path.parents[min(depth, len(path.parents) - 1)]
