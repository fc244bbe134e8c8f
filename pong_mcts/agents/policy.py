"""`as_agent`, the only code that inspects a user's policy, and the agents that do not search."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from inspect import signature, unwrap
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.agents.expert import Expert
from pong_mcts.errors import ShapeError, UsageError, check_count, summary
from pong_mcts.game.agent import Agent, Decision, as_array
from pong_mcts.nets.modules import device_of, evaluating, scratch_copy, unwrapped
from pong_mcts.nets.policy import CustomPolicy, Policy, PolicyNetwork, outputs_of
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.runtime.files import StrPath
from pong_mcts.spec import FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS

AnyPolicy: TypeAlias = StrPath | Agent | Callable[..., Any]  # What the public functions take.

# Without sticky actions a greedy player can lose one rally over and over. Sampling breaks that.
TEMPERATURE = 0.25
# What a sound module raises when it is given an input of another kind than it reads.
_WRONG_INPUT = AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError
_HOOKS = {"reset": (), "observe": ("action", "reward")}


def as_agent(
    policy: object,
    *,
    simulations: int | None = None,
    temperature: float | None = None,
    frame_stack: int | None = None,
    batched: bool = False,
) -> Agent:
    """The agent that plays a network, a function or an object with `act`. See `load_agent`."""
    if frame_stack is not None:
        check_count("frame_stack", frame_stack, 1, FRAME_STACK)
    if agent := _batched_agent(unwrapped(policy)):
        if batched:
            raise UsageError(f"{agent.name} is not a function. Leave out `batched`.")
        if frame_stack not in (None, agent.frame_stack):
            raise UsageError(
                f"{agent.name} is always shown {agent.frame_stack or 'single'} frames. Leave out "
                "`frame_stack`."
            )
    elif isinstance(policy, nn.Module):
        agent = _probed(policy, frame_stack, batched)
    elif callable(policy) and not isinstance(policy, type):
        agent = FunctionAgent(policy, frame_stack, batched)
    else:
        raise UsageError(
            f"Cannot play {policy!r:.80}. Give a name, a run, a Hub id, a function, a torch module "
            "or an `Agent`."
        )
    agent = agent if simulations is None else agent.with_simulations(simulations)
    return agent if temperature is None else agent.with_temperature(temperature)


def _batched_agent(policy: Any) -> Agent | None:
    """The agent of anything whose type says how it is called."""
    if isinstance(policy, Agent):  # In a user's own subclass, the attributes may mean anything.
        is_ours = isinstance(
            policy, Expert | SamplingAgent | RandomAgent | FunctionAgent | ObjectAgent
        )
        return policy if is_ours and not _hook_of(policy, "reset") else ObjectAgent(policy)
    if isinstance(policy, WorldModel):
        return Expert(policy)
    if isinstance(policy, PolicyNetwork):
        temperature = getattr(policy, "temperature", TEMPERATURE)
        if isinstance(policy, CustomPolicy) and any(_hooks_of(policy.own)):
            return ModuleAgent(policy.own, FRAME_STACK, False).with_temperature(temperature)
        return (policy.AGENT or PolicyAgent)(policy).with_temperature(temperature)
    return ObjectAgent(policy) if _has_act(policy) else None


def _has_act(policy: Any) -> bool:
    """Whether `act` is an `Agent`'s. Many a network has a layer or a method of that name."""
    act = getattr(policy, "act", None)
    if isinstance(policy, type) or isinstance(act, nn.Module) or not callable(act):
        return False
    try:
        names = list(signature(act).bind("stacks", "memories").arguments)
    except TypeError:
        return False
    except ValueError:  # A built-in function may have no signature.
        names = []
    has_no_forward = isinstance(policy, nn.Module) and type(policy).forward is nn.Module.forward
    if has_no_forward or not callable(policy):
        return True
    # It could also be played by calling it, so `act` must say what it is.
    code = getattr(unwrap(act), "__code__", None)
    return "memories" in names or (code is not None and "Decision" in code.co_names)


def _hook_of(policy: object, name: str) -> Callable[..., Any] | None:
    """`policy`'s method `reset` or `observe`. A layer by that name is none."""
    hook = getattr(policy, name, None)
    is_inherited = getattr(hook, "__func__", None) is Agent.observe  # It does nothing.
    if not callable(hook) or isinstance(hook, nn.Module) or is_inherited:
        return None
    try:
        with suppress(ValueError):  # A built-in function may have no signature.
            signature(hook).bind(*_HOOKS[name])
    except TypeError:
        raise UsageError(
            f"`{type(policy).__name__}.{name}` takes {signature(hook)}, but it is called as "
            f"`{name}({', '.join(_HOOKS[name])})`. Give it those arguments, or another name."
        ) from None
    return hook


def _hooks_of(policy: object) -> list[Callable[..., Any] | None]:
    return [_hook_of(unwrapped(policy), name) for name in _HOOKS]  # Wrappers hide them.


def _probed(module: nn.Module, frame_stack: int | None, batched: bool) -> Agent:
    """Find out what the module reads, by calling a copy of it on blank frames.

    The inputs are tried in turn: one NumPy observation, a batch of stacks, a batch of frames.
    """
    failures: dict[str, Exception] = {}

    def fits(blank: Any, check: Callable[[Any], Any]) -> bool:
        with scratch_copy(unwrapped(module)) as trial:
            if reset := _hook_of(trial, "reset"):
                reset()
            try:
                check(trial(blank))
            except Exception as error:  # It is raised below, unless another input fits.
                failures[f"a uint8 {type(blank).__name__} {list(blank.shape)}"] = error
                return False
        return True

    def own_faults() -> list[Exception]:
        return [error for error in failures.values() if not isinstance(error, _WRONG_INPUT)]

    if fits(np.zeros(_shape_of(frame_stack), np.uint8), operator.index):
        return FunctionAgent(module, frame_stack, batched)
    if frame_stack is not None and not own_faults():
        return ModuleAgent(module, frame_stack, batched)
    for frames in (frame_stack,) if frame_stack else (FRAME_STACK, None):
        blank = torch.zeros(1, *_shape_of(frames), dtype=torch.uint8, device=device_of(module))
        if fits(blank, _check_one_row):
            return ModuleAgent(module, frames, batched)
        if own_faults():
            break
    found = "; on ".join(f"{tried} ({summary(error)})" for tried, error in failures.items())
    raise ShapeError(
        f"The module must map frames to scores [B, {NUM_ACTIONS}], but it failed on {found}. For "
        "another stack, pass `frame_stack`."
    ) from (own_faults() or [*failures.values()][1:])[0]


def _check_one_row(answer: Any) -> None:
    first = outputs_of(answer)[0]
    if isinstance(first, Tensor) and first.shape not in ((1,), (1, NUM_ACTIONS), (NUM_ACTIONS,)):
        raise ShapeError(f"it gave the shape {list(first.shape)}")


def _shape_of(frame_stack: int | None) -> tuple[int, ...]:
    return FRAME_SHAPE if frame_stack is None else (frame_stack, *FRAME_SHAPE)


class SamplingAgent(Agent):
    """Samples from the softmax of a network's scores at `temperature`; 0 plays the highest."""

    temperature: float = 0.0

    def with_temperature(self, temperature: float) -> Self:
        if not (isinstance(temperature, Real) and 0 <= temperature <= 100):
            raise UsageError(f"temperature must be from 0 to 100, got {temperature!r}.")
        agent = copy(self)
        agent.temperature = temperature
        return agent

    def decision(self, scores: torch.Tensor, memories: Sequence[Any] | None = None) -> Decision:
        """From scores `[B, A]`."""
        scores = scores.cpu().double()
        if scores.isnan().any():
            raise ShapeError("The policy gave NaN for its scores, so it cannot choose an action.")
        if self.temperature == 0:
            probabilities = np.eye(NUM_ACTIONS)[scores.argmax(1).numpy()]
        else:
            probabilities = (scores / self.temperature).softmax(1).numpy()
        return Decision(probabilities, memories, scores=scores.numpy())


class PolicyAgent(SamplingAgent):
    """Plays a `PolicyNetwork`. Its memory of a game is the network's recurrent state."""

    storable = True

    def __init__(self, policy: PolicyNetwork) -> None:
        self.policy = self.network = policy.eval()
        self.name, self.takes_cropped = type(policy).__name__, type(policy) is Policy

    @torch.no_grad()
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        observations = torch.from_numpy(stacks)[:, None].to(device_of(self.policy))
        logits, memories = self.policy(observations, state=memories)
        return self.decision(logits[:, 0], memories)


class RandomAgent(Agent):
    """Uniformly random play."""

    name, takes_cropped = "random", True

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        return Decision(np.full((len(stacks), NUM_ACTIONS), 1 / NUM_ACTIONS))


class ObjectAgent(Agent):
    """Plays an object that has an `Agent`'s `act`, and perhaps `observe` and `reset`.

    Its `reset()` is called before each block of games.
    """

    def __init__(self, own: Any) -> None:
        self.own, self.name = own, type(own).__name__
        networks = own, getattr(own, "network", None)
        self.network = next((net for net in networks if isinstance(net, nn.Module)), None)
        self._reset, self._observe = hooks = _hooks_of(own)
        self.observes = any(hooks)

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        if self._reset is None:
            return self.own.act(stacks, memories)
        if memories[0] is None:  # Its memories are kept in tuples, so that `None` marks a start.
            self._reset()
            memories = [(None,)] * len(stacks)
        decision = self.own.act(stacks, [memory for (memory,) in memories])
        if not isinstance(decision, Decision):
            return decision  # `decide` refuses it.
        kept = memories if decision.memories is None else [*zip(decision.memories)]
        return decision._replace(memories=kept)

    def observe(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        if self._observe is not None:
            self._observe(actions, rewards)


class FunctionAgent(Agent):
    """Plays a function from an observation to an action, or to the six actions' probabilities.

    Its `reset()` is called before each game, and its `observe(action, reward)` after each step, if
    it has them. With `batched` all three serve a block of games, and take or give a row a game.
    If it has either, a finished game keeps its row to the block's end, with no reward.
    """

    local = True

    def __init__(
        self, function: Callable[[np.ndarray], Any], frame_stack: int | None, batched: bool
    ) -> None:
        self.function, self.frame_stack, self.batched = function, frame_stack, batched
        self.name = str(getattr(function, "__name__", type(function).__name__))
        self.network = function if isinstance(function, nn.Module) else None
        self._reset, self._observe = hooks = _hooks_of(function)
        self.observes = any(hooks)

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        frames = -1 if self.frame_stack is None else slice(-self.frame_stack, None)
        observations = np.ascontiguousarray(stacks[:, frames])
        try:
            if not self.observes:
                return self._decide(observations)
            if memories[0] is None:  # Each game's memory is its row in the block.
                if self._reset is not None:
                    self._reset()
                memories, self._shown = range(len(stacks)), np.empty_like(observations)
            self._live = live = np.array(memories)
            self._shown[live] = observations
            whole = self._decide(self._shown.copy())
        except StopIteration as error:  # A loop above this would take it for its own end.
            raise UsageError(
                "The function raised StopIteration in the middle of a game."
            ) from error
        scores = None if whole.scores is None else whole.scores[live]
        return Decision(whole.probabilities[live], memories, scores=scores, stated=whole.stated)

    def _decide(self, observations: np.ndarray) -> Decision:
        return self._read(
            self.function(observations if self.batched else observations[0]), len(observations)
        )

    def _read(self, answer: Any, games: int) -> Decision:
        found = as_array(answer)
        if found.dtype.kind in "biu" and found.size == games and (found.ndim or not self.batched):
            if ((found >= 0) & (found < NUM_ACTIONS)).all():
                return Decision(np.eye(NUM_ACTIONS)[found.ravel().astype(int)], stated=False)
        elif found.shape[-1:] == (NUM_ACTIONS,) and found.size == games * NUM_ACTIONS:
            found = found.reshape(games, NUM_ACTIONS).astype(np.float64)
            if (found >= 0).all() and (abs(found.sum(axis=1) - 1) < 1e-3).all():
                return Decision(found)
        each = f", for each of {games} games" if self.batched else ""
        raise UsageError(
            f"The function returned {' '.join(repr(answer).split()):.200}. It must give a whole "
            f"number from 0 to 5, or six probabilities that sum to 1{each}."
        )

    def observe(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        if self._observe is not None:
            if self.batched:
                taken, won = np.zeros(len(self._shown), int), np.zeros(len(self._shown))
                taken[self._live], won[self._live] = actions, rewards
                self._observe(taken, won)
            else:
                self._observe(actions.item(), rewards.item())


class ModuleAgent(FunctionAgent, SamplingAgent):
    """Plays a module from a batch of observations to six scores each, or to actions.

    One that has `reset` or `observe` keeps state, so its batches hold one game unless it is
    `batched`.
    """

    function: nn.Module

    def __init__(self, module: nn.Module, frame_stack: int | None, batched: bool) -> None:
        super().__init__(module, frame_stack, batched)
        self.batched = batched or not self.observes

    def _decide(self, observations: np.ndarray) -> Decision:
        with evaluating(self.function):
            answer = self.function(torch.from_numpy(observations).to(device_of(self.function)))
        answer, games = outputs_of(answer)[0], len(observations)
        if not (isinstance(answer, Tensor) and answer.is_floating_point()):
            if self.temperature:
                raise UsageError("This module gives actions, not scores. Leave out `temperature`.")
            return self._read(answer, games)
        scores = torch.atleast_2d(answer.detach())  # `squeeze()` drops the axis of a batch of one.
        if scores.shape != (games, NUM_ACTIONS):
            raise ShapeError(
                f"The module must give scores {[games, NUM_ACTIONS]} or actions {[games]}. It gave "
                f"{list(scores.shape)}."
            )
        return self.decision(scores)
