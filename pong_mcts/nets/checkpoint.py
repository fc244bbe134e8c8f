"""Checkpoints that describe their own architecture."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pong_mcts.errors import CheckpointError
from pong_mcts.nets.custom import CustomPolicy
from pong_mcts.nets.frames import skip_background
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.nets.procedure import ProcedureConfig, ProcedurePolicy
from pong_mcts.nets.tensor_file import read_tensors, write_tensors
from pong_mcts.nets.transformer import DecisionTransformer, TransformerConfig
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig

MODEL_FILE = "model.safetensors"

PolicyNetwork = Policy | ProcedurePolicy | CustomPolicy
Model = PolicyNetwork | WorldModel | DecisionTransformer
Weights = dict[str, np.ndarray]

_CUSTOM = "custom policy"
_KINDS: dict[str, tuple[Any, Any]] = {
    "policy": (Policy, PolicyConfig),
    "procedure policy": (ProcedurePolicy, ProcedureConfig),
    "world model": (WorldModel, WorldModelConfig),
    "decision transformer": (DecisionTransformer, TransformerConfig),
}


def weights_of(module: torch.nn.Module) -> Weights:
    """A state dict that can cross a pipe."""
    return {name: value.cpu().numpy() for name, value in module.state_dict().items()}


def load_weights(module: torch.nn.Module, weights: Weights) -> None:
    module.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})


def save_model(path: Path, model: Model) -> None:
    """Of a user's network it keeps the weights and the class's name, never the code."""
    header: dict[str, Any] = {"kind": _CUSTOM}
    for kind, (network, _) in _KINDS.items():
        if isinstance(model, network):
            header = {"kind": kind, "config": asdict(model.config)}
    if isinstance(model, WorldModel) and model.config.search == "puct":
        del header["config"]["search"]  # So that the expert is saved as the bytes that logs name.
    if (own := getattr(model, "own", None)) is not None:
        header["own"] = type(own).__qualname__
    if hasattr(model, "temperature"):  # What its method has it play at.
        header["temperature"] = model.temperature
    if getattr(model, "plays_sparsely", False):
        header["plays_sparsely"] = True
    write_tensors(path, model.state_dict(), header)


def _blank_model(kind: str, header: dict[str, Any], own: torch.nn.Module | None) -> Model:
    if own is None:
        network, config = _KINDS[kind]
        return network(config(**header["config"]))
    if kind == _CUSTOM:
        return CustomPolicy(own)
    return ProcedurePolicy(ProcedureConfig(**header["config"]), own)


def load_model(path: Path, own: torch.nn.Module | None = None) -> Model:
    """The network in `path`, in eval mode. Ours come on the CPU.

    Args:
        own: If a user's network was trained, one like it. It is given the weights.
    """
    tensors, header = read_tensors(path)
    kind = str(header.get("kind"))
    if kind not in (*_KINDS, _CUSTOM):
        raise CheckpointError(f"{path} holds a {kind!r}, not a model. Use a run's {MODEL_FILE}.")
    if own is None and "own" in header:
        raise CheckpointError(
            f"{path} holds the weights of a network of your own, and not its code. In Python, "
            f"use `load_agent(..., network={header['own']}(...))`."
        )
    if own is not None and "own" not in header:
        raise CheckpointError(f"{path} describes its own network. Leave out `network`.")
    try:
        # Loading must not draw from the caller's random stream.
        with torch.random.fork_rng(devices=[]):
            model = _blank_model(kind, header, own)
        model.load_state_dict(tensors)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(f"{path} does not fit its network: {reason}") from None
    checked = tensors.values() if own is None else model.parameters()  # A mask may hold -inf.
    if not all(tensor.isfinite().all() for tensor in checked):
        raise CheckpointError(f"{path} is damaged: some weights are not finite.")
    if "temperature" in header:
        model.temperature = header["temperature"]
    if header.get("plays_sparsely"):
        skip_background(model).plays_sparsely = True  # type: ignore[assignment]
    return model.eval()
