"""Setting a method up to train: choosing its settings, and making its data and its network."""

import json
from collections.abc import Mapping
from inspect import isabstract
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn

from pong_mcts.agents.policy import TEMPERATURE
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import UsageError
from pong_mcts.game.log import Plan
from pong_mcts.game.play import Player, blocks_for, draw_starts
from pong_mcts.nets.checkpoint import MODEL_FILE, Checkpoint, weights_path
from pong_mcts.nets.modules import scratch_copy, unwrapped
from pong_mcts.nets.optimiser import Muon
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.spec import ASSETS
from pong_mcts.train.data import TrainingData
from pong_mcts.train.loop import MONITORING_OPTIONS, Evaluator, Monitoring, train
from pong_mcts.train.method import Method, RunLog, Training
from pong_mcts.train.methods import builtin_name, find_method
from pong_mcts.train.model import (
    agent_of,
    check_before_training,
    new_network,
    new_optimiser,
    played_part,
    warm_start,
    write_model,
)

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
        raise UsageError(
            "Only offline methods are tuned, for one task at a time, so `tuned` needs a `task`."
        )
    find_task(task)
    entries = json.loads(TABLE.read_bytes()).get(name, {})
    if task not in entries:
        others = f"only for {', '.join(entries)}" if entries else "for no other task either"
        raise UsageError(
            f"{name} has no tuned settings for the task {task}; it has them {others}. {_WAY_OUT}"
        )
    return entries[task]


class Trainer:
    """A method that is ready to train. Making one writes nothing, so a mistake leaves no folder.

    Args:
        games: Those to train on and those to validate on; `None` for a method that plays.
        own: The user's network.
        start: The model to start from.
        stored: The settings of the run that is resumed. They are not adapted a second time.

    Attributes:
        method: With the settings that depend on `games` and `start` filled in.
    """

    def __init__(
        self,
        method: Method,
        games: tuple[Games, Games | None] | None,
        ranks: Ranks,
        device: torch.device,
        *,
        own: nn.Module | None,
        start: Checkpoint | None,
        stored: Mapping[str, Any],
    ) -> None:
        self._own, self._ranks, self._device, self.data = own, ranks, device, None
        kept = {k: value for k, value in method if k in stored and k not in method.model_fields_set}
        if start is not None:
            method = type(method).starting_from(method, start).model_copy(update=kept)
        if games is not None:
            cropped = method.CROPPED and own is None
            self.data = TrainingData(method, *games, ranks, device, kept=kept, cropped=cropped)
            method = self.data.method

        self.method, self.network = method, new_network(method, own)
        if own is not None and not own.training:  # Otherwise its parts keep the modes they have.
            own.train()
        check_before_training(method, self.network)
        if self.data is not None:
            method.calibrate(self.network, ranks.gather(next(iter(self.data.loader))))
        if start is not None and warm_start(method, self.network, start) == "policy":
            say(f"Only the policy is taken from {start.path}. Any other part starts at random.")
        _note_temperature(method, self.network)
        self.optimiser = new_optimiser(method, self.network.to(device))

    def record(self) -> dict[str, Any]:
        """The method's settings, and what else here decides the weights."""
        own = None if self._own is None else type(unwrapped(self._own)).__qualname__
        record = self.method.record() | {"network": own}
        if not isinstance(self.optimiser, Muon):
            record["optimiser_class"] = type(self.optimiser).__qualname__
        if self.data is not None:
            record["data"] = self.data.loader.state_dict()["data"]
        return record

    def train(self, run: RunLog, title: str, monitoring: Monitoring) -> dict[str, Any]:
        """Train to the end of `run`, and return its results."""
        method, network, data = self.method, self.network, self.data

        def save(folder: Path) -> None:
            write_model(folder / MODEL_FILE, method, network, self._own)

        def play(step: int) -> dict[str, float]:
            return {"mean_return": mean_return(method, network, monitoring)}

        def validate(step: int) -> dict[str, float]:
            losses = {} if data is None else data.validation_losses(network, step)
            return {f"validation_{name}": loss for name, loss in losses.items()}

        evaluators: list[Evaluator] = [play, validate]
        loader = None if data is None else data.loader
        training = Training(network, self.optimiser, run, self._ranks, self._device, loader)
        train(method, training, title, save, monitoring, evaluators)
        return training.results | ({} if data is None else data.results(network))


def mean_return(method: Method, network: nn.Module, monitoring: Monitoring) -> float:
    """On sticky games that are the same each time, and that the benchmark never plays."""
    starts = draw_starts(monitoring.eval_episodes, "sticky", 0, "validate")
    plans = [Plan(i, start) for i, start in enumerate(starts)]
    with scratch_copy(network) as copy:
        agent = agent_of(method, copy)
        blocks = blocks_for(agent, plans, 32 if agent.batched else 1)
        play = Player(agent, monitoring.eval_max_steps)
        return fmean(log.score for block in blocks for log in play(block))


def _note_temperature(method: Method, network: nn.Module) -> None:
    """Sampling a Q-network's values as if they were logits would give a near-random player."""
    if method.SAMPLES or method.temperature is not None:
        return
    with scratch_copy(network) as copy:
        player = played_part(method, copy)
    if player is not None and isinstance(unwrapped(player), PolicyNetwork):
        say(
            f"{type(method).__name__} will play by sampling its outputs at temperature "
            f"{TEMPERATURE}. If they are action values, set `temperature` to 0."
        )
