"""Setting a method up to train: its data, its network and its optimiser, all checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pong_mcts.agents.policy import TEMPERATURE
from pong_mcts.dataset.games import Games
from pong_mcts.nets.checkpoint import MODEL_FILE, Checkpoint
from pong_mcts.nets.modules import scratch_copy, unwrapped
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.train.data import TrainingData
from pong_mcts.train.loop import train
from pong_mcts.train.method import Method, RunLog, Training
from pong_mcts.train.model import (
    check_before_training,
    new_network,
    new_optimiser,
    played_part,
    warm_start,
    write_model,
)
from pong_mcts.train.monitor import Evaluator, Monitoring
from pong_mcts.train.optimiser import Muon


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
            return {"mean_return": monitoring.mean_return(method, network)}

        def validate(step: int) -> dict[str, float]:
            losses = {} if data is None else data.validation_losses(network, step)
            return {f"validation_{name}": loss for name, loss in losses.items()}

        evaluators: list[Evaluator] = [play, validate]
        loader = None if data is None else data.loader
        training = Training(network, self.optimiser, run, self._ranks, self._device, loader)
        train(method, training, title, save, monitoring, evaluators)
        return training.results | ({} if data is None else data.results(network))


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
