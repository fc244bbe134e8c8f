"""A method's network: making and checking it, saving it, and making it again from a run's files."""

from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pong_mcts.agents.policy import as_agent
from pong_mcts.errors import CheckpointError, UsageError, summary
from pong_mcts.game.agent import Critic
from pong_mcts.migrations import training_state, unnamed_method
from pong_mcts.nets.checkpoint import (
    MAX_WEIGHT_BYTES,
    PLAIN_PLAYERS,
    Checkpoint,
    checkpoint_of,
    class_name,
    read_tensors,
    serialise,
)
from pong_mcts.nets.modules import (
    device_of,
    evaluating,
    load_state,
    scratch_copy,
    state_of,
    unwrapped,
)
from pong_mcts.nets.policy import PolicyNetwork
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, MODEL_FILE, STATE_FILE
from pong_mcts.train.attributes import (
    attributes_of,
    mark_unmade,
    restore_attributes,
    saved_attributes,
    scratch,
)
from pong_mcts.train.method import Method, hook_of, policy_network, returned, with_temperature
from pong_mcts.train.methods import builtin_name, find_method, names_of
from pong_mcts.train.stage import part_of
from pong_mcts.train.value_method import ValueMethod


def new_network(method: Method, own: nn.Module | None) -> nn.Module:
    """The method's network, initialised from its seed."""
    with seeded(method.seed):
        network: nn.Module = returned(method, "network", nn.Module, own)
    return network


def reuses_weights(method: Method, optimiser: torch.optim.Optimizer) -> bool:
    """Whether the hook `network` gives some of the same trained weights each time it is called."""
    if builtin_name(type(method)):
        return False
    trained = {w for group in optimiser.param_groups if group["lr"] for w in group["params"]}
    with scratch(method, nn.Module()) as (spare, _):
        return any(w.requires_grad and w in trained for w in new_network(spare, None).parameters())


def new_optimiser(method: Method, network: nn.Module) -> torch.optim.Optimizer:
    """The method's optimiser. Each group keeps the ratio of its rate to `learning_rate`."""
    optimiser = hook_of(method, "optimiser")(network)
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
        if "initial_lr" in group:
            raise UsageError(
                "`optimiser` has attached a scheduler, whose rates the loop would replace. Return "
                "the learning rate from the hook `rate`."
            )
        if group.get("lr") is None:
            group["lr"] = method.learning_rate
        group["rate_ratio"] = float(group["lr"]) / method.learning_rate
    if not any(group["rate_ratio"] for group in optimiser.param_groups):
        raise UsageError("Every learning rate of `optimiser` is 0, so nothing would be trained.")
    return optimiser


def policy_of(method: Method, network: nn.Module) -> Any:
    """What the method plays with, for `as_agent`. A module gets the method's temperature."""
    policy = hook_of(method, "agent")(network)
    if not isinstance(policy, nn.Module):
        return policy
    if isinstance(unwrapped(policy), PolicyNetwork):
        return with_temperature(method, policy)
    if method.temperature is None:
        return policy
    return as_agent(policy, temperature=method.temperature)


def played_part(method: Method, network: nn.Module) -> nn.Module | None:
    """The method's player, if that is all of its agent. Any other agent may use any part."""
    policy = hook_of(method, "agent")(network)
    inner = unwrapped(policy) if isinstance(policy, nn.Module) else None
    if not isinstance(inner, PolicyNetwork | WorldModel):
        return None
    player = method.player(network)
    is_player = player is policy or player is getattr(policy, "own", None)
    return with_temperature(method, policy) if is_player else None


def plays_with_player(method: Method, network: nn.Module) -> bool:
    with scratch(method, network) as copies:
        return played_part(*copies) is not None


def non_finite(method: Method, network: nn.Module) -> Counter[tuple[str, str]]:
    """The number of NaNs in each tensor of their modules, and of infinities in each weight."""
    found: Counter[tuple[str, str]] = Counter()
    kept = {k: value for k, value in attributes_of(method).items() if isinstance(value, nn.Module)}
    for prefix, module in {"": network, **kept}.items():
        for name, tensor in [*module.named_parameters(prefix), *module.named_buffers(prefix)]:
            if not tensor.isfinite().all():
                is_weight = isinstance(tensor, nn.Parameter)
                found[name, "NaN"] = int(tensor.isnan().sum())
                found[name, "infinite"] = int(tensor.isinf().sum()) * is_weight
    return found


# Saving and loading.


def check_before_training(method: Method, network: nn.Module, own: nn.Module | None) -> None:
    """Refuse a network that could not be trained or saved, or that leaves out the user's `own`."""
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UsageError("The network has no weights to train: none requires a gradient.")
    kinds = {type(part) for part in network.modules()}
    if (
        own is not None
        and type(own) not in kinds
        and not {*own.parameters()} & {*network.parameters()}
    ):
        raise UsageError(
            f"`{type(method).__name__}.network` does not use its argument `own`, so your network "
            "would not be trained. Use it there, or leave out `network`."
        )
    tensors = [value for value in state_of(network).values() if isinstance(value, torch.Tensor)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise UsageError(
            "The network has lazy layers without weights. Call it once before `network` returns it."
        )
    if (size := sum(t.numel() * t.element_size() for t in tensors)) > MAX_WEIGHT_BYTES:
        raise UsageError(
            f"The network's state takes {size / 2**30:.2f} GiB, past the limit of 1 GiB for a "
            "checkpoint. Keep frozen parts out of its `state_dict`."
        )
    serialise(state_of(network), {})


def check_loading(method: Method, network: nn.Module, own: nn.Module | None) -> None:
    """Refuse a run that would not load and play afterwards, by loading it as it is now."""
    with scratch(method, network) as copies:
        as_agent(policy_of(*copies))
        checkpoint = _checkpoint_of(Path("the model"), *copies, own)
        checkpoint = checkpoint.model_copy(update={"attributes": deepcopy(checkpoint.attributes)})
    try:
        # `network` may return a module that it has returned before, which must keep its mode.
        with evaluating(network), scratch_copy(own) as blank:
            agent = as_agent(trained_policy(checkpoint, type(method), blank))
            if attributes_of(method):  # It may need one that could not be saved.
                agent.act(np.zeros((1, FRAME_STACK, *FRAME_SHAPE), np.uint8), [None])
    except Exception as error:
        raise UsageError(
            f"This run could not be loaded after training ({summary(error)}). Loading calls only "
            "`network` and `agent`, with the stored settings and with the plain data on `self`."
        ) from error


def _checkpoint_of(
    path: Path, method: Method, network: nn.Module, own: nn.Module | None
) -> Checkpoint:
    """What the method plays with: its player alone if that is enough, or else all of `network`."""
    name = builtin_name(type(method))
    facts = {
        "method": name or type(method).__name__,
        "is_builtin": name is not None,
        "settings": method.record(),
        "network": class_name(own),
        "attributes": saved_attributes(method),
    }
    if (player := played_part(method, network)) is not None:
        return checkpoint_of(path, player).model_copy(update=facts)
    return Checkpoint(path=path, state=state_of(network), is_whole=True).model_copy(update=facts)


def write_model(folder: Path, method: Method, network: nn.Module, own: nn.Module | None) -> None:
    with scratch(method, network) as copies:
        _checkpoint_of(folder / MODEL_FILE, *copies, own).write()


def write_module(path: Path, module: nn.Module) -> None:
    """Save a user's module that has no method. It is loaded into an instance of its class."""
    facts = {"architecture": "module", "network": class_name(module), "is_whole": True}
    Checkpoint(path=path, state=state_of(module)).model_copy(update=facts).write()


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
    if name and name not in names_of(kind):
        raise CheckpointError(f"{path} was trained by the method {name}, not by {kind.__name__}.")
    return kind.restored(checkpoint.settings)


def trained_policy(
    checkpoint: Checkpoint,
    kind: type[Method] | None = None,
    own: nn.Module | None = None,
    device: torch.device | None = None,
) -> Any:
    """What the method that wrote `checkpoint` plays with, for `as_agent`."""
    # One of our methods can make its module itself, where a user's would need the user's code.
    makes_module = checkpoint.is_builtin and checkpoint.architecture == "custom" and own is None
    if kind is None and checkpoint.architecture in PLAIN_PLAYERS and not makes_module:
        return checkpoint.model(own).to(device=device)
    if kind is None and checkpoint.architecture and not checkpoint.is_builtin:
        method = find_method(checkpoint.architecture).restored(checkpoint.config)
    else:
        method = _trained_method(checkpoint, kind)
    network = _blank_network(checkpoint, method, own).to(device=device)
    if not checkpoint.is_whole and plays_with_player(method, network):
        player = with_temperature(method, policy_network(method, network))
        return checkpoint.load_into(player)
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
    restore_attributes(method, checkpoint.attributes)  # `network` may read some, and make others.
    network = new_network(method, own)
    mark_unmade(method, restore_attributes(method, checkpoint.attributes))
    return network if own is None else network.to(device_of(own))


def _with_method(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.method is not None:
        return checkpoint
    facts = unnamed_method(checkpoint.path, checkpoint.architecture, checkpoint.config)
    return checkpoint.model_copy(update=facts)
