"""Safetensors files with a versioned JSON header and a checksum. Nothing is ever unpickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from pong_mcts.errors import CheckpointError, check_format_version, summary
from pong_mcts.migrations import tensor_names
from pong_mcts.runtime.files import write_atomically
from pong_mcts.spec import FORMAT_VERSIONS

MAX_WEIGHT_BYTES = 2**30
_MAX_FILE_BYTES = 5 * MAX_WEIGHT_BYTES  # A training state also holds the optimiser's moments.
_MAX_OBJECT_BYTES = 2**24
_HEADER_KEY = "pong_mcts"
_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}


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
