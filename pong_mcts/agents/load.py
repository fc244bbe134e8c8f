"""From anything that can play to an agent."""

import os
from collections.abc import Callable
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, TypeAlias, TypeGuard

from torch import nn

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.function import FunctionAgent
from pong_mcts.agents.module import ModuleAgent, frames_taken, is_a_function
from pong_mcts.agents.policy import TEMPERATURE, PolicyAgent, RandomAgent
from pong_mcts.agents.transformer import TransformerAgent
from pong_mcts.errors import CheckpointError, DataError, UsageError, warn_ignored
from pong_mcts.game.play import Agent
from pong_mcts.nets.checkpoint import MODEL_FILE, Model, PolicyNetwork, load_model
from pong_mcts.nets.transformer import DecisionTransformer
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.spec import AGENTS, FRAME_STACK

AnyPolicy: TypeAlias = StrPath | Agent | Callable[..., Any]

_ONLY_FOR = {
    "simulations": "has no world model to search in",
    "temperature": "is not a cloned policy or a module",
    "network": "is not a run",
    "revision": "is not a Hub id",
    "batched": "is not a function",
}


def weights_path(source: StrPath, revision: str | None = None) -> Path:
    """The checkpoint that a bundled agent, a run's folder, a file's path or a Hub id stands for."""
    path = AGENTS[source] if _is_bundled(source) else Path(source).expanduser()
    if not path.exists() and could_be_hub_id(source) and path.suffix != ".safetensors":
        try:
            return download(str(source), MODEL_FILE, revision, "model")
        except DataError as error:
            raise CheckpointError(f"There is no run or checkpoint at {path}. {error}") from None
    if not path.exists():
        raise CheckpointError(
            f"There is no run or checkpoint at {path}. "
            f"Give a folder from `pong-mcts train`, a Hub id, `random` or one of {[*AGENTS]}."
        )
    _refuse(source, revision=revision)
    return path / MODEL_FILE if path.is_dir() else path


def _is_bundled(source: StrPath) -> TypeGuard[str]:
    """Release 0.2.0 took every name but `expert` for a path, so a run by that name comes first."""
    known = isinstance(source, str) and source in AGENTS
    return known and (source == "expert" or not Path(source, MODEL_FILE).is_file())


def load_agent(
    source: AnyPolicy = "expert",
    *,
    simulations: int | None = None,
    temperature: float | None = None,
    network: nn.Module | None = None,
    frame_stack: int | None = None,
    batched: bool = False,
    revision: str | None = None,
) -> Agent:
    """An agent from a name, a run, a checkpoint, a Hub id, a function or a module.

    The names are `expert`, `self-taught`, `medium` and `random`.

    A function maps one observation, uint8 `[96, 96, 3]`, to an action or to six probabilities. It
    plays one game at a time, so it may keep state. Its `reset()` is called before each game and
    its `observe(action, reward)` after each step, if it has them. A module maps a uint8 tensor
    `[B, 4, 96, 96, 3]` to scores `[B, 6]`, such as logits or action values. An `Agent` is returned
    as it is.

    Args:
        simulations: For an agent that searches; 0 plays its prior alone. If left out, 50 for
            `expert` and 16 for a self-taught one.
        temperature: 0 plays the highest score. If left out, 0 for a module; for a run, the one
            that it was trained for, or else 0.25.
        network: For a run that trained a network of your own: one like it, to take the weights.
        frame_stack: Give a function or a module the last 1 to 4 frames, oldest first.
        batched: Give a function many games' observations at once. It answers for each.
        revision: A branch, tag or commit of a Hub id.
    """
    given: Any = source
    digest, name = (
        "",
        str(source) if isinstance(source, str | os.PathLike) else type(source).__name__,
    )
    if not isinstance(source, str | os.PathLike) or source == "random":
        _refuse(name, network=network, revision=revision)
        given = RandomAgent() if isinstance(source, str) else source
    else:
        path = weights_path(source, revision)
        given, digest = load_model(path, network), sha256_file(path)

    if isinstance(given, Expert) and simulations is not None:
        given, digest = given.model, given.sha256
    if not isinstance(given, WorldModel):
        _refuse(name, simulations=simulations or None)
    if isinstance(given, Model) or _is_agent(given):
        _refuse(name, batched=batched or None)
        if frame_stack not in (None, FRAME_STACK):
            warn_ignored("frame_stack", f"{name} is always shown {FRAME_STACK} frames")
        heat = getattr(given, "temperature", TEMPERATURE) if temperature is None else temperature
        if isinstance(given, DecisionTransformer):
            return TransformerAgent(given, heat, digest)
        if isinstance(given, PolicyNetwork):
            return PolicyAgent(given, heat, digest)
        _refuse(name, temperature=temperature)
        if not isinstance(given, WorldModel):
            return given
        agent = Expert(given, sha256=digest)
        return agent if simulations is None else agent.with_simulations(simulations)

    if isinstance(given, nn.Module) and not is_a_function(given, frame_stack):
        return ModuleAgent(
            given,
            frames_taken(given) if frame_stack is None else frame_stack,
            temperature or 0,
            batched,
        )
    if not callable(given) or isinstance(given, type):
        raise UsageError(
            f"Cannot play {source!r:.80}. Give a name, a run, a Hub id, a function, a torch module "
            "or an `Agent`."
        )
    _refuse(name, temperature=temperature)
    return FunctionAgent(given, frame_stack, batched)


def _is_agent(thing: Any) -> bool:
    """Many a network has an `act` of its own, which takes an observation and some options."""
    try:
        _, second = signature(thing.act).bind("stacks", "memories").arguments
        optional = signature(thing.act).parameters[second].default is not Parameter.empty
    except ValueError:  # It takes `*args`.
        return not isinstance(thing, type)
    except (AttributeError, TypeError):
        return False
    return not isinstance(thing, type) and not (
        callable(thing) and optional and second != "memories"
    )


def _refuse(source: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise UsageError(f"{source} {_ONLY_FOR[name]}. Leave out `{name}`.")
