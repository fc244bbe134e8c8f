"""A run's resumable state: weights, optimiser and step, in one safetensors file."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pong_mcts.errors import CheckpointError
from pong_mcts.migrations import training_state
from pong_mcts.nets.modules import load_state, state_of
from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.runtime.ranks import Ranks

STATE_FILE = "state.safetensors"
_GROUPS = "optimiser_groups"


def save_state(path: Path, model: nn.Module, optimiser: Optimizer, step: int) -> None:
    state = {f"model.{name}": value for name, value in state_of(model).items()}
    stored = optimiser.state_dict()
    for index, slots in stored["state"].items():
        state |= {f"optimiser.{index}.{name}": value for name, value in slots.items()}
    state[_GROUPS] = stored["param_groups"]
    write_tensors(path, state, {"kind": "training state", "step": step})


def network_state(state: dict[str, Any]) -> dict[str, Any]:
    """The network's part of a state file's contents."""
    return {k.removeprefix("model."): value for k, value in state.items() if k.startswith("model.")}


def restore_state(
    path: Path, model: nn.Module, optimiser: Optimizer, ranks: Ranks, settings: dict[str, Any]
) -> int:
    """Load `path` if it exists, and return the steps that the run with `settings` had taken."""
    stored = ranks.first_does(lambda: read_tensors(path) if path.exists() else None)
    if stored is None:
        return 0
    slots: dict[Any, Any] = {}
    try:
        state, header = training_state(*stored, settings, path.name)
        for key, value in state.items():
            if key.startswith("optimiser."):
                _, index, name = key.split(".", 2)
                slots.setdefault(int(index), {})[name] = value
        load_state(model, network_state(state))
        groups = state.get(_GROUPS) or optimiser.state_dict()["param_groups"]
        optimiser.load_state_dict({"state": slots, "param_groups": groups})
        return int(header["step"])
    except (KeyError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{path} is not the state of this run: {error}") from None
