"""A model file: weights, and the method and settings whose `network` they fit.

A file never names code to import. So that it can play without its method's code, it also describes
the network that plays, where that is one of the package's own.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import nn

from pong_mcts.errors import CheckpointError, DataError, UsageError, summary
from pong_mcts.kernels.fast_paths import layer_types
from pong_mcts.migrations import model_header
from pong_mcts.nets.modules import load_state, state_of, unwrapped
from pong_mcts.nets.policy import CustomPolicy, Policy, PolicyConfig
from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.runtime.torch_state import keeping_random_state
from pong_mcts.spec import AGENTS, POLICY_FILES

MODEL_FILE = "model.safetensors"

Weights = dict[str, np.ndarray]

_BUNDLED = AGENTS | POLICY_FILES
_ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "policy": (Policy, PolicyConfig),
    "world model": (WorldModel, WorldModelConfig),
}


def weights_path(source: StrPath, revision: str | None = None) -> Path:
    """The checkpoint that a bundled agent, a run's folder, a file's path or a Hub id stands for."""
    path = _BUNDLED[source] if _is_bundled(source) else Path(source).expanduser()
    if not path.exists() and could_be_hub_id(source) and path.suffix != ".safetensors":
        try:
            return download(str(source), MODEL_FILE, revision, "model")
        except DataError as error:
            raise CheckpointError(f"There is no run or checkpoint at {path}. {error}") from None
    if not path.exists():
        raise CheckpointError(
            f"There is no run or checkpoint at {path}. "
            f"Give a folder from `pong-mcts train`, a Hub id, `random` or one of {[*AGENTS]}."
        )
    if revision is not None:
        raise UsageError(f"{source} is not a Hub id. Leave out `revision`.")
    return path / MODEL_FILE if path.is_dir() else path


def _is_bundled(source: StrPath) -> TypeGuard[str]:
    """A run by the name of a bundled agent comes first, unless the name is `expert`."""
    known = isinstance(source, str) and source in _BUNDLED
    return known and (source == "expert" or not Path(source, MODEL_FILE).is_file())


def weights_of(module: nn.Module) -> Weights:
    """A state dict of NumPy arrays, to send to another process."""
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


class Player(BaseModel):
    """The network that plays.

    Attributes:
        architecture: `policy`, `world model`, `custom` for a user's module, or the name of the
            method whose settings `config` holds.
    """

    architecture: str
    config: dict[str, Any]


class Checkpoint(BaseModel):
    """A model file's contents.

    Attributes:
        method: The name of one of our methods if `is_builtin`, or else of a user's class. It is
            `None` for a network that was saved by itself.
        network: The class of the module that was passed to `fit`, if any.
        is_whole: Whether `state` is that of the method's whole network, and not only its player's.
    """

    model_config = ConfigDict(frozen=True)

    path: Path = Field(exclude=True)
    state: dict[str, Any] = Field(exclude=True, repr=False)
    method: str | None = None
    is_builtin: bool = False
    settings: dict[str, Any] = {}
    network: str | None = None
    is_whole: bool = False
    player: Player | None = None
    temperature: float | None = None

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state, header = read_tensors(path)
        try:
            header = model_header(header)
            if (kind := header.get("kind")) != "model":
                raise CheckpointError(
                    f"{path} holds a {kind!r}, not a model. Use a run's {MODEL_FILE}."
                )
            return cls(**header | {"path": path, "state": state})
        except (KeyError, TypeError, ValidationError) as error:
            raise CheckpointError(f"{path} has a damaged header ({summary(error)}).") from None

    def write(self) -> None:
        write_tensors(self.path, self.state, {"kind": "model", **self.model_dump()})

    @property
    def architecture(self) -> str | None:
        return None if self.player is None else self.player.architecture

    @property
    def needs_method(self) -> bool:
        """Whether only a method's `network` can make what plays. If not, `model` does."""
        return self.architecture not in (*_ARCHITECTURES, "custom")

    def model(self, own: nn.Module | None = None) -> Any:
        """The network that plays, in eval mode. Ours come on the CPU.

        Args:
            own: If a user's network was trained, one like it. It is given the weights.
        """
        if self.player is None or self.needs_method:
            raise CheckpointError(f"{self.path} holds neither a plain policy nor a world model.")
        self.check_network(own, needed=self.architecture == "custom")
        if own is not None:
            return self.load_into(CustomPolicy(own))
        network, config = _ARCHITECTURES[self.player.architecture]
        try:
            with keeping_random_state():
                model = network(config(**self.player.config))
        except (KeyError, TypeError, ValueError) as error:
            raise self._misfit(error) from None
        return self.load_into(model)

    def load_into(self, model: nn.Module) -> nn.Module:
        """`model`, with the weights and the temperature, and in eval mode."""
        try:
            load_state(model, self.state)
        except RuntimeError as error:
            raise self._misfit(error) from None
        # A user's network may have a use for infinite weights, as in a mask.
        is_ours = (self.is_builtin or self.player is not None) and self._own_class is None
        if is_ours and not all(weight.isfinite().all() for weight in model.parameters()):
            raise CheckpointError(f"{self.path} is damaged: some weights are not finite.")
        if self.temperature is not None:
            unwrapped(model).temperature = self.temperature  # type: ignore[assignment]
        return model.eval()

    def check_network(self, own: nn.Module | None, needed: bool) -> None:
        """Refuse a user's network that is missing, or that has no weights in this file."""
        if own is None and needed:
            raise self.needs_code()
        if own is not None and self._own_class is None:
            raise CheckpointError(f"{self.path} describes its own network. Leave out `network`.")

    def needs_code(self) -> CheckpointError:
        """The error that says which of the user's classes this file needs."""
        method, arguments, flag = None if self.is_builtin else self.method, [], ""
        if method:
            arguments, flag = [f"method={method}"], f", or `--method FILE.py:{method}`"
        if self.network or not method:
            arguments.append(f"network={self._own_class}(...)")
            flag = ", in Python"
        return CheckpointError(
            f"{self.path} holds the weights of a network of your own, and not its code. "
            f"Use `load_agent(..., {', '.join(arguments)})`{flag}."
        )

    @property
    def _own_class(self) -> str | None:
        return self.network or (self.player.config.get("network") if self.player else None)

    def _misfit(self, error: Exception) -> CheckpointError:
        reason = " ".join(str(error).split())[:300]
        return CheckpointError(f"{self.path} does not fit its network: {reason}")


def checkpoint_of(path: Path, model: nn.Module, **changes: Any) -> Checkpoint:
    """A network that plays, as the file `path` would hold it, with `changes` to its config."""
    inner: Any = unwrapped(model)
    architecture, network = vars(type(inner)).get("METHOD"), None
    for name, (kind, _) in _ARCHITECTURES.items():
        with keeping_random_state():  # One whose layers were replaced no longer fits its config.
            if type(inner) is kind and layer_types(inner) == layer_types(kind(inner.config)):
                architecture = name
    if (own := getattr(inner, "own", None)) is not None:
        network = type(unwrapped(own)).__qualname__
    player = None
    if isinstance(inner, CustomPolicy):
        player, network = Player(architecture="custom", config={"network": network}), None
    elif architecture is not None:
        player = Player(architecture=architecture, config=asdict(inner.config) | changes)
    temperature = getattr(inner, "temperature", None)
    return Checkpoint(
        path=path, state=state_of(model), network=network, player=player, temperature=temperature
    )


def save_model(path: Path, model: nn.Module, **changes: Any) -> None:
    checkpoint_of(path, model, **changes).write()


def load_model(path: Path, own: nn.Module | None = None) -> Any:
    return Checkpoint.read(path).model(own)
