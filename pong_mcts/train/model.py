"""A method's network: making and checking it, saving it, and making it again from a run's files."""

import json
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pong_mcts.agents.policy import as_agent
from pong_mcts.errors import CheckpointError, UsageError, summary
from pong_mcts.game.agent import Agent, Critic
from pong_mcts.migrations import run_record, training_state
from pong_mcts.nets.checkpoint import (
    MAX_WEIGHT_BYTES,
    MODEL_FILE,
    PLAIN_PLAYERS,
    Checkpoint,
    checkpoint_of,
    class_name,
    read_tensors,
    serialise,
)
from pong_mcts.nets.modules import device_of, load_state, scratch_copy, state_of, unwrapped
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.train.method import Method, policy_network
from pong_mcts.train.methods import METHODS, builtin_name, find_method
from pong_mcts.train.stage import RUN_FILE, STATE_FILE, part_of
from pong_mcts.train.value_method import ValueMethod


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
        return as_agent(policy, temperature=method.temperature)
    return policy


def agent_of(method: Method, network: nn.Module) -> Agent:
    return as_agent(policy_of(method, network))


def played_part(method: Method, network: nn.Module) -> nn.Module | None:
    """The method's player, if that is all of its agent. Any other agent may use any part."""
    policy = type(method).agent(method, network)
    inner = unwrapped(policy) if isinstance(policy, nn.Module) else None
    if not isinstance(inner, PolicyNetwork | WorldModel):
        return None
    player = method.player(network)
    return policy if player is policy or player is getattr(policy, "own", None) else None


def plays_with_player(method: Method, network: nn.Module) -> bool:
    with scratch_copy(network) as copy:
        return played_part(method, copy) is not None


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
        agent_of(method, copy)


def write_model(
    folder: Path, method: Method, network: nn.Module, own: nn.Module | None = None
) -> None:
    """Save what the method plays with: its player alone if that is enough, or else `network`."""
    path = folder / MODEL_FILE
    with scratch_copy(network) as copy:
        if (player := played_part(method, copy)) is not None:
            checkpoint = checkpoint_of(path, player)
        else:
            checkpoint = Checkpoint(path=path, state=state_of(network), is_whole=True)
    name = builtin_name(type(method))
    facts = {
        "method": name or type(method).__name__,
        "is_builtin": name is not None,
        "settings": method.record(),
        "network": class_name(own),
    }
    checkpoint.model_copy(update=facts).write()


def _trained_method(checkpoint: Checkpoint, kind: type[Method] | None = None) -> Method:
    """The method that wrote `checkpoint`, with its settings. `kind` is the class of a user's."""
    if kind is not None and not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UsageError(f"method must be a subclass of `Method`, got {kind!r:.80}.")
    checkpoint = _with_method(checkpoint)
    path, name = checkpoint.path, checkpoint.method
    if kind is None and name is None:
        raise CheckpointError(f"{path} is not from an offline method. Use `load_agent`.")
    if kind is None and not checkpoint.is_builtin:
        raise checkpoint.needs_code()
    kind = kind or find_method(str(name))
    if name and not any(name in (base.__name__, builtin_name(base)) for base in kind.__mro__):
        raise CheckpointError(f"{path} was trained by the method {name}, not by {kind.__name__}.")
    return kind.restored(checkpoint.settings)


def trained_policy(
    checkpoint: Checkpoint, kind: type[Method] | None = None, own: nn.Module | None = None
) -> Any:
    """What the method that wrote `checkpoint` plays with, for `as_agent`."""
    if kind is None and checkpoint.architecture in PLAIN_PLAYERS:
        return checkpoint.model(own)
    if kind is None and checkpoint.player is not None and not checkpoint.is_builtin:
        method = find_method(checkpoint.player.architecture).restored(checkpoint.player.config)
    else:
        method = _trained_method(checkpoint, kind)
    network = _blank_network(checkpoint, method, own)
    if not checkpoint.is_whole and plays_with_player(method, network):
        return checkpoint.load_into(policy_network(method, network))
    return policy_of(method, _load_whole(checkpoint, network))


def trained_network(
    checkpoint: Checkpoint, kind: type[Method] | None = None, own: nn.Module | None = None
) -> Any:
    """Everything that the run of `checkpoint` trained, in eval mode."""
    method = _trained_method(checkpoint, kind)
    return _load_whole(checkpoint, _blank_network(checkpoint, method, own))


def trained_critic(
    checkpoint: Checkpoint, kind: type[Method] | None = None, own: nn.Module | None = None
) -> Critic | None:
    """The Q-values that the run of `checkpoint` learned, if its method learns any."""
    try:
        method = _trained_method(checkpoint, kind)
    except CheckpointError:  # It plays without its method.
        return None
    if not isinstance(method, ValueMethod):
        return None
    network = _blank_network(checkpoint, method, deepcopy(own))
    if is_whole := _whole_state(checkpoint) is not None:
        _load_whole(checkpoint, network)
    else:
        checkpoint.load_into(policy_network(method, network))
    return type(method).critic(method, network.eval(), is_whole)


def warm_start(method: Method, network: nn.Module, checkpoint: Checkpoint) -> None:
    """Load as much of an earlier run as fits into `network`."""
    state = _whole_state(checkpoint)
    if state is not None and _fits(network, state):
        load_state(network, state)
        return
    player = policy_network(method, network) if plays_with_player(method, network) else network
    if not _fits(player, checkpoint.state):
        raise UsageError(
            f"The weights in {checkpoint.path} do not fit this method's network or its policy. "
            "Start from a run of the same method, with the same sizes."
        )
    # A target network or an EMA began as a copy of the player, and must begin so again.
    original = unwrapped(getattr(player, "own", None) or player)
    before = state_of(original)
    copies = [m for m in network.modules() if type(m) is type(original) and _equal(m, before)]
    load_state(player, checkpoint.state)
    for copy in copies:
        load_state(copy, state_of(original))
    say(f"Only the policy is taken from {checkpoint.path}. Any other part starts at random.")


def _fits(module: nn.Module, state: dict[str, Any]) -> bool:
    def shapes(state: dict[str, Any]) -> dict[str, Any]:
        return {name: getattr(value, "shape", None) for name, value in state.items()}

    return shapes(state_of(module)) == shapes(state)


def _equal(module: nn.Module, state: dict[str, Any]) -> bool:
    tensors = {k: v for k, v in state_of(module).items() if isinstance(v, torch.Tensor)}
    return _fits(module, state) and all(v.equal(state[k].to(v.device)) for k, v in tensors.items())


def _whole_state(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if checkpoint.is_whole:
        return checkpoint.state
    path = checkpoint.path.with_name(STATE_FILE)
    if checkpoint.path.name != MODEL_FILE or not path.exists():
        return None
    settings = {"method": _with_method(checkpoint).method}
    return part_of(training_state(*read_tensors(path), settings, STATE_FILE)[0], "model.")


def _load_whole(checkpoint: Checkpoint, network: nn.Module) -> nn.Module:
    if (state := _whole_state(checkpoint)) is None:
        raise CheckpointError(
            f"{checkpoint.path} holds only the part of the network that plays. The rest is in the "
            f"run's {STATE_FILE}, which is not beside it."
        )
    return Checkpoint(path=checkpoint.path, state=state).load_into(network)


def _blank_network(checkpoint: Checkpoint, method: Method, own: nn.Module | None) -> nn.Module:
    checkpoint.check_network(own, needed=checkpoint.network is not None)
    network = new_network(method, own)
    return network if own is None else network.to(device_of(own))


def _with_method(checkpoint: Checkpoint) -> Checkpoint:
    """A file that names no method has that of the run beside it, if there is one."""
    if checkpoint.method is not None:
        return checkpoint
    name, settings = None, {}
    if (path := checkpoint.path.with_name(RUN_FILE)).is_file():
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            settings = run_record(json.loads(path.read_bytes()))["settings"]
            name = settings["method"].removeprefix("offline ")
    elif checkpoint.player is not None and checkpoint.architecture in METHODS:
        name, settings = checkpoint.architecture, checkpoint.player.config
    if name in (None, "expert", "self-taught", "online impala"):
        return checkpoint
    facts = {"method": name, "is_builtin": name in METHODS, "settings": settings}
    return checkpoint.model_copy(update=facts)
