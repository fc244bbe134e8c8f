"""Files of tensors, and the model file: weights, and the method and settings that they fit.

All are safetensors files with a versioned JSON header and a checksum. Nothing is ever unpickled,
and no file names code to import.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from pong_mcts.errors import CheckpointError, check_format_version, summary
from pong_mcts.kernels.fast_paths import layer_types
from pong_mcts.migrations import model_header, tensor_names
from pong_mcts.nets.modules import load_state, state_of, unwrapped
from pong_mcts.nets.policy import CustomPolicy, Policy, PolicyConfig
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.files import write_atomically
from pong_mcts.runtime.torch_state import keeping_random_state
from pong_mcts.spec import FORMAT_VERSIONS, MODEL_FILE

ATTRIBUTES = ".attributes"  # In a state, a method's own. No weight's name begins with a dot.
MAX_WEIGHT_BYTES = 2**30
_MAX_FILE_BYTES = 5 * MAX_WEIGHT_BYTES  # A training state also holds the optimiser's moments.
_MAX_OBJECT_BYTES = 2**24
_HEADER_KEY = "pong_mcts"
_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}

Weights = dict[str, np.ndarray]

_ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "policy": (Policy, PolicyConfig),
    "world model": (WorldModel, WorldModelConfig),
}
PLAIN_PLAYERS = (*_ARCHITECTURES, "custom", "module")  # Those that `Checkpoint.model` makes.


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _encode(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON. The tensors in it move to `tensors`, under names that begin with `name`."""
    if isinstance(value, np.ndarray | np.generic):
        _encode(torch.from_numpy(np.array(value)), name, tensors)
        return {"array": name}
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    for kind, container in _CONTAINERS.items():
        if isinstance(value, container):
            items = value.items() if kind == "dict" else value
            return {kind: [_encode(item, f"{name}#{i}", tensors) for i, item in enumerate(items)]}
    found = value.layout if isinstance(value, torch.Tensor) else type(value).__name__
    raise TypeError(f"{name.partition('#')[0]!r} holds a {found}")


def _decode(value: Any, tensors: dict[str, Any]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_decode(item, tensors) for item in content)
    return tensors.pop(content) if kind == "tensor" else tensors.pop(content).numpy()[()]


def serialise(state: Mapping[str, Any], header: Mapping[str, Any]) -> bytes:
    """A state dict as a file's bytes. What is not a tensor goes into the header, as JSON."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        encoded = {name: _encode(value, name, tensors) for name, value in state.items()}
        objects = {name: value for name, value in encoded.items() if value != {"tensor": name}}
        stamp = {"format_version": FORMAT_VERSIONS["checkpoint"], "sha256": _checksum(tensors)}
        text = json.dumps({**stamp, **header, **({"objects": objects} if objects else {})})
        if len(text) > _MAX_OBJECT_BYTES:
            raise ValueError("more than 16 MiB of the state is not in tensors")
        return save(tensors, {_HEADER_KEY: text})
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"This state cannot be saved ({summary(error)}). A checkpoint holds dense tensors, "
            "arrays, numbers and text, and lists and dicts of those. It never holds a pickle."
        ) from None


def write_tensors(path: Path, state: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    write_atomically(path, serialise(state, header))


def read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict and the header of a file from `write_tensors`."""
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise CheckpointError(f"{path} is larger than the 5 GiB limit for a checkpoint.")
    try:
        with safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY)
            # Copies: Windows cannot replace a file while tensors are mapped from it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(text or "null")
    except (RecursionError, SafetensorError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged or is not a safetensors checkpoint ({error}). "
            "Copy it again, or train again."
        ) from None
    if not isinstance(header, dict):
        raise CheckpointError(
            f"{path} does not describe its architecture: `pong-mcts train` did not write it."
        )
    check_format_version("checkpoint", header.get("format_version"), path, CheckpointError)
    if header.get("sha256") != _checksum(tensors):
        raise CheckpointError(
            f"{path} is damaged: its weights do not match their checksum. "
            "Copy it again, or train again."
        )
    try:
        objects = {name: _decode(v, tensors) for name, v in header.pop("objects", {}).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} has a damaged header ({summary(error)}).") from None
    return tensor_names(tensors | objects, header), header


def weights_of(module: nn.Module) -> Weights:
    """A state dict of NumPy arrays, to send to another process."""
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


class Checkpoint(BaseModel):
    """A model file's contents.

    Attributes:
        method: The name of one of our methods if `is_builtin`, or else of a user's class. It is
            `None` for a network that was saved by itself.
        network: The class of the module that was passed to `fit`, if any.
        is_whole: Whether `state` is that of the method's whole network, and not only its player's.
        architecture: What rebuilds the player without the method, if anything does. The bundled
            agents have no method, and a user's method may train a network of ours. It is `policy`,
            `world model`, `custom` for a user's module in a `CustomPolicy`, `module` for one by
            itself, or the name of one of our methods.
        config: The architecture's settings. For `custom`, the module's class is its `network`.
        attributes: What the method itself had learned, in attributes that are no settings.
    """

    model_config = ConfigDict(frozen=True)

    path: Path = Field(exclude=True)
    state: dict[str, Any] = Field(exclude=True, repr=False)
    attributes: dict[str, Any] = Field({}, exclude=True, repr=False)
    method: str | None = None
    is_builtin: bool = False
    settings: dict[str, Any] = {}
    network: str | None = None
    is_whole: bool = False
    architecture: str | None = None
    config: dict[str, Any] = {}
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
            attributes = state.pop(ATTRIBUTES, {})
            return cls(**header | {"path": path, "state": state, "attributes": attributes})
        except (KeyError, TypeError, ValidationError) as error:
            raise CheckpointError(f"{path} has a damaged header ({summary(error)}).") from None

    def write(self) -> None:
        state = self.state | ({ATTRIBUTES: self.attributes} if self.attributes else {})
        write_tensors(self.path, state, {"kind": "model", **self.model_dump()})

    def model(self, own: nn.Module | None = None) -> Any:
        """The network that plays, in eval mode. Ours come on the CPU.

        Args:
            own: If a user's network was trained, one like it. It is given the weights.
        """
        if self.architecture not in PLAIN_PLAYERS:
            raise CheckpointError(f"{self.path} holds neither a plain policy nor a world model.")
        self.check_network(own, needed=self.architecture not in _ARCHITECTURES)
        if own is not None:
            return self.load_into(CustomPolicy(own) if self.architecture == "custom" else own)
        network, config = _ARCHITECTURES[self.architecture]
        try:
            with keeping_random_state():
                model = network(config(**self.config))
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
        is_ours = (self.is_builtin or self.architecture) and self._own_class is None
        if is_ours and not all(weight.isfinite().all() for weight in model.parameters()):
            raise CheckpointError(f"{self.path} is damaged: some weights are not finite.")
        if self.temperature is not None:
            unwrapped(model).temperature = self.temperature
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
        return self.network or self.config.get("network")

    def _misfit(self, error: Exception) -> CheckpointError:
        reason = " ".join(str(error).split())[:300]
        return CheckpointError(f"{self.path} does not fit its network: {reason}")


def class_name(own: nn.Module | None) -> str | None:
    return None if own is None else type(unwrapped(own)).__qualname__


def checkpoint_of(path: Path, model: nn.Module, **changes: Any) -> Checkpoint:
    """A network that plays, as the file `path` would hold it, with `changes` to its config."""
    inner: Any = unwrapped(model)
    architecture, network = vars(type(inner)).get("METHOD"), class_name(getattr(inner, "own", None))
    for name, (kind, _) in _ARCHITECTURES.items():
        with keeping_random_state():  # One whose layers were replaced no longer fits its config.
            if type(inner) is kind and layer_types(inner) == layer_types(kind(inner.config)):
                architecture = name
    if isinstance(inner, CustomPolicy):
        facts: dict[str, Any] = {"architecture": "custom", "config": {"network": network}}
    else:
        config = asdict(inner.config) | changes if architecture else {}
        facts = {"architecture": architecture, "config": config, "network": network}
    temperature = getattr(inner, "temperature", None)
    return Checkpoint(path=path, state=state_of(model), temperature=temperature, **facts)


def save_model(path: Path, model: nn.Module) -> None:
    checkpoint_of(path, model).write()


def load_model(path: Path) -> Any:
    return Checkpoint.read(path).model()
