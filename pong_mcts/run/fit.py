"""`fit`: from its arguments to a method's settings, and from those to a finished run."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import datasets
import torch
from torch import nn

from pong_mcts.dataset.games import Games, Sources, open_games, open_training_games
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import DataError, UsageError, check_choice
from pong_mcts.nets.checkpoint import MODEL_FILE, Checkpoint, class_name, weights_path
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.optimiser import Muon
from pong_mcts.run.code import Code, code_of
from pong_mcts.run.run import Identity, Run
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.ranks import Ranks, join_ranks
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.spec import ASSETS
from pong_mcts.train.attributes import saved_attributes
from pong_mcts.train.data import TrainingData, reading_only
from pong_mcts.train.device import pick_device, running_on
from pong_mcts.train.loop import MONITORING_OPTIONS, Monitoring, train
from pong_mcts.train.method import (
    HOOKS,
    SHARED_NAMES,
    Method,
    Training,
    check_hooks,
    returned,
    sampling,
)
from pong_mcts.train.methods import METHODS, builtin_name, find_method
from pong_mcts.train.model import (
    check_before_training,
    check_loading,
    new_network,
    new_optimiser,
    reuses_weights,
    warm_start,
    write_model,
)
from pong_mcts.train.settings import ALIASES, Settings, shown
from pong_mcts.train.stage import RUN_FILE, STATE_FILE

Data: TypeAlias = "Sources | datasets.DatasetDict"

# What `tune` chose, by method and then by task. `scripts/run_grid.py` writes it.
TABLE = ASSETS / "tuned.json"
_RUN_OPTIONS = {"init", "tuned", *MONITORING_OPTIONS}
# What `fit`, its command and `run.json` call something else. A setting cannot have such a name.
_TAKEN_NAMES = {"method", "source", "out", "task", "config", "device", "resume", *_RUN_OPTIONS}
_TAKEN_NAMES |= {"json", "as_json", "help", "data", "task_hash", "optimiser_class"}
_TAKEN_NAMES |= {*HOOKS} - SHARED_NAMES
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
            bundled release. A list joins several of those, or pairs `(source, config)`.
        out: A new or empty folder; with `resume`, the run's.
        task: A benchmark task's name. The method then reads only that task's games and columns.
            If `source` is a list, its games are added to the task's, and the run does not count as
            one on the task.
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
        settings: The command's options, such as `steps`, `batch`, `lr` or `online=True`. Here
            `None` is a value, and a setting that cannot be `None` refuses it.

    A method that plays its own games counts `steps`, `eval_every` and `checkpoint_every` in steps
    of play, and calls `callback` after each round of play.
    """
    settings |= {"seed": seed, "init": init, "callback": callback, "eval_every": eval_every}
    settings |= {"eval_episodes": eval_episodes, "eval_max_steps": eval_max_steps}
    settings |= {"checkpoint_every": checkpoint_every, "tuned": tuned}
    data: dict[str, Any] = {"task": task, "config": config, "network": network}
    return train_run(method, source, Path(out), settings, device=device, resume=resume, **data)


class Setup(NamedTuple):
    """A method with one choice of settings.

    Attributes:
        name: The method's own name.
        label: Its name in tables. It is the same on every task.
        init: The earlier run that it starts from.
    """

    name: str
    method: Method
    label: str
    init: StrPath | None
    monitoring: Monitoring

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
        refuse_names(kind)
        check_hooks(kind)
        given = _without_unset(arguments)
        options = {k: given.pop(k) for k in _RUN_OPTIONS & {*given}}
        given = unaliased(given, kind)
        init, tuned = options.pop("init", None), options.pop("tuned", False)
        if not isinstance(tuned, bool):
            raise UsageError(f"`tuned` must be True or False, got {tuned!r:.80}.")
        stored, chosen = stored or {}, _tuned_settings(kind, task) if tuned else {}
        chosen = {k: value for k, value in chosen.items() if tuned_first or k not in stored}
        configured = kind.restored(stored, **chosen | given)
        if tuned:
            label = " ".join([name, "tuned", *shown(configured, given)])
        else:
            label = kind.label(configured, name)
        label += f" init={init}" * (init is not None)
        return cls(name, configured, label, init, Monitoring(**options))

    @property
    def start(self) -> str:
        """The SHA-256 of the checkpoint that `init` names, or else nothing."""
        return "" if self.init is None else sha256_file(weights_path(self.init))


def refuse_names(kind: type[Method], taken: Collection[str] = _TAKEN_NAMES) -> None:
    """Refuse a method with a setting that could not be given, since its name is `taken`."""
    for name in kind.model_fields:
        if name in taken:
            raise UsageError(
                f"{kind.__name__} has a setting `{name}`, but that name is taken by one of our "
                "arguments or hooks, so it could not be set. Rename it."
            )


def _without_unset(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For the arguments of `fit` itself `None` means left out. For a setting it is a value."""
    own = {"seed", *_RUN_OPTIONS}
    return {k: value for k, value in arguments.items() if value is not None or k not in own}


def unaliased(settings: Mapping[str, Any], kind: type[Settings] = Settings) -> dict[str, Any]:
    """With each setting under its full name. A short name that is a field of `kind` stays."""
    settings = dict(settings)
    for alias, name in ALIASES.items():
        if alias in settings and alias not in kind.model_fields:
            if name in settings:
                raise UsageError(f"{alias} and {name} are one setting. Give only one.")
            settings[name] = settings.pop(alias)
    return settings


def _tuned_settings(kind: type, task: str | None) -> dict[str, Any]:
    way_out = "Leave out `tuned`, or choose settings with `pong-mcts tune`."
    if (name := builtin_name(kind)) is None:
        raise UsageError(
            f"Only our own methods have tuned settings, and {kind.__name__} is not one of them. "
            + way_out
        )
    if task is None:
        raise UsageError(
            "Only offline methods are tuned, for one task at a time, so `tuned` needs a `task`."
        )
    find_task(task)
    entries = json.loads(TABLE.read_bytes()).get(name, {})
    if task not in entries:
        others = f"only for {', '.join(entries)}" if entries else "for no other task either"
        raise UsageError(
            f"{name} has no tuned settings for the task {task}; it has them {others}. {way_out}"
        )
    return entries[task]


def train_run(
    kind: str | type[Method],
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
    is_one_of_many: bool = False,
    **facts: Any,
) -> dict[str, Any]:
    """`fit`, with its other arguments in `settings`. A mistake is refused before `out` is made.

    Args:
        code: The hash of the user's code, if it was taken before.
        stored: Another run's settings, for a new run to take as if they were its own.
        is_one_of_many: Whether other runs must be independent of it, as a benchmark's seeds must.
        facts: Further entries of `run.json`.
    """
    settings = _without_unset(settings)
    if device is None:
        device = str(device_of(network) if isinstance(network, nn.Module) else "cpu")
    out, where, own = out.expanduser(), pick_device(device), network
    ranks = join_ranks(where)
    Run.check_folder(out, resume, ranks)
    record = ranks.first_does(lambda: Run.open(out).record if (out / RUN_FILE).is_file() else {})
    stored = record.get("settings", stored or {})

    # The settings.
    kind = _variant(kind, settings, record, stored, out)
    for_data = {"DATA": source, "--config": config, "--task": task, "network": own} | settings
    if kind == "expert":
        _refuse_data(for_data)
        return _fit_expert(out, settings, stored, where, resume, **facts)
    task = stored.get("task") if task is None else task
    if config is None and isinstance(record.get("config"), str) and not isinstance(source, tuple):
        config = record["config"]
    # A run that began without the tuned settings cannot take them up halfway.
    tuned_first = bool(record) and "tuned" not in str(record.get("label")).split()
    setup = Setup.of(kind, settings, task, stored, tuned_first)
    method, data = setup.method, None
    as_started = {"SAMPLES": True} if stored.get("SAMPLES") else {}
    method = sampling(method) if as_started else method
    if method.CONFIG is None:
        _refuse_data(for_data)
    if own is not None and not method.TAKES_NETWORK:
        raise UsageError(
            f"The method {setup.name} has a network of its own kind. Leave out `network`."
        )
    code = code_of(type(method), network=own) if code is None else code

    # The data. Settings that a resumed run has stored are not adapted a second time.
    kept = {k: value for k, value in method if k in stored and k not in method.model_fields_set}
    if start := _start(setup, out, stored, ranks):
        method = returned(method, "starting_from", Method, start).model_copy(update=kept)
    if method.CONFIG is not None:
        if task is not None and isinstance(source, list) and source and not is_one_of_many:
            source, task = [(open_games(task=task, columns=method.needs()), None), *source], None
        games, validation = _open_games(setup, source, config, task)
        make = partial(TrainingData, ranks=ranks, device=where, kept=kept, is_own=own is not None)
        with seeded(method.seed):
            data = make(method, games, validation)
        could_hold_out = record and task is None and validation is None and len(games) > 1
        if could_hold_out and not data.loader.has_data(stored.get("data")):
            # A run that an earlier release began has held out the last game.
            data = make(method, games.select(games.ids[:-1]), games.select(games.ids[-1:]))
        method = data.method

    # The network and its optimiser.
    with seeded(method.seed, where):
        with reading_only(data):
            network = new_network(method, own)
            if own is not None and not own.training:  # Otherwise its parts keep their modes.
                own.train()
            check_before_training(method, network, own)
            if data is not None:
                method.calibrate(network, ranks.gather(next(iter(data.loader))))
        if start:
            warm_start(method, network, start)
        check_loading(method, network, own)
        optimiser = new_optimiser(method, network.to(where))
        is_reused = own is not None or reuses_weights(method, optimiser)
    if is_reused and is_one_of_many:
        raise UsageError(
            f"`{setup.name}.network` gives the same weights each time, so every run would go on "
            "training them. Make the modules inside it, or return a `deepcopy` of them."
        )
    if data is not None:
        data.check(network)

    # The run.
    of_task = {} if task is None else {"task": task, "task_hash": find_task(task).hash}
    identity = {"method": setup.name, **method.record(), "network": class_name(own), **of_task}
    identity |= as_started
    identity["init"] = setup.start or stored.get("init")
    if not isinstance(optimiser, Muon):
        identity["optimiser_class"] = type(optimiser).__qualname__
    if data is not None:
        identity["data"] = data.loader.state_dict()["data"]
        facts |= {"config": data.config, "has_data": data.loader.has_data}
    given = {k: v for k, v in setup.method.record().items() if k in setup.method.model_fields_set}
    if unadapted := {k: value for k, value in given.items() if identity.get(k) != value}:
        facts["unadapted"] = unadapted
    if task is not None:
        facts["label"] = setup.label + f" network={class_name(own)}" * (own is not None)
    started = Run.start(out, Identity(identity, code), resume, ranks, device=where, **facts)
    with started as run, running_on(where):
        training = Training(network, optimiser, run, ranks, where, data.loader if data else None)
        save = partial(write_model, method=method, network=network, own=own)
        check = partial(check_loading, method, network, own)
        with _keeping_start(training, method) if is_reused else nullcontext():
            train(method, training, setup.name, save, setup.monitoring, data, check)
        results = of_task | training.results | (data.results(network) if data else {})
        return run.finish(results | {"evaluations": run.evaluations()})


@contextmanager
def _keeping_start(training: Training, method: Method) -> Iterator[None]:
    """Save the first weights of a user's network, which is trained in place, for a resume."""
    run = training.run
    is_new = run.ranks.first and not run.state_file.exists()
    if is_new:
        run.save(run.folder, training.network, training.optimiser, saved_attributes(method))
    try:
        yield
    except Exception:
        if is_new and not run.step:  # A run that fails at once leaves nothing.
            run.state_file.unlink()
        raise


def _variant(
    method: Any,
    settings: dict[str, Any],
    record: Mapping[str, Any],
    stored: Mapping[str, Any],
    out: Path,
) -> Any:
    """The method that a name and its switch select. The switch is taken out of `settings`."""
    started_as = stored.get("method")
    if isinstance(method, str):
        check_choice("method", method, [*METHODS, "expert"])
    if method == "expert":
        teacher = settings.pop("teacher", "none" if started_as == "self-taught" else "ram")
        check_choice("teacher", "none" if teacher is None else teacher, ("ram", "none"))
        method = method if teacher == "ram" else "self-taught"
    elif method == "impala" and settings.pop("online", started_as == "online impala"):
        method = "online impala"
    elif method == "impala" and (odd := [name for name in _ACTOR_OPTIONS if name in settings]):
        raise UsageError(f"--{odd[0]} needs --online: an offline run has no actors.")
    name = getattr(method, "__name__", method)
    if record and started_as not in (None, name, f"offline {name}"):
        raise UsageError(
            f"The run in {out} was started with method={started_as!r}. Resume it as it was "
            "started, or train again in a new folder."
        )
    return method


def _refuse_data(arguments: Mapping[str, Any]) -> None:
    """Refuse what only a method that reads a dataset can use."""
    if arguments.get("tuned"):
        raise UsageError("Only offline methods on a task have tuned settings. Drop `tuned`.")
    for name in ("DATA", "--config", "--task", "network", "games", "spread"):
        if arguments.get(name) is not None and arguments[name] is not False:
            raise UsageError(f"This run plays its own games, with our network: drop {name}.")


def _start(setup: Setup, out: Path, stored: Mapping[str, Any], ranks: Ranks) -> Checkpoint | None:
    """The model that `init` names. A resumed run needs it only until it has one of its own."""
    if setup.init is not None:
        return Checkpoint.read(weights_path(setup.init))
    if not stored.get("init"):
        return None
    if not ranks.first_does(lambda: all((out / f).exists() for f in (MODEL_FILE, STATE_FILE))):
        raise UsageError(
            f"The run in {out} has no checkpoint yet, so it needs the weights that it starts from. "
            "Give the same `init` again."
        )
    return ranks.first_does(partial(Checkpoint.read, out / MODEL_FILE))


def _open_games(
    setup: Setup, source: Data, config: str | None, task: str | None
) -> tuple[Games, Games | None]:
    """The games to train on and to validate on, with the columns that the method needs."""
    method, name = setup.method, setup.name
    assert method.CONFIG is not None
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
    given.pop("tuned", None)
    settings = ExpertSettings.restored(stored, **unaliased(given)).for_device(device)
    identity = Identity({"method": "expert", **settings.record()})
    with Run.start(out, identity, resume, device=device, **facts) as run, running_on(device):
        return run.finish(train_expert(settings, run, device))
