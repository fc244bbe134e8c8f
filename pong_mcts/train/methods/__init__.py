"""The table of methods. A line here gives a method its command and its name in `fit`."""

import ast
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from inspect import isabstract
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pong_mcts.errors import check_choice

if TYPE_CHECKING:
    from pong_mcts.train.method import Method
    from pong_mcts.train.settings import Settings

# By name, so that `--help` lists them without importing torch.
METHODS = {
    "bc": ("bc:Cloning", "Behaviour cloning, from random weights."),
    "pc": ("pc:ProcedureCloning", "Procedure cloning: predict the search, then act."),
    "impala": ("impala:OfflineImpala", "IMPALA, on a dataset or on its own play."),
    "filtered-bc": ("bc:FilteredCloning", "Cloning of the games with the highest returns."),
    "bcq": ("bcq:BatchConstrainedQ", "Discrete batch-constrained Q-learning."),
    "cql": ("cql:ConservativeQ", "Discrete conservative Q-learning."),
    "iql": ("iql:ImplicitQ", "Discrete implicit Q-learning."),
    "dt": ("dt:ReturnConditioned", "The Decision Transformer."),
    "muzero": ("muzero:OfflineMuZero", "Offline MuZero. Its defaults follow the kind of data."),
    "dyna": ("dyna:Dyna", "PPO inside a model of the ball and the paddles."),
}
# Methods that play their own games. `impala --online` and `expert --teacher none` select them.
_ONLINE = {"online impala": "impala:OnlineImpala", "self-taught": "self_taught:SelfTaught"}
_CLASSES = {name: path for name, (path, _) in METHODS.items()} | _ONLINE


def find_method(name: str) -> "type[Method]":
    if name not in _ONLINE:
        check_choice("method", name, METHODS)
    return resolve_name(f"{__name__}.{_CLASSES[name]}")


def builtin_name(kind: type) -> str | None:
    """The name of a class in the table, or `None` for any other, such as a subclass."""
    path = f"{kind.__module__}:{kind.__name__}"
    return next((name for name, at in _CLASSES.items() if path == f"{__name__}.{at}"), None)


def names_of(kind: type) -> set[str | None]:
    """The names that a class and its bases have in runs and model files."""
    return {name for base in kind.__mro__ for name in (base.__name__, builtin_name(base))}


def declared_settings(name: str) -> "type[Settings]":
    """A class with only the fields and constants of a method, or of `expert`.

    A method's module imports torch, which takes seconds, and the command line needs no more than
    this to show its help or refuse a value. So they are read from the module's source.
    """
    if name == "expert":
        return _declared("pong_mcts.train.expert", "ExpertSettings")
    declared = _declared(*f"{__name__}.{_CLASSES[name]}".split(":"))
    # A file that takes `Method` from the package's top has imported the real class, and torch.
    return find_method(name) if isabstract(declared) else declared


@cache
def _declared(module: str, name: str) -> Any:
    """Run the one statement of `module` that defines `name`, after those that it needs.

    A class loses its methods. A function, which here can only be a validator, accepts anything.
    """
    if not module.startswith("pong_mcts.") or module == "pong_mcts.train.settings":
        return getattr(import_module(module), name)
    definitions = _definitions(module)
    match statement := definitions[name]:
        case ast.ImportFrom(module=str(source), names=names):
            return _declared(source, next(a.name for a in names if name in (a.name, a.asname)))
        case ast.FunctionDef():
            return lambda value: value
        case ast.ClassDef(body=body):
            fields = [line for line in body if isinstance(line, ast.Assign | ast.AnnAssign)]
            statement.body = [*fields] or [ast.copy_location(ast.Pass(), statement)]
    nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    used = {node.id for node in nodes if isinstance(node.ctx, ast.Load)} & definitions.keys()
    namespace = {"__name__": __name__} | {each: _declared(module, each) for each in used - {name}}
    exec(compile(ast.Module([statement], []), module, "exec"), namespace)
    return namespace[name]


@cache
def _definitions(module: str) -> dict[str, ast.stmt]:
    """The top-level statements of one of our modules, by the names that they define."""
    spec: Any = find_spec(module)
    found: dict[str, ast.stmt] = {}
    for statement in ast.parse(spec.loader.get_source(module)).body:
        match statement:
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                found |= {alias.asname or alias.name: statement for alias in names}
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                found[name] = statement
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                names_set = (node.id for node in ast.walk(target) if isinstance(node, ast.Name))
                found |= dict.fromkeys(names_set, statement)
    return found
