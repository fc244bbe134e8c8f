"""`fit`: any training run, from Python."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import torch
from torch import nn

from pong_mcts.dataset.games import Games, Sources, open_training_games
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import DataError, UsageError, check_choice
from pong_mcts.nets.checkpoint import MODEL_FILE, Checkpoint, weights_path
from pong_mcts.nets.modules import device_of
from pong_mcts.run.code import Code, code_of
from pong_mcts.run.run import RUN_FILE, Identity, Run
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.ranks import Ranks, join_ranks
from pong_mcts.train.device import pick_device, running_on
from pong_mcts.train.loop import MONITORING_OPTIONS, Monitoring
from pong_mcts.train.method import Method
from pong_mcts.train.methods import METHODS
from pong_mcts.train.setup import Setup, Trainer, unaliased
from pong_mcts.train.state import STATE_FILE

Data: TypeAlias = "Sources | datasets.DatasetDict"

_ACTOR_OPTIONS = "workers", "ray", "store", "num_envs", "parallel_games"


def fit(
    method: str | type[Method],
    source: Data = None,
    *,
    out: StrPath,
    task: str | None = None,
    network: nn.Module | None = None,
    seed: int | None = None,
    config: str | None = None,
    device: str | None = None,
    resume: bool = False,
    tuned: bool | None = None,
    init: StrPath | None = None,
    eval_every: int | None = None,
    eval_episodes: int | None = None,
    eval_max_steps: int | None = None,
    checkpoint_every: int | None = None,
    callback: Callable[[int, dict[str, float]], object] | None = None,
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
        seed: 0 if left out.
        config: If left out, the method's, or else the dataset's first.
        device: If left out, `network`'s, or else the CPU.
        resume: Go on with the run in `out`, if there is one. It keeps its stored settings, task and
            config, and one that is given with another value is refused.
        tuned: Use the settings that `tune` chose for this method on `task`, in place of the
            defaults. Any setting that you give still comes first.
        init: An earlier run to start from. A run of the same method gives its critics and targets
            too; any other gives its policy. The optimiser and the schedule start afresh.
        eval_every: Updates between evaluations, which go into `results["evaluations"]` and the
            curve. Each plays `eval_episodes` (10) sticky games that the benchmark never reports,
            of at most `eval_max_steps`.
        checkpoint_every: Updates between checkpoints that are kept, in `out/checkpoints/STEP`.
        callback: Called after each update with its number and a dict of its losses. After an
            evaluation the dict also has `mean_return`.
        settings: The command's options, such as `steps`, `batch`, `lr` or `online=True`.

    A method that plays its own games counts `steps`, `eval_every` and `checkpoint_every` in steps
    of play, and calls `callback` after each round of play.
    """
    if method == "expert" and settings.get("teacher", "") is None:
        settings["teacher"] = "none"
    settings |= {"seed": seed, "init": init, "callback": callback, "eval_every": eval_every}
    settings |= {"eval_episodes": eval_episodes, "eval_max_steps": eval_max_steps}
    settings |= {"checkpoint_every": checkpoint_every, "tuned": tuned}
    data: dict[str, Any] = {"task": task, "config": config, "network": network}
    return train_run(method, source, Path(out), settings, device=device, resume=resume, **data)


def train_run(
    method: str | type[Method],
    source: Data,
    out: Path,
    settings: Mapping[str, Any],
    *,
    task: str | None = None,
    config: str | None = None,
    network: nn.Module | None = None,
    device: str | None = None,
    resume: bool = False,
    code: Code | None = None,
    stored: Mapping[str, Any] | None = None,
    **facts: Any,
) -> dict[str, Any]:
    """`fit`, with its other arguments in `settings`.

    Args:
        code: The hash of the user's code, if it was taken before.
        stored: Another run's settings, for a new run to take as if they were its own.
        facts: Further entries of `run.json`.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    device = device or str(device_of(network) if isinstance(network, nn.Module) else "cpu")
    out, where = out.expanduser(), pick_device(device)
    ranks = join_ranks(where)
    Run.check_folder(out, resume, ranks)
    record = ranks.first_does(lambda: Run.open(out).record if (out / RUN_FILE).is_file() else {})
    stored = record.get("settings", stored or {})
    config = settings.pop("config", config)

    method = _variant(method, settings, stored.get("method"))
    _check_same_method(method, record, out)
    for_data = {"DATA": source, "--config": config, "--task": task, "network": network}
    if method == "expert":
        _refuse_data(for_data | settings)
        settings.pop("tuned", None)
        return _fit_expert(out, unaliased(settings), stored, where, resume, **facts)
    task = stored.get("task") if task is None else task
    if config is None and isinstance(record.get("config"), str) and not isinstance(source, tuple):
        config = record["config"]
    # A run that began without the tuned settings cannot take them up halfway.
    tuned_first = bool(record) and "tuned" not in str(record.get("label")).split()
    setup = Setup.of(method, settings, task, stored, tuned_first)
    if setup.method.CONFIG is None:
        _refuse_data(for_data | settings)
    if network is not None and not setup.method.TAKES_NETWORK:
        raise UsageError(
            f"The method {setup.name} has a network of its own kind. Leave out `network`."
        )
    monitoring = Monitoring(**{k: v for k, v in setup.options.items() if k in MONITORING_OPTIONS})
    code = code_of(type(setup.method), network=network) if code is None else code
    start = _start(setup, out, stored, ranks)
    games = _open_games(setup, source, config, task)
    trainer = Trainer(setup.method, games, ranks, where, own=network, start=start, stored=stored)

    of_task = {} if task is None else {"task": task, "task_hash": find_task(task).hash}
    identity = {"method": setup.name, **trainer.record(), **of_task}
    identity.setdefault("init", setup.start or stored.get("init"))
    facts["device"] = where
    if games is not None and trainer.data is not None:
        facts |= {"config": games[0].config, "has_data": trainer.data.loader.has_data}
    if task is not None:
        facts["label"] = setup.label + f" network={identity['network']}" * (network is not None)
    with Run.start(out, Identity(identity, code), resume, ranks, **facts) as run, running_on(where):
        results = of_task | trainer.train(run, setup.name, monitoring)
        return run.finish(results | {"evaluations": ranks.first_does(partial(_evaluations, run))})


def _variant(method: Any, settings: dict[str, Any], started_as: str | None) -> Any:
    """The method that a name and its switch select. The switch is taken out of `settings`."""
    if isinstance(method, str):
        check_choice("method", method, [*METHODS, "expert"])
    if method == "expert":
        teacher = settings.pop("teacher", "none" if started_as == "self-taught" else "ram")
        check_choice("teacher", teacher, ("ram", "none"))
        return "self-taught" if teacher == "none" else method
    if method == "impala":
        if settings.pop("online", started_as == "online impala"):
            return "online impala"
        if odd := [name for name in _ACTOR_OPTIONS if name in settings]:
            raise UsageError(f"--{odd[0]} needs --online: an offline run has no actors.")
    return method


def _check_same_method(method: Any, record: Mapping[str, Any], out: Path) -> None:
    """Another method's stored settings would mean nothing to this one."""
    name = method if isinstance(method, str) else getattr(method, "__name__", None)
    started_as = record.get("settings", {}).get("method", name)
    if started_as not in (name, f"offline {name}"):
        raise UsageError(
            f"The run in {out} was started with method={started_as!r}. Resume it as it was "
            "started, or train again in a new folder."
        )


def _refuse_data(arguments: Mapping[str, Any]) -> None:
    """Refuse what only a method that reads a dataset can use."""
    if arguments.get("tuned"):
        raise UsageError("Only offline methods on a task have tuned settings. Drop `tuned`.")
    for name in ("DATA", "--config", "--task", "network", "games", "spread"):
        if arguments.get(name) is not None and arguments[name] is not False:
            raise UsageError(f"This run plays its own games, with our network: drop {name}.")


def _start(setup: Setup, out: Path, stored: Mapping[str, Any], ranks: Ranks) -> Checkpoint | None:
    """The model that `init` names. A resumed run needs it only until it has one of its own."""
    if "init" in setup.options:
        return Checkpoint.read(weights_path(setup.options["init"]))
    if not stored.get("init") or "init" in type(setup.method).model_fields:
        return None
    if not ranks.first_does((out / STATE_FILE).exists):
        raise UsageError(
            f"The run in {out} has no checkpoint yet, so it needs the weights that it starts from. "
            "Give the same `init` again."
        )
    return ranks.first_does(partial(Checkpoint.read, out / MODEL_FILE))


def _open_games(
    setup: Setup, source: Data, config: str | None, task: str | None
) -> tuple[Games, Games | None] | None:
    """The games to train on and to validate on, with the columns that the method needs."""
    method, name = setup.method, setup.name
    if method.CONFIG is None:
        return None
    if task is not None:
        find_task(task, method.needs(), f"The method {name}")
        method.refuse_changed("games", "spread", because="a task's games are fixed")
    games, validation = open_training_games(
        source, config=config, task=task, prefer=method.CONFIG, columns=method.COLUMNS
    )
    if missing := [column for column in method.COLUMNS if column not in games.columns]:
        where = f"the config {games.config!r} of this data" if games.config else "this data"
        raise DataError(
            f"The method {name} needs the columns {missing}, which {where} lacks. "
            "Use another config, or `train bc`."
        )
    return games, validation


def _evaluations(run: Run) -> list[dict[str, float]]:
    """From the curve, which also holds those from before a resume."""
    points = [point for point in run.points if "mean_return" in point]
    return [{"step": point["step"], "mean_return": point["mean_return"]} for point in points]


def _fit_expert(
    out: Path,
    given: dict[str, Any],
    stored: Mapping[str, Any],
    device: torch.device,
    resume: bool,
    **facts: Any,
) -> dict[str, Any]:
    """The expert with a teacher, whose run is four methods in a row."""
    from pong_mcts.train.expert.pipeline import ExpertSettings, train_expert

    if join_ranks(device).size > 1:
        raise UsageError("The expert trains in one process. Start it without `torchrun`.")
    if odd := [name for name in MONITORING_OPTIONS if name in given]:
        raise UsageError(f"The expert trains in four stages, with a curve each. Drop {odd[0]}.")
    settings = ExpertSettings.restored(stored, **given).for_device(device)
    identity = Identity({"method": "expert", **settings.record()})
    with Run.start(out, identity, resume, device=device, **facts) as run, running_on(device):
        return run.finish(train_expert(settings, run, device))
