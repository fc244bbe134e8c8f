"""From the arguments of `fit` to a method with its settings, a label, and the run's options."""

import json
from collections.abc import Mapping
from inspect import isabstract
from typing import Any, NamedTuple

from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import weights_path
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import ASSETS
from pong_mcts.train.method import Method
from pong_mcts.train.methods import builtin_name, find_method
from pong_mcts.train.monitor import MONITORING_OPTIONS

# What `tune` chose, by method and then by task. `scripts/run_grid.py` writes it.
TABLE = ASSETS / "tuned.json"
# Shorter names that the commands and `fit` also take.
ALIASES = {"lr": "learning_rate", "parallel_games": "num_envs"}
_RUN_OPTIONS = {"init", "tuned", *MONITORING_OPTIONS}
_WAY_OUT = "Leave out `tuned`, or choose settings with `pong-mcts tune`."


class Setup(NamedTuple):
    """A method with one choice of settings.

    Attributes:
        name: The method's own name.
        label: Its name in tables. It is the same on every task.
        options: The arguments that belong to the run and not to the method.
    """

    name: str
    method: Method
    label: str
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        method: str | type[Method],
        arguments: Mapping[str, Any],
        task: str | None = None,
        stored: Mapping[str, Any] | None = None,
        tuned_first: bool = False,
    ) -> "Setup":
        """Each setting comes from `arguments`, or else a resumed run's `stored`, or else tuning.

        Args:
            tuned_first: Whether the tuned settings come before the stored ones.
        """
        if isinstance(method, type) and issubclass(method, Method):
            name, kind = method.__name__, method
        else:
            name, kind = method, find_method(method)
        if isabstract(kind):
            raise UsageError(f"{name} must define `losses`.")
        given = unaliased({k: v for k, v in arguments.items() if v is not None})
        # A setting of the user's own method may have the name of one of the run's options.
        options = {k: given.pop(k) for k in (_RUN_OPTIONS - {*kind.model_fields}) & {*given}}
        if not isinstance(tuned := options.get("tuned", False), bool):
            raise UsageError(f"`tuned` must be True or False, got {tuned!r:.80}.")
        stored, chosen = stored or {}, tuned_settings(kind, task) if tuned else {}
        chosen = {k: value for k, value in chosen.items() if tuned_first or k not in stored}
        configured = kind.restored(stored, **chosen | given)
        if tuned:
            shown = (f"{k}={value}" for k, value in configured if k in given and k != "seed")
            label = " ".join([name, "tuned", *shown])
        else:
            label = configured.label(name)
        if "init" in options:
            label += f" init={options['init']}"
        return cls(name, configured, label, options)

    @property
    def start(self) -> str:
        """The SHA-256 of the checkpoint that the option `init` names, or else nothing."""
        return sha256_file(weights_path(self.options["init"])) if "init" in self.options else ""


def unaliased(settings: dict[str, Any]) -> dict[str, Any]:
    for alias, name in ALIASES.items():
        if alias in settings:
            if name in settings:
                raise UsageError(f"{alias} and {name} are one setting. Give only one.")
            settings[name] = settings.pop(alias)
    return settings


def tuned_settings(method: type, task: str | None) -> dict[str, Any]:
    """The table's entry for the class `method` on `task`. A missing one is refused."""
    if (name := builtin_name(method)) is None:
        raise UsageError(
            f"Only our own methods have tuned settings, and {method.__name__} is not one of them. "
            + _WAY_OUT
        )
    if task is None:
        raise UsageError("Settings are tuned for one task at a time, so `tuned` needs a `task`.")
    find_task(task)
    entries = json.loads(TABLE.read_bytes()).get(name, {})
    if task not in entries:
        others = f"only for {', '.join(entries)}" if entries else "for no other task either"
        raise UsageError(
            f"{name} has no tuned settings for the task {task}; it has them {others}. {_WAY_OUT}"
        )
    return entries[task]
