"""Telling the user's modules from those of installed libraries."""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType


@cache
def is_installed(name: str, file: str | None) -> bool:
    """Whether the module `name`, which is in `file`, belongs to a library."""
    package = name.partition(".")[0]
    if package == "pong_mcts":
        return True
    if file is None or not os.path.isabs(file):
        return package in sys.stdlib_module_names or package == "torch"
    path = Path(file)
    is_in_site = bool({"site-packages", "dist-packages"} & {*path.parts})
    return name != "__main__" and (is_in_site or path.is_relative_to(sysconfig.get_path("stdlib")))


def is_installed_class(kind: type, users: type) -> bool:
    """Whether `kind` is a library's. The package of the class `users` is not a library."""
    name = kind.__module__
    is_beside = name.partition(".")[0] == users.__module__.partition(".")[0]
    return not is_beside and is_installed(name, getattr(sys.modules.get(name), "__file__", None))


def import_root(module: object) -> Path | None:
    """The folder that a module of the user's was imported from, or `None` for an installed one."""
    # `vars`, because a lazy module imports more when it is asked for an attribute.
    names = vars(module) if isinstance(module, ModuleType) else {}
    file, name = names.get("__file__"), str(names.get("__name__"))
    if not (isinstance(file, str) and file.endswith(".py")) or is_installed(name, file):
        return None
    path = Path(file).absolute()
    depth = name.count(".") + (path.name == "__init__.py")
    return path.parents[min(depth, len(path.parents) - 1)]
