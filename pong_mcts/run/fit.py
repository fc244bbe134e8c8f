"""`fit`: from its arguments to a method's settings, and from those to a finished run."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.nets.checkpoint import Checkpoint, class_name
from pong_mcts.nets.modules import device_of, pick_device, running_on
from pong_mcts.nets.optimiser import Muon
from pong_mcts.run.code import Code, code_of
from pong_mcts.run.run import Identity, Run, started_otherwise
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.hub import weights_path
from pong_mcts.runtime.ranks import Ranks, join_ranks
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.spec import ASSETS, MODEL_FILE, STATE_FILE
from pong_mcts.train.attributes import saved_attributes
from pong_mcts.train.data import Data, Splits, TrainingData, open_splits, reading_only
from pong_mcts.train.loop import MONITORING_OPTIONS, Monitoring, train
from pong_mcts.train.method import HOOKS, SHARED_NAMES, Method, Training, check_hooks, returned
from pong_mcts.train.methods import METHODS, builtin_name, find_method, names_of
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
            `bcq`, `dt`, `muzero`, `dyna`, online IMPALA and the expert train only our networks.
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
    of play, and calls `callback` after each round of play. Evaluations and callbacks do not affect
    the weights. On a task, the results also have the losses on its validation games.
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
    out, settings = out.expanduser(), _without_unset(settings)
    if device is None:
        device = str(device_of(network) if isinstance(network, nn.Module) else "cpu")
    ranks = join_ranks(where := pick_device(device))
    Run.check_folder(out, resume, ranks)
    record = ranks.first_does(lambda: run.record if (run := Run.find(out)) else {})
    stored = record.get("settings", stored or {})
    fitting = _Fitting(out, resume, where, ranks, network, stored, is_one_of_many, facts)

    kind = _variant(kind, settings, stored.get("method"), out if record else None)
    for_data = {"DATA": source, "--config": config, "--task": task, "network": network} | settings
    if kind == "expert":
        _refuse_data(for_data)
        return fitting.train_expert(settings)

    task = stored.get("task") if task is None else task
    # A run that began without the tuned settings cannot take them up halfway.
    tuned_first = bool(record) and "tuned" not in str(record.get("label")).split()
    setup = Setup.of(kind, settings, task, stored, tuned_first)
    if task is not None:
        facts["label"] = setup.label + f" network={class_name(network)}" * (network is not None)
    if setup.method.CONFIG is None:
        _refuse_data(for_data)
    if network is not None and not setup.method.TAKES_NETWORK:
        raise UsageError(
            f"The method {setup.name} has a network of its own kind. Leave out `network`."
        )
    code = code or code_of(type(setup.method), network, setup.method.record())
    start, splits = fitting.start(setup), None
    if setup.method.CONFIG is not None:
        if is_one_of_many and task is not None and isinstance(source, list):
            raise UsageError("A benchmark trains on a task's games alone. Give one source or none.")
        splits = open_splits(setup.method, setup.name, source, config, task, record)
    return fitting.train(setup, code, start, splits)


def _variant(method: Any, settings: dict[str, Any], started_as: Any, resumed: Path | None) -> Any:
    """The method that a name and its switch select. The switch is taken out of `settings`."""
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
    names = names_of(method) if isinstance(method, type) else [method]
    if resumed and started_as and started_as.removeprefix("offline ") not in names:
        raise started_otherwise(resumed, f"method={started_as!r}")
    return method


def _refuse_data(arguments: Mapping[str, Any]) -> None:
    """Refuse what only a method that reads a dataset can use."""
    if arguments.get("tuned"):
        raise UsageError("Only offline methods on a task have tuned settings. Drop `tuned`.")
    for name in ("DATA", "--config", "--task", "network", "games", "spread"):
        if arguments.get(name) is not None and arguments[name] is not False:
            raise UsageError(f"This run plays its own games, with our network: drop {name}.")


@dataclass
class _Fitting:
    """Makes a run, once `train_run` has resolved the arguments that it shares with this class.

    Attributes:
        own: The network that was passed to `fit`, if any.
    """

    out: Path
    resume: bool
    device: torch.device
    ranks: Ranks
    own: nn.Module | None
    stored: Mapping[str, Any]
    is_one_of_many: bool
    facts: dict[str, Any]

    def start(self, setup: Setup) -> Checkpoint | None:
        """The model that `init` names. A resumed run needs it only until it has one of its own."""
        if setup.init is not None:
            return Checkpoint.read(weights_path(setup.init))
        if not self.stored.get("init"):
            return None
        model, state = self.out / MODEL_FILE, self.out / STATE_FILE
        if not self.ranks.first_does(lambda: model.exists() and state.exists()):
            raise UsageError(
                f"The run in {self.out} has no checkpoint yet, so it needs the weights that it "
                "starts from. Give the same `init` again."
            )
        return self.ranks.first_does(partial(Checkpoint.read, model))

    def train(
        self, setup: Setup, code: Code, start: Checkpoint | None, splits: Splits | None
    ) -> dict[str, Any]:
        """Train a method, from `start` and on `splits` if there are any, and return the results."""
        method, data = self._adapted(setup.method, start, splits)
        network, optimiser = self._network_and_optimiser(method, start, data)
        is_reused = self.own is not None or reuses_weights(method, optimiser)
        if is_reused and self.is_one_of_many:
            raise UsageError(
                f"`{setup.name}.network` gives the same weights each time, so every run would go "
                "on training them. Make the modules inside it, or return a `deepcopy` of them."
            )

        settings = {"method": setup.name, **method.record(), "network": class_name(self.own)}
        settings["init"] = setup.start or self.stored.get("init")
        if not isinstance(optimiser, Muon):
            settings["optimiser_class"] = type(optimiser).__qualname__
        if data is not None:
            settings |= data.of_task | {"data": data.loader.state_dict()["data"]}
            self.facts |= {"config": data.config, "has_data": data.loader.has_data}
        asked, given = setup.method.record(), setup.method.model_fields_set
        if unadapted := {k: v for k, v in asked.items() if k in given and settings.get(k) != v}:
            self.facts["unadapted"] = unadapted

        with self._running(Identity(settings, code)) as run:
            loader = data.loader if data else None
            training = Training(network, optimiser, run, self.ranks, self.device, loader)
            save = partial(write_model, method=method, network=network, own=self.own)
            check = partial(check_loading, method, network, self.own)
            with _keeping_start(training, method) if is_reused else nullcontext():
                train(method, training, setup.name, save, setup.monitoring, data, check)
            results = training.results | (data.results(network) if data else {})
            return run.finish(results | {"evaluations": run.evaluations()})

    def train_expert(self, given: dict[str, Any]) -> dict[str, Any]:
        """Train the expert with a teacher, whose run is four methods in a row."""
        from pong_mcts.train.expert import ExpertSettings, train_expert

        if self.ranks.size > 1:
            raise UsageError("The expert trains in one process. Start it without `torchrun`.")
        if odd := [name for name in MONITORING_OPTIONS if name in given]:
            raise UsageError(f"The expert trains in four stages, with a curve each. Drop {odd[0]}.")
        given.pop("tuned", None)
        settings = ExpertSettings.restored(self.stored, **unaliased(given)).for_device(self.device)
        with self._running(Identity({"method": "expert", **settings.record()})) as run:
            return run.finish(train_expert(settings, run, self.device))

    def _adapted(
        self, method: Method, start: Checkpoint | None, splits: Splits | None
    ) -> tuple[Method, TrainingData | None]:
        """`method`, adapted to `start` and to its data. Stored settings are not adapted again."""
        kept = {k: v for k, v in method if k in self.stored and k not in method.model_fields_set}
        if start:
            method = returned(method, "starting_from", Method, start).model_copy(update=kept)
        if splits is None:
            return method, None
        with seeded(method.seed):
            is_own = self.own is not None
            data = TrainingData(method, splits, self.ranks, self.device, kept=kept, is_own=is_own)
        return data.method, data

    def _network_and_optimiser(
        self, method: Method, start: Checkpoint | None, data: TrainingData | None
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        """Both as the run begins with them, once they have passed every check."""
        with seeded(method.seed, self.device):
            with reading_only(data):
                network = new_network(method, self.own)
                if self.own is not None and not self.own.training:  # Or its parts keep their modes.
                    self.own.train()
                check_before_training(method, network, self.own)
                if data is not None:
                    method.calibrate(network, self.ranks.gather(next(iter(data.loader))))
            if start:
                warm_start(method, network, start)
            check_loading(method, network, self.own)
            optimiser = new_optimiser(method, network.to(self.device))
        if data is not None:
            data.check(network)
        return network, optimiser

    @contextmanager
    def _running(self, identity: Identity) -> Iterator[Run]:
        place = self.out, identity, self.resume, self.ranks
        with Run.start(*place, device=self.device, **self.facts) as run, running_on(self.device):
            yield run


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
