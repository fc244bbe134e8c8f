"""A method's network: making it, checking it before training, and choosing what a run saves."""

from typing import Any

import torch
from torch import nn

from pong_mcts.agents.load import load_agent
from pong_mcts.errors import UsageError, summary
from pong_mcts.nets.checkpoint import BY_METHOD, describe
from pong_mcts.nets.modules import load_state, scratch_copy, state_of, unwrapped
from pong_mcts.nets.policy import Policy, PolicyNetwork
from pong_mcts.nets.tensor_file import MAX_WEIGHT_BYTES, serialise
from pong_mcts.runtime.seeding import seeded
from pong_mcts.train.impala.settings import ImpalaSettings
from pong_mcts.train.method import Method, overrides, policy_network
from pong_mcts.train.methods import builtin_name
from pong_mcts.train.run import as_json


def new_network(method: Method, own: nn.Module | None) -> nn.Module:
    """The method's network, initialised from its seed."""
    with seeded(method.seed):
        network = method.network(own)
    if not isinstance(network, nn.Module):
        raise UsageError(f"`network` must return a torch.nn.Module, got {type(network).__name__}.")
    return network


def new_optimiser(method: Method, network: nn.Module) -> torch.optim.Optimizer:
    optimiser = type(method).optimiser(method, network)
    if not isinstance(optimiser, torch.optim.Optimizer):
        raise UsageError(
            f"`optimiser` must return one torch optimiser, got {type(optimiser).__name__}. "
            "For several learning rates, give it several parameter groups."
        )
    weights = {*network.parameters()}
    for group in optimiser.param_groups:
        if not weights.issuperset(group["params"]):
            raise UsageError(
                "The optimiser has parameters that are not in the network, so they would not be "
                "saved. Make them part of what `network` returns."
            )
        group["rate_ratio"] = float(group.get("lr") or method.learning_rate) / method.learning_rate
        group.setdefault("lr", method.learning_rate)
    return optimiser


def policy_of(method: Method, network: nn.Module) -> Any:
    """What the method plays with. A plain module gets the method's temperature, if set."""
    policy = type(method).agent(method, network)
    is_plain = isinstance(policy, nn.Module) and not isinstance(unwrapped(policy), PolicyNetwork)
    if is_plain and method.temperature is not None:
        return load_agent(policy, temperature=method.temperature)
    return policy


def saved_part(
    method: Method, network: nn.Module, own: nn.Module | None
) -> tuple[nn.Module, dict[str, Any]]:
    """The module that goes into the run's model file, and that file's header.

    It is the player alone, unless the method has an `agent` of its own, which may use any part.
    """
    if overrides(method, "agent"):
        model, header = network, {"kind": BY_METHOD, "whole_network": True}
    else:
        model = policy_network(method, network)
        header = describe(model)
    settings = {k: v for k, v in method.record().items() if k in type(method).model_fields}
    if isinstance(method, ImpalaSettings):  # The model must load without the run that it came from.
        settings |= {"init": None, "core": model.config.core if type(model) is Policy else None}
    if name := builtin_name(type(method)):
        header |= {"builtin_method": name, "builtin_settings": as_json(settings)}
    else:
        header |= {"method": type(method).__name__, "settings": as_json(settings)}
    if own is not None:
        header |= {"own": type(unwrapped(own)).__qualname__, "takes_network": True}
    return model, header


def check_before_training(method: Method, network: nn.Module) -> None:
    """Refuse a network that could not be trained, or not be saved, loaded and played afterwards."""
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UsageError("The network has no weights to train: none requires a gradient.")
    state = state_of(network)
    tensors = [value for value in state.values() if isinstance(value, torch.Tensor)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise UsageError(
            "The network has lazy layers without weights. Call it once before `network` returns it."
        )
    if (size := sum(t.numel() * t.element_size() for t in tensors)) > MAX_WEIGHT_BYTES:
        raise UsageError(
            f"The network's state takes {size / 2**30:.2f} GiB, past the limit of 1 GiB for a "
            "checkpoint. Keep frozen parts out of its `state_dict`."
        )
    serialise(state, {})
    with scratch_copy(network) as copy:
        try:
            load_state(copy, state)
        except RuntimeError as error:
            raise UsageError(
                f"The network cannot load its own `state_dict` ({summary(error)}), so its "
                "checkpoint could not be loaded."
            ) from None
        if overrides(method, "agent"):
            load_agent(policy_of(method, copy))
