"""From a name, a run or a user's object to an agent, and `evaluate`, which scores one."""

import os
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.policy import AnyPolicy, ObjectAgent, RandomAgent, as_agent
from pong_mcts.errors import UsageError
from pong_mcts.game.agent import Agent
from pong_mcts.game.evaluate import Evaluation, evaluate_agent
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.modules import pick_device
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.hub import weights_path
from pong_mcts.spec import MAX_NOOPS, MAX_STEPS, MODEL_FILE
from pong_mcts.train.method import Method
from pong_mcts.train.model import trained_critic, trained_network, trained_policy


@overload
def load_agent(
    source: Literal["expert", "self-taught", "medium"] = ..., *, simulations: int | None = ...
) -> Expert: ...
@overload
def load_agent(
    source: AnyPolicy = "expert",
    *,
    simulations: int | None = None,
    temperature: float | None = None,
    network: nn.Module | None = None,
    frame_stack: int | None = None,
    batched: bool = False,
    revision: str | None = None,
    method: type | None = None,
    device: str | None = None,
) -> Agent: ...
def load_agent(
    source: AnyPolicy = "expert",
    *,
    simulations: int | None = None,
    temperature: float | None = None,
    network: nn.Module | None = None,
    frame_stack: int | None = None,
    batched: bool = False,
    revision: str | None = None,
    method: type | None = None,
    device: str | None = None,
) -> Agent:
    """Make an agent from a name, a run, a checkpoint, a Hub id, a function or a module.

    The names are `expert`, `self-taught`, `medium`, `random` and those of `POLICIES`.

    A function maps one observation, uint8 `[96, 96, 3]`, to an action or to six probabilities. It
    plays one game at a time, so it may keep state. Its `reset()` is called before each game and
    its `observe(action, reward)` after each step, if it has them. A module maps a uint8 tensor
    `[B, 4, 96, 96, 3]` to scores `[B, 6]`, such as logits or action values, or to actions
    `[B]`. One that cannot read stacks is given single frames. An `Agent` is returned as it is.

    Args:
        simulations: For an agent that searches; 0 plays its prior alone. If left out, 50 for
            `expert` and 16 for a self-taught one.
        temperature: 0 plays the highest score. If left out, 0 for a module; for a run, the one
            that it was trained for, or else 0.25.
        network: For a run that trained a network of your own: an instance to load the weights into.
        frame_stack: Give a function or a module the last 1 to 4 frames, oldest first.
        batched: Call a function with a batch of observations, one for each game. Finished games
            drop out of the batch, unless the function has `reset` or `observe`.
        revision: A branch, tag or commit of a Hub id.
        method: For a run of your own `Method`: its class, which makes the network and the agent.
        device: Where its network plays, such as `cuda`. If left out, a run plays on the CPU and a
            module where it is.
    """
    agent = open_agent(
        source,
        simulations=simulations,
        temperature=temperature,
        network=network,
        frame_stack=frame_stack,
        batched=batched,
        revision=revision,
        method=method,
        device=device,
    )
    return agent.own if isinstance(agent, ObjectAgent) else agent


def open_agent(
    source: AnyPolicy,
    *,
    network: nn.Module | None = None,
    revision: str | None = None,
    method: type | None = None,
    device: str | None = None,
    critic: bool = False,
    **options: Any,
) -> Agent:
    """As `load_agent`, but a user's object comes as an `Agent` too.

    Args:
        critic: Also load a run's Q-function, where that is not what it plays with.
        options: As for `as_agent`.
    """
    where = None if device is None else pick_device(device)
    if isinstance(source, str | os.PathLike) and not _is_random(source):
        checkpoint = Checkpoint.read(weights_path(source, revision))
        agent = as_agent(trained_policy(checkpoint, method, network, where), **options)
        agent.name, agent.sha256 = _name_of(Path(source)), sha256_file(checkpoint.path)
        if critic:
            agent.critic = trained_critic(checkpoint, method, network)
    else:
        agent = as_agent(RandomAgent() if isinstance(source, str) else source, **options)
        for name, value in {"network": network, "method": method, "revision": revision}.items():
            if value is not None:
                raise UsageError(f"{agent.name} is not a run or a Hub id. Leave out `{name}`.")
    if where is not None and agent.network is not None:
        agent.network.to(where)
    return agent


def load_network(
    run: StrPath, *, method: type[Method] | None = None, network: nn.Module | None = None
) -> Any:
    """Everything that an offline run trained, with its critics and targets, in eval mode.

    Called on uint8 `[B, 4, 96, 96, 3]`, that of a feed-forward method gives the scores `[B, 6]`
    that it plays by. They are logits, except that `cql` gives Q-values, and `bcq` gives scaled
    Q-values with -10,000 for an action that it rules out. A recurrent policy and `dt` depend on
    earlier steps, so play those with `load_agent`.

    Args:
        run: A run's folder, or one of the folders in its `checkpoints`.
        method: The class, if the run used a `Method` of your own.
        network: If the run trained a network that you passed to `fit`, a new instance of it.
    """
    return trained_network(Checkpoint.read(weights_path(run)), method, network)


def _is_random(source: StrPath) -> bool:
    """`weights_path` refuses the name if a run has it too."""
    return source == "random" and not Path(source, MODEL_FILE).is_file()


def _name_of(path: Path) -> str:
    """A name goes onto pages that get shared, so it has no folder above the run."""
    path = (path.parent if path.name == MODEL_FILE else path).expanduser()
    return path.resolve().name if path.is_absolute() or not path.name else path.as_posix()


def evaluate(
    agent: AnyPolicy,
    episodes: int = MAX_NOOPS,
    protocol: str = "sticky",
    seed: int = 0,
    *,
    frame_stack: int | None = None,
    max_steps: int = MAX_STEPS,
    workers: int = 1,
    block_size: int | None = None,
    device: str | None = None,
) -> Evaluation:
    """Play whole games and return their scores. The same arguments give the same games.

    The global random generators of Python, NumPy and torch are seeded while the policy plays, and
    are put back afterwards.

    Args:
        agent, frame_stack: Anything that `load_agent` takes: a name, a run, a Hub id, a function,
            a torch module or an `Agent`.
        episodes: The number of games. 30 games use each number of no-ops once.
        protocol: `sticky` repeats actions at random. `v4` does not, so it has only 30 games, which
            a policy can memorise.
        max_steps: Cut each game at this step. Cut games have no normalised score.
        workers: The number of processes. A function or a module always plays in this process.
        block_size: The number of games that a worker plays at once. By default it is at most 32,
            with at least two blocks. It affects floating-point error, so it can change the games.
        device: As for `load_agent`.
    """
    return evaluate_agent(
        open_agent(agent, frame_stack=frame_stack, device=device),
        episodes,
        protocol,
        seed,
        max_steps=max_steps,
        workers=workers,
        block_size=block_size,
    )
