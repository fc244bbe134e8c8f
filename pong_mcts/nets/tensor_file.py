"""Safetensors files with a versioned JSON header and a checksum. Nothing is ever unpickled."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from pong_mcts.errors import CheckpointError, check_format_version
from pong_mcts.runtime.files import write_atomically
from pong_mcts.spec import FORMAT_VERSIONS

MAX_BYTES = 2**30
_HEADER_KEY = "pong_mcts"


def _checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], header: Mapping[str, Any]
) -> None:
    plain = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }
    stamp = {"format_version": FORMAT_VERSIONS["checkpoint"], "sha256": _checksum(plain)}
    write_atomically(path, save(plain, {_HEADER_KEY: json.dumps({**stamp, **header})}))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors and the header of a file from `write_tensors`."""
    if not path.is_file():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{path} is larger than the 1 GiB limit for a checkpoint.")
    try:
        with safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = json.loads(text or "null")
    except (SafetensorError, ValueError) as error:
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
    return tensors, header
