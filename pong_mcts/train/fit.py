"""`fit`: any training run, from Python."""

from pathlib import Path
from typing import Any

from torch import nn

from pong_mcts.errors import UsageError, check_choice
from pong_mcts.nets.custom import device_of
from pong_mcts.runtime.files import StrPath
from pong_mcts.train.data import Data
from pong_mcts.train.loop import train_offline
from pong_mcts.train.method import Method
from pong_mcts.train.methods import METHODS, find_method

_OF_ACTORS = "workers", "ray", "store"


def fit(
    method: str | type[Method],
    source: Data = None,
    *,
    out: StrPath,
    task: str | None = None,
    network: nn.Module | None = None,
    seed: int = 0,
    config: str | None = None,
    device: str | None = None,
    resume: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train as `pong-mcts train` does, and return the results that `run.json` keeps.

    Args:
        method: A name that `pong-mcts train` takes, such as `bc`, or a subclass of `Method`.
        source: A dataset folder, a Hub id, what `datasets.load_dataset` gave, or `None` for the
            bundled release.
        out: A new or empty folder; with `resume`, the run's.
        task: A benchmark task's name. The method then reads only that task's games and columns.
        network: Your own, which is trained in place. It maps uint8 `[N, 4, 96, 96, 3]` to logits
            `[N, 6]`; for `impala` it may add values `[N]`, and for `pc` it gives any features.
        config: If left out, the method's, or else the dataset's first.
        device: If left out, `network`'s, or else the CPU.
        settings: The command's options, such as `steps`, `batch`, `lr` or `online=True`.
    """
    if method == "expert" and settings.get("teacher", "") is None:
        settings["teacher"] = "none"
    out, settings = Path(out).expanduser(), _given(settings | {"seed": seed})
    device = device or str(device_of(network) if isinstance(network, nn.Module) else "cpu")
    run: dict[str, Any] = {"device": device, "resume": resume}
    if method == "expert" or (method == "impala" and settings.pop("online", False)):
        given = {"DATA": source, "--config": config, "--task": task, "network": network}
        given["--games"] = settings.get("games")
        if odd := [name for name, value in given.items() if value is not None]:
            raise UsageError(f"This run plays its own games, with our network: drop {odd[0]}.")
        return (_expert if method == "expert" else _online)(out, settings, run)

    if odd := [name for name in (*_OF_ACTORS, "tables") if name in settings and method == "impala"]:
        raise UsageError(f"--{odd[0]} needs --online: an offline run has no actors.")
    if isinstance(method, str):
        check_choice("method", method, [*METHODS, "expert"])
    name, configured = method_of(method, settings)
    return train_offline(
        name, configured, source, out, own=network, config=config, task=task, **run
    )


def method_of(method: str | type[Method], settings: dict[str, Any]) -> tuple[str, Method]:
    """An offline method's name, and the method with `fit`'s `settings`."""
    if isinstance(method, type) and issubclass(method, Method):
        return method.__name__, method(**_given(settings))
    check_choice("method", method, METHODS)
    return method, find_method(method)(**_given(settings))


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that are not `None`, under their fields' names."""
    settings = {name: value for name, value in settings.items() if value is not None}
    for alias, name in {"lr": "learning_rate", "parallel_games": "tables"}.items():
        if alias in settings:
            if name in settings:
                raise UsageError(f"{alias} and {name} are one setting. Give only one.")
            settings[name] = settings.pop(alias)
    return settings


def _online(out: Path, settings: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    from pong_mcts.train.impala.online import OnlineSettings, train_online

    actors = {name: settings.pop(name, None) for name in _OF_ACTORS}
    return train_online(out, OnlineSettings(**settings), **actors, **run)


def _expert(out: Path, settings: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    from pong_mcts.train.expert.pipeline import ExpertSettings, train_expert
    from pong_mcts.train.self_taught.loop import train_self_taught
    from pong_mcts.train.self_taught.settings import SelfTaughtSettings

    teacher = settings.pop("teacher", "ram")
    check_choice("teacher", teacher, ("ram", "none"))
    if teacher == "none":
        return train_self_taught(out, SelfTaughtSettings(**settings), **run)
    return train_expert(out, ExpertSettings(**settings), **run)
