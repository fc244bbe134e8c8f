"""Checkpoints that describe their own architecture."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pong_mcts.errors import CheckpointError
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.nets.procedure import ProcedureConfig, ProcedurePolicy
from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig

MODEL_FILE = "model.safetensors"

Model = Policy | ProcedurePolicy | WorldModel
Weights = dict[str, np.ndarray]

_KINDS: dict[str, tuple[Any, Any]] = {
    "policy": (Policy, PolicyConfig),
    "procedure policy": (ProcedurePolicy, ProcedureConfig),
    "world model": (WorldModel, WorldModelConfig),
}


def weights_of(module: torch.nn.Module) -> Weights:
    """A state dict that can cross a pipe."""
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights(module: torch.nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


def save_model(path: Path, model: Model) -> None:
    (kind,) = (name for name, (network, _) in _KINDS.items() if isinstance(model, network))
    write_tensors(path, model.state_dict(), {"kind": kind, "config": asdict(model.config)})


def load_model(path: Path) -> Model:
    """The network in `path`, on the CPU and in eval mode."""
    tensors, header = read_tensors(path)
    kind = str(header.get("kind"))
    if kind not in _KINDS:
        raise CheckpointError(f"{path} holds a {kind!r}, not a model. Use a run's {MODEL_FILE}.")
    network, config = _KINDS[kind]
    try:
        # Loading must not draw from the caller's random stream.
        with torch.random.fork_rng(devices=[]):
            model: Model = network(config(**header["config"]))
        model.load_state_dict(tensors)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(f"{path} does not fit its own architecture: {reason}") from None
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CheckpointError(f"{path} is damaged: some weights are not finite.")
    return model.eval()
