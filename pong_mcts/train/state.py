"""A run's resumable state: weights, optimiser and step, in one safetensors file."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pong_mcts.errors import CheckpointError
from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.runtime.ranks import ALONE, Ranks


def save_state(path: Path, model: nn.Module, optimiser: Optimizer, step: int) -> None:
    tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
    for index, slots in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{name}": value for name, value in slots.items()}
    write_tensors(path, tensors, {"kind": "training state", "step": step})


def restore_state(path: Path, model: nn.Module, optimiser: Optimizer, ranks: Ranks = ALONE) -> int:
    """Load `path` if it exists, and return the number of steps that it had taken."""
    stored = ranks.first_does(lambda: read_tensors(path) if path.exists() else None)
    if stored is None:
        return 0
    tensors, header = stored
    weights = {}
    slots: dict[str, Any] = optimiser.state_dict() | {"state": {}}
    try:
        for key, value in tensors.items():
            owner, name = key.split(".", 1)
            if owner == "model":
                weights[name] = value
            else:
                index, name = name.split(".")
                slots["state"].setdefault(int(index), {})[name] = value
        model.load_state_dict(weights)
        optimiser.load_state_dict(slots)
        return int(header["step"])
    except (KeyError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{path} is not the state of this run: {error}") from None
