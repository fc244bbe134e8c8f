"""The table of methods. A line here gives a method its command and its name in `fit`."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from pong_mcts.errors import check_choice

if TYPE_CHECKING:
    from pong_mcts.train.method import Method

# By name, so that `--help` lists them without importing torch.
METHODS = {
    "bc": ("bc:Cloning", "Behaviour cloning, from random weights."),
    "pc": ("pc:ProcedureCloning", "Procedure cloning: predict the search, then act."),
    "impala": ("impala:OfflineImpala", "IMPALA, on a dataset or on its own play."),
    "filtered-bc": ("bc:FilteredCloning", "Cloning of the best tenth of the games."),
    "bcq": ("bcq:BatchConstrainedQ", "Discrete batch-constrained Q-learning."),
    "cql": ("cql:ConservativeQ", "Discrete conservative Q-learning."),
    "iql": ("iql:ImplicitQ", "Discrete implicit Q-learning."),
    "dt": ("dt:ReturnConditioned", "The Decision Transformer."),
    "muzero": ("muzero:OfflineMuZero", "Offline MuZero, which learns and plays by search."),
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
