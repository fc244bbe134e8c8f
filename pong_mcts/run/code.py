"""A hash of the user's code that a method runs, and of the values that this code reads.

The hash is taken from the objects in memory and not from files, so it works in a notebook, and it
describes the code that really runs. It follows each name that the bytecode reads, so it covers
helper modules and constants, and leaves out the rest of the calling script. Installed libraries,
this package included, count only by name.
"""

import dis
import hashlib
import importlib.util
import os
import pickle
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, partialmethod
from inspect import get_annotations
from pathlib import Path, PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import nn
from torch.utils._pytree import tree_leaves

from pong_mcts.nets.modules import unwrapped
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.libraries import import_root, is_installed

_ATOMS = type(None), bool, int, float, complex, str, bytes
_SEQUENCES, _SETS = (list, tuple, deque), (set, frozenset)
# Objects that only wrap others, and the attributes that hold those.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
}
_WEIGHT_FILES = ".safetensors", ".pt", ".pth", ".ckpt", ".npz", ".npy"
_CONFIG_FILES = ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"
_FILE, _PYTHON = "the file ", "the version of Python"
_NO_STATE = "no state"
_HEAP_TYPE = 1 << 9  # The flag of a class that is not built into Python.
_ABSENT: Any = object()
_SAME_OPERATIONS = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_CLASSDEREF": "LOAD_DEREF",  # A class's body reads a variable of the function around it.
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
}


class _Change(NamedTuple):
    """What a run did to one part of `owner`. Holding `owner` keeps its id from being reused."""

    owner: object
    before: object
    after: object


# By the owner's id and then the part's key. A counter, a cache or a decayed rate that the code has
# changed is hashed with the value that it had before, which is what a new process would see.
_CHANGED_BY_RUNS: dict[int, dict[Any, _Change]] = {}


@dataclass
class Code:
    """The user's code behind a run.

    Attributes:
        hashes: By the name of each function, class, variable or file that it uses. It is
            empty for our own methods, and `None` for a run that did not record its code.
    """

    hashes: dict[str, str] | None = field(default_factory=dict)
    _roots: tuple[Any, ...] = field(default=(None,), compare=False, repr=False)
    _walk: "_Walk | None" = field(default=None, compare=False, repr=False)

    @property
    def key(self) -> str:
        """A short name for all of it."""
        return _hash(self.hashes)[:8]

    def changed(self, now: "Code") -> list[str]:
        """The names whose hashes differ. A file counts only if it existed both times."""
        if self.hashes is None or now.hashes is None:
            return []
        shared = self.hashes.keys() & now.hashes.keys()
        edited = [name for name in sorted(shared) if self.hashes[name] != now.hashes[name]]
        if _PYTHON in edited:  # Its bytecode differs throughout.
            return [_PYTHON]
        others = (self.hashes.keys() | now.hashes.keys()) - shared - {_PYTHON}
        return edited or sorted(name for name in others if not name.startswith(_FILE))

    def is_part_of(self, whole: "Code") -> bool:
        """Whether `whole`, which may also cover a network, has all of this code."""
        kept = whole.hashes and {k: v for k, v in whole.hashes.items() if k in (self.hashes or ())}
        return not self.changed(Code(kept))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever the code changes in its own state during the block is not an edit."""
        walk, self._walk = self._walk or _Walk(*self._roots), None
        try:
            yield
        finally:
            walk.remember_changes()
            for name in walk.rewritten_files():  # They are outputs.
                (self.hashes or {}).pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.hashes, self._roots)


def code_of(method: object, network: nn.Module | None = None, settings: object = ()) -> Code:
    """Hash a subclass of `Method`, a function or any other callable, before it has run.

    Args:
        network: One that the user passed to `fit`. Its weights are left out, because a resumed
            run replaces them.
        settings: Those of a user's method, in any dicts and lists. The files that they name count.
    """
    texts = [str(value) for value in tree_leaves(settings) if isinstance(value, str | PurePath)]
    roots = method, unwrapped(network), texts
    walk = _Walk(*roots)
    return Code(walk.hashes(), roots, walk)


def definitions_of(method: object) -> dict[str, Any]:
    """The user's classes and functions that `code_of(method)` covers, where their names differ."""
    found = _Walk(method).definitions()
    counts = Counter(one.__qualname__ for one in found)
    return {one.__qualname__: one for one in found if counts[one.__qualname__] == 1}


def innermost(method: Any) -> Any:
    """The function, class or callable object inside any `functools.partial`."""
    return innermost(method.func) if isinstance(method, partial) else method


class _Walk:
    """One visit of everything that a method and a network lead to."""

    def __init__(self, method: object, network: object = None, texts: Sequence[str] = ()) -> None:
        self._found: dict[str, set[str]] = defaultdict(set)
        self._digests: dict[int, tuple[object, str]] = {}
        self._snapshots: dict[int, tuple[object, dict[Any, Any], dict[Any, Any]]] = {}
        self._waiting: deque[tuple[str, object]] = deque()
        self._files: dict[str, tuple[Path, int]] = {}
        for root, self._with_weights in ((method, True), (network, False)):
            inner = innermost(root)
            module = str(getattr(inner, "__module__", ""))
            # The method's own package is the user's, even if they have installed it.
            self._package = {module.partition(".")[0]} - {"pong_mcts", "pydantic", "torch"}
            self._package -= sys.stdlib_module_names
            self._home = str(import_root(sys.modules.get(module)) or Path.cwd())
            is_ours = isinstance(root, type) and not self._is_users_class(root)
            if not (root is None or isinstance(root, str) or is_ours):
                self._waiting.append((getattr(inner, "__name__", type(inner).__name__), root))
                for text in texts if root is method else ():
                    self._text(text)
            while self._waiting:
                name, value = self._waiting.popleft()
                self._found[name].add(self._digest(value))
                self._with_weights = True

    def hashes(self) -> dict[str, str]:
        hashes = {name: _hash(sorted(found)) for name, found in sorted(self._found.items())}
        return hashes and hashes | {_PYTHON: "{}.{}".format(*sys.version_info)}

    def definitions(self) -> list[Any]:
        visited = (value for value, _ in self._digests.values())
        named = (value for value in visited if isinstance(value, type | FunctionType))
        return [value for value in named if self._is_users(value.__module__)]

    def remember_changes(self) -> None:
        """Record how each visited object has changed since the visit."""
        for owner, found, original in list(self._snapshots.values()):
            now = self._read(owner)
            for key in found.keys() | now.keys():
                if not _same(found.get(key, _ABSENT), after := now.get(key, _ABSENT)):
                    change = _Change(owner, original.get(key, _ABSENT), after)
                    _CHANGED_BY_RUNS.setdefault(id(owner), {})[key] = change

    def rewritten_files(self) -> list[str]:
        return [name for name, (path, time) in self._files.items() if _modified(path) != time]

    def _is_users(self, name: object, file: str | None = None) -> bool:
        """Whether the module `name` is the user's. One that was never imported is."""
        name = str(name)
        package = name.partition(".")[0]
        for module in map(sys.modules.get, (name, package)):
            file = file or (
                vars(module).get("__file__") if isinstance(module, ModuleType) else None
            )
        return package in self._package or not is_installed(name, file)

    def _is_users_class(self, kind: type) -> bool:
        module = str(getattr(kind, "__module__", ""))
        # A class that `exec` or `type(...)` has made may name one of these modules as its own.
        if module in ("builtins", "abc", "types") and kind.__flags__ & _HEAP_TYPE:
            return getattr(sys.modules[module], kind.__name__, None) is not kind
        return self._is_users(module)

    def _is_open(self, value: object) -> bool:
        """Whether `value` is hashed part by part. A library's other objects are hashed whole."""
        kinds = dict, *_SEQUENCES, *_SETS, nn.Module, SimpleNamespace, Namespace, MappingProxyType
        return isinstance(value, kinds) or self._is_users_class(type(value))

    def _parts(self, owner: object) -> dict[Any, Any]:
        """What `owner` holds directly, as it was before any run changed it."""
        if id(owner) not in self._snapshots:
            found = self._read(owner)
            original, changes = dict(found), _CHANGED_BY_RUNS.get(id(owner), {})
            for key, change in list(changes.items()):
                if _same(found.get(key, _ABSENT), change.after):
                    original[key] = change.before
                else:  # The user has set it since.
                    del changes[key]
            original = {key: value for key, value in original.items() if value is not _ABSENT}
            self._snapshots[id(owner)] = owner, found, original
        return self._snapshots[id(owner)][2]

    def _read(self, owner: Any) -> dict[Any, Any]:
        if isinstance(owner, CellType):
            with suppress(ValueError):  # The variable has no value yet.
                return {"value": owner.cell_contents}
            return {}
        if isinstance(owner, type):
            return dict(vars(owner))
        if isinstance(owner, dict | MappingProxyType):
            return dict(owner.items())
        if isinstance(owner, _SEQUENCES):
            return dict(enumerate(owner))
        if isinstance(owner, _SETS):
            return dict.fromkeys(owner)
        if not self._is_open(owner):
            return {"pickle": _Pickler.digest(owner, self._in_pickle)}
        state = object.__getstate__(owner)  # Its `__dict__`, paired with its slots if it has any.
        return state[1] if isinstance(state, tuple) else {}

    def _in_pickle(self, value: object) -> str | None:
        """The digest that stands for `value` inside a library's object, if it needs one."""
        is_code = isinstance(value, FunctionType | type | ModuleType)
        if is_code or isinstance(value, _SETS) or self._is_users_class(type(value)):
            return self._digest(value)
        return self._text(value) if isinstance(value, str | PurePath) else None

    def _digest(self, value: object) -> str:
        if isinstance(value, PurePath) or type(value) is str:
            return repr(self._text(str(value)))
        if type(value) in _ATOMS:
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "itself"  # What a value that contains itself finds.
            self._digests[id(value)] = value, _hash(self._describe(value))
        return self._digests[id(value)][1]

    def _text(self, value: str | PurePath) -> str:
        """Text, without the folder of the user's code. A file that it names is hashed."""
        text = str(value)
        relative = (
            text[len(self._home) :] if (text + os.sep).startswith(self._home + os.sep) else text
        )
        if 0 < len(text) < 1000 and self._with_weights and _FILE + relative not in self._files:
            path = Path(os.path.expanduser(text))
            if not text.endswith(_WEIGHT_FILES + _CONFIG_FILES):
                path /= "model.safetensors"
            elif not os.path.isfile(path):  # As in `Path(__file__).with_name("config.yaml")`.
                path = self._home / path
            if (time := _modified(path)) is not None:
                self._files[_FILE + relative] = path, time
                self._found[_FILE + relative].add(sha256_file(path))
        return relative

    def _describe(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, torch.Tensor) and not self._with_weights:
            return "weights"
        if isinstance(value, nn.Module) and unwrapped(value) is not value:
            return self._digest(unwrapped(value))
        for kind, names in _WRAPPERS.items():
            if isinstance(value, kind):
                return kind.__name__, [self._digest(getattr(value, name)) for name in names]
        attributes = getattr(value, "__dict__", None)
        if not self._is_open(value):
            if isinstance(attributes, dict) and "__wrapped__" in attributes:  # As by `lru_cache`.
                return self._digest(type(value)), self._digest(attributes["__wrapped__"])
            state = self._parts(value)["pickle"]
            return state != _NO_STATE and (self._digest(type(value)), state)
        parts = self._parts(value)
        if isinstance(value, _SEQUENCES):
            contents: object = [self._digest(parts[index]) for index in sorted(parts)]
        else:
            # The order of a network's layers matters. That of a set or a dict may vary by process.
            contents = self._entries(parts, in_order=isinstance(value, OrderedDict))
        own = dict(self._parts(attributes)) if isinstance(attributes, dict) else {}
        if isinstance(value, nn.Module):
            own.pop("training", None)
            for name in [name for name in own if "_hooks" in name and isinstance(own[name], dict)]:
                own[name] = tuple(own[name].values())  # The keys count this process's hooks.
            own["order of layers"] = tuple(own["_modules"].keys())
        if isinstance(value, defaultdict):
            own["default"] = value.default_factory
        if isinstance(value, _ATOMS):  # A subclass, such as an `IntEnum`.
            own["value"] = repr(value)
        return self._digest(type(value)), contents, self._entries(own)

    def _entries(self, parts: Mapping[Any, Any], in_order: bool = False) -> object:
        entries = [(self._digest(key), value) for key, value in parts.items()]
        if not in_order:
            entries.sort(key=lambda entry: entry[0])
        return [(key, self._digest(value)) for key, value in entries]

    def _module(self, module: ModuleType) -> object:
        """A module that is used as a whole, so that any of its names may be read."""
        if not self._is_users(module.__name__, vars(module).get("__file__")):
            return module.__name__
        return self._entries({k: v for k, v in self._parts(vars(module)).items() if k[:2] != "__"})

    def _class(self, kind: type) -> object:
        if not self._is_users_class(kind):
            return kind.__module__.partition(".")[0], kind.__qualname__
        members = {
            name: member
            for name, member in self._parts(kind).items()
            # Python and libraries keep their books under such names.
            if isinstance(member, (FunctionType, *_WRAPPERS))
            or not name.startswith(("__", "_abc_"))
        }
        if issubclass(kind, BaseModel):
            members = {
                k: v for k, v in members.items() if k not in ("model_fields", "model_config")
            }
            # A default that it inherits from one of our methods may change with a release.
            fields = {k: v for k, v in kind.model_fields.items() if k in get_annotations(kind)}
            for name, info in (fields | kind.__private_attributes__).items():
                members[name] = info.default, info.default_factory
        return kind.__name__, [*map(self._digest, kind.__bases__)], self._entries(members)

    def _function(self, function: FunctionType) -> object:
        names = function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_users(names.get("__name__"), names.get("__file__")):
            # A library's decorator or factory holds the user's function and options in its closure.
            held = [value for cell in cells.values() for value in self._parts(cell).values()]
            kept = [v for v in held if type(v) in _ATOMS or callable(v)]
            if self._is_users(function.__module__):  # `singledispatch` keeps the other cases here.
                kept.append(vars(function).get("registry"))
            return function.__code__.co_qualname, [*map(self._digest, kept)]
        attributes = {k: v for k, v in self._parts(vars(function)).items() if k[:2] != "__"}
        defaults = function.__defaults__, function.__kwdefaults__, attributes
        return self._digest(defaults), self._bytecode(function.__code__, names, cells, {})

    def _bytecode(
        self,
        code: CodeType,
        names: dict[str, Any],
        cells: Mapping[str, CellType],
        imported: dict[str, object],
    ) -> object:
        """Describe `code`, and visit the globals, cells and imported modules that it reads."""
        steps, described = _steps(code), []
        module: object = _ABSENT
        for index, (operation, argument) in enumerate(steps):
            following, value = steps[index + 1 :], _ABSENT
            if isinstance(argument, CodeType):
                argument = self._bytecode(argument, names, cells, dict(imported))
            elif operation == "LOAD_CONST":
                if {"import_module", "__import__"} & {*code.co_names} and isinstance(argument, str):
                    self._use(argument, self._import(argument, names), [])
                argument = self._digest(argument)
            elif operation == "IMPORT_NAME":
                level, taken = steps[index - 2][1], steps[index - 1][1]
                module = self._import("." * level + argument, names, taken or ())
                if not taken and module is not _ABSENT:  # `import a.b` gives `a`.
                    module = sys.modules[argument.partition(".")[0]]
                self._bind(module, following[0], imported)
            elif operation == "IMPORT_FROM":
                member = self._member(module, "LOAD_ATTR", argument)
                module = module if self._bind(member, following[0], imported) else member
            elif operation in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"):
                if argument in imported:
                    value = imported[argument]
                elif operation == "LOAD_DEREF" and argument in cells:
                    value = self._parts(cells[argument]).get("value", _ABSENT)
                elif operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument[:2] != "__":
                    value = self._parts(names).get(argument, _ABSENT)
                if argument in ("globals", "eval"):  # It may call anything that is defined.
                    for name, found in self._parts(names).items():
                        if isinstance(found, FunctionType | type):
                            self._use(name, found, [])
                reads = self._use(argument, value, following)
                # Two closures may have the same code and variables, and differ only in the values.
                if operation == "LOAD_DEREF" and reads is not _ABSENT:
                    argument = argument, self._digest(reads)
            described.append((operation, argument))
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        return counts, code.co_varnames, described

    def _bind(self, value: object, step: tuple[str, Any], imported: dict[str, object]) -> bool:
        """Note the name that `step` gives to an imported `value`, if it gives one."""
        operation, name = step
        if operation in ("STORE_FAST", "STORE_DEREF"):
            imported[name] = value
        elif operation.startswith("STORE"):  # Other functions may read any part of it.
            self._use(name, value, [])
        return operation.startswith("STORE")

    def _use(self, name: str, value: object, following: list[tuple[str, Any]]) -> object:
        """Queue and return the part of `value` that the following instructions read.

        `args.lr` or `config["lr"]` reads one setting, and not the number of seeds beside it.
        """
        for index, (operation, argument) in enumerate(following):
            if operation == "LOAD_CONST" and following[index + 1][0] == "BINARY_SUBSCR":
                continue
            key = following[index - 1][1] if operation == "BINARY_SUBSCR" and index else argument
            is_written = operation == "LOAD_ATTR" and key in ("append", "extend", "add")
            if is_written and type(value) in (list, set, deque):  # A log is written and not read.
                return _ABSENT
            if (member := self._member(value, operation, key)) is _ABSENT:
                break
            name, value = f"{name}.{key}", member
        if value is not _ABSENT:
            self._waiting.append((name, value))
        return value

    def _member(self, owner: Any, operation: str, key: Any) -> object:
        """An attribute or an item of `owner`, if it is stored there and no code computes it."""
        if operation == "BINARY_SUBSCR" and type(owner) is dict and type(key) in _ATOMS:
            return self._parts(owner).get(key, _ABSENT)
        if operation != "LOAD_ATTR" or owner is _ABSENT:
            return _ABSENT
        if isinstance(owner, ModuleType):
            if self._is_users(owner.__name__, vars(owner).get("__file__")):
                return self._parts(vars(owner)).get(key, _ABSENT)
        elif isinstance(owner, type):
            if self._is_users_class(owner) and not hasattr(
                member := self._parts(owner).get(key, _ABSENT), "__get__"
            ):
                return member
        elif self._is_open(owner) and isinstance(getattr(owner, "__dict__", None), dict):
            return self._parts(vars(owner)).get(key, _ABSENT)
        return _ABSENT

    def _import(self, name: str, names: Mapping[str, Any], taken: tuple[str, ...] = ()) -> object:
        """The user's module that a function imports when it runs. A library is not imported."""
        with suppress(Exception):  # The function will meet the same error, if it gets that far.
            name = importlib.util.resolve_name(name, names.get("__package__"))
            package = name.partition(".")[0]
            spec = None if package in sys.modules else importlib.util.find_spec(package)
            places = spec and [spec.origin or "", *(spec.submodule_search_locations or ())]
            if self._is_users(package, max(places) if places else None):
                __import__(name, fromlist=taken)
                return sys.modules[name]
        return _ABSENT


def _steps(code: CodeType) -> list[tuple[str, Any]]:
    """The instructions and their arguments, without anything that follows from the layout.

    Line breaks, comments and docstrings change offsets and add instructions that do nothing.
    """
    steps: list[tuple[str, Any]] = []
    positions, jumps, bytecode = {}, [], dis.Bytecode(code)
    for instruction in bytecode:
        positions[instruction.offset] = len(steps)
        operation, argument = instruction.opname, instruction.argval
        for variant in ("_BORROW", "_CHECK"):
            operation = operation.replace(variant, "")
        if operation == "BINARY_OP" and instruction.argrepr == "[]":
            operation = "BINARY_SUBSCR"
        if instruction.opcode in dis.hasjrel:
            jumps.append(len(steps))
        if operation == "KW_NAMES":
            argument = code.co_consts[instruction.arg or 0]
        if operation.count("_FAST") == 2:  # Python 3.13 joins two instructions on one line.
            first, _, second = operation.partition("_FAST_")
            steps += [(f"{first}_FAST", argument[0]), (second, argument[1])]
        elif operation == "STORE_NAME" and argument in ("__doc__", "__firstlineno__"):
            steps.pop()
        elif operation not in ("NOP", "EXTENDED_ARG", "PUSH_NULL"):
            steps.append((_SAME_OPERATIONS.get(operation, operation), argument))
    for index in jumps:
        steps[index] = steps[index][0], positions[steps[index][1]]
    for entry in bytecode.exception_entries:  # type: ignore[attr-defined]
        steps.append(("TRY", [positions.get(n) for n in (entry.start, entry.end, entry.target)]))
    return steps


class _Pickler(pickle.Pickler):
    """Hashes a library's object, such as an array or a random generator. Nothing is unpickled."""

    def __init__(self, stand_in: Callable[[object], str | None]) -> None:
        self._hash, self._stand_in = hashlib.sha256(), stand_in
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=4)

    @classmethod
    def digest(cls, value: object, stand_in: Callable[[object], str | None]) -> str:
        pickler = cls(stand_in)
        try:
            pickler.dump([value])
        except Exception:  # An open file, a lock or a connection holds no settings.
            return _NO_STATE
        return pickler._hash.hexdigest()

    def persistent_id(self, value: object) -> bytes | None:
        if isinstance(value, torch.Tensor):  # Its pickle holds an address and a device.
            data = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
            kind = f"{value.dtype}{value.shape}{value.requires_grad}"
            return kind.encode() + hashlib.sha256(data.data).digest()
        found = self._stand_in(value)
        return None if found is None else found.encode(errors="replace")


def _hash(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:16]


def _same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _ATOMS and one == other)


def _modified(path: Path) -> int | None:
    """When the file `path` was last written, or `None` if there is no such file."""
    return path.stat().st_mtime_ns if os.path.isfile(path) else None
