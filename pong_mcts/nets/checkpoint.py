"""A model's checkpoint: its weights, and a header that says how to make the network again.

The shared architectures, `Policy` and `WorldModel`, describe themselves by their configs. Any other
network is made again by its method or handed in by the user. A file never names code to import.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pong_mcts.errors import CheckpointError, summary
from pong_mcts.kernels.fast_paths import layer_types
from pong_mcts.nets.custom import CustomPolicy
from pong_mcts.nets.modules import load_state, state_of, unwrapped
from pong_mcts.nets.policy import Policy, PolicyConfig, PolicyNetwork
from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.seeding import keeping_random_state

MODEL_FILE = "model.safetensors"

Weights = dict[str, np.ndarray]

CUSTOM, BY_METHOD = "custom policy", "method's network"
_SHARED: dict[str, tuple[Any, Any]] = {
    "policy": (Policy, PolicyConfig),
    "world model": (WorldModel, WorldModelConfig),
}
# Format 1 described two methods' networks by configs, whose fields are those methods' settings.
_FORMAT_1_METHODS = {"procedure policy": "pc", "decision transformer": "dt"}


def weights_of(module: nn.Module) -> Weights:
    """A state dict of NumPy arrays, to send to another process."""
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


def describe(model: Any, **changes: Any) -> dict[str, Any]:
    """The part of the header that follows from the model, with `changes` to its config."""
    model = unwrapped(model)
    header: dict[str, Any] = {"kind": BY_METHOD}
    if isinstance(model, CustomPolicy):
        header = {"kind": CUSTOM, "own": type(unwrapped(model.own)).__qualname__}
    if method := vars(type(model)).get("METHOD"):  # Its config's fields are that method's settings.
        header |= {"builtin_method": method, "builtin_settings": asdict(model.config)}
        if getattr(model, "own", None) is not None:
            header |= {"own": type(unwrapped(model.own)).__qualname__, "takes_network": True}
    for kind, (network, _) in _SHARED.items():
        with keeping_random_state():
            if type(model) is network and layer_types(model) == layer_types(network(model.config)):
                header = {"kind": kind, "config": asdict(model.config) | changes}
    # Game logs name the bundled agents by the hash of their files, which must come out again. So a
    # world model's header leaves out what format 1 lacked, unless it is in use.
    if header["kind"] == "world model" and not header["config"]["threshold"]:
        del header["config"]["threshold"]
        if not header["config"]["sparse_encoder"]:
            header["format_version"] = 1
            del header["config"]["sparse_encoder"]
            if model.config.search == "puct":
                del header["config"]["search"]
    if isinstance(model, PolicyNetwork) and hasattr(model, "temperature"):
        header["temperature"] = model.temperature
    return header


def save_model(path: Path, model: nn.Module, header: dict[str, Any] | None = None) -> None:
    write_tensors(path, state_of(model), header or describe(model))


@dataclass(frozen=True)
class Checkpoint:
    """A model's file, with its header in the current format."""

    path: Path
    state: dict[str, Any]
    header: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        state, header = read_tensors(path)
        kind = str(header.get("kind"))
        if kind not in (*_SHARED, *_FORMAT_1_METHODS, CUSTOM, BY_METHOD):
            raise CheckpointError(
                f"{path} holds a {kind!r}, not a model. Use a run's {MODEL_FILE}."
            )
        try:
            return cls(path, state, _upgraded(header))
        except (KeyError, TypeError) as error:
            raise CheckpointError(f"{path} has a damaged header ({summary(error)}).") from None

    def load_into(self, model: Any) -> None:
        """Give `model` the weights and the temperature, and put it in eval mode."""
        try:
            load_state(model, self.state)
        except RuntimeError as error:
            raise self._misfit(error) from None
        is_ours = self.header["kind"] in _SHARED or "builtin_settings" in self.header
        if is_ours and "own" not in self.header and not _is_finite(model):
            raise CheckpointError(f"{self.path} is damaged: some weights are not finite.")
        if "temperature" in self.header:
            unwrapped(model).temperature = self.header["temperature"]
        model.eval()

    def model(self, own: nn.Module | None = None) -> Any:
        """The network in eval mode, if it needs no method. Ours come on the CPU.

        Args:
            own: If a user's network was trained, one like it. It is given the weights.
        """
        path, header, model = self.path, self.header, own
        if header["kind"] == BY_METHOD:
            raise CheckpointError(f"{path} holds neither a plain policy nor a world model.")
        if header["kind"] == CUSTOM:
            if own is None:
                raise self.needs_code()
            model = CustomPolicy(own)
        elif own is not None:
            raise CheckpointError(f"{path} describes its own network. Leave out `network`.")
        else:
            network, config = _SHARED[header["kind"]]
            try:
                with keeping_random_state():
                    model = network(config(**header["config"]))
            except (KeyError, TypeError, ValueError) as error:
                raise self._misfit(error) from None
        assert model is not None
        self.load_into(model)
        return model

    def needs_code(self) -> CheckpointError:
        """The error that says which of the user's classes this checkpoint needs."""
        method, arguments, flag = self.header.get("method"), [], ""
        if method:
            arguments, flag = [f"method={method}"], f", or `--method FILE.py:{method}`"
        if self.header.get("takes_network") or not method:
            arguments.append(f"network={self.header.get('own')}(...)")
            flag = ", in Python"
        return CheckpointError(
            f"{self.path} holds the weights of a network of your own, and not its code. "
            f"Use `load_agent(..., {', '.join(arguments)})`{flag}."
        )

    def _misfit(self, error: Exception) -> CheckpointError:
        reason = " ".join(str(error).split())[:300]
        return CheckpointError(f"{self.path} does not fit its network: {reason}")


def _is_finite(model: nn.Module) -> bool:
    return all(weight.isfinite().all() for weight in model.parameters())


def _upgraded(header: dict[str, Any]) -> dict[str, Any]:
    if header.pop("plays_sparsely", False) and "config" in header:
        header["config"]["sparse_encoder"] = True
    if method := _FORMAT_1_METHODS.get(header["kind"]):
        header |= {"kind": BY_METHOD, "builtin_method": method, "takes_network": "own" in header}
        header["builtin_settings"] = {"sparse_encoder": False, **header["config"]}
    return header


def load_model(path: Path, own: nn.Module | None = None) -> Any:
    return Checkpoint.read(path).model(own)
