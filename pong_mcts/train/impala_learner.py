"""IMPALA's learner, with its settings and its loss, and the interface of RLlib 2.7's."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pong_mcts.batching.batch import TensorFields
from pong_mcts.errors import ShapeError, UsageError, check_choice, check_count, check_fraction
from pong_mcts.nets.optimiser import descend, joined_loss
from pong_mcts.ops.losses import Term, as_tensor, floored, is_sequence
from pong_mcts.ops.returns import vtrace
from pong_mcts.ops.schedule import Schedule, Scheduler
from pong_mcts.runtime.ranks import ALONE, Ranks


@dataclass(frozen=True, kw_only=True)
class ImpalaLearnerHyperparameters:
    """The settings of an `ImpalaLearner`.

    Attributes:
        rollout_frag_or_episode_len: The rollout length for actors to use. The learner itself
            takes rollouts of any length.
        recurrent_seq_len: If set, rollouts of any other length are refused. A rollout is one
            sequence: the learner does not see a module's state, so it cannot cut one shorter.
        vtrace_clip_rho_threshold, vtrace_clip_pg_rho_threshold, vtrace_lambda: As for `vtrace`.
        entropy_coeff, learning_rate: Each a number or a schedule.
        entropy_coeff_schedule: Replaces `entropy_coeff` if given.
        cloning_coeff: The weight of the actions' negative log-likelihood, in which each action
            counts by its behaviour probability. An exploratory one therefore counts for little.
        sum_losses: Sum the policy and value terms over steps, as RLlib does, though entropy is
            still averaged. Otherwise every term is a mean.
        per_module_overrides: For a module's id, the fields that differ.
    """

    rollout_frag_or_episode_len: int = 50
    recurrent_seq_len: int | None = None
    discount_factor: float = 0.99
    vtrace_clip_rho_threshold: float | None = 1.0
    vtrace_clip_pg_rho_threshold: float | None = 1.0
    vtrace_lambda: float = 1.0
    vf_loss_coeff: float = 0.5
    entropy_coeff: Schedule = 0.01
    entropy_coeff_schedule: Schedule | None = None
    cloning_coeff: float = 0.0
    learning_rate: Schedule = 5e-4
    grad_clip: float = 40.0
    sum_losses: bool = False
    per_module_overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("rollout_frag_or_episode_len", self.rollout_frag_or_episode_len)
        if self.recurrent_seq_len is not None:
            check_count("recurrent_seq_len", self.recurrent_seq_len, 0)
        for name in ("discount_factor", "vtrace_lambda"):
            check_fraction(name, getattr(self, name))
        thresholds = "vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold"
        for name in ("vf_loss_coeff", "cloning_coeff", "grad_clip", *thresholds):
            value = getattr(self, name)
            is_weight = isinstance(value, Real) and 0 <= float(value) < math.inf
            if not (is_weight or (value is None and name in thresholds)):
                raise UsageError(f"{name} must be a finite number, 0 or more; got {value!r}.")
        Scheduler.validate(self.entropy_coeff_schedule, "entropy_coeff_schedule")
        for name, value in ("entropy_coeff", self.entropy), ("learning_rate", self.learning_rate):
            if value is None:
                raise UsageError(f"{name} must be a number or a schedule, got None.")
            Scheduler.validate(value, name)
        for module_id in self.per_module_overrides:
            self.get_hps_for_module(module_id)

    @property
    def entropy(self) -> Schedule:
        """Whichever of `entropy_coeff_schedule` and `entropy_coeff` is in force."""
        schedule = self.entropy_coeff_schedule
        return self.entropy_coeff if schedule is None else schedule

    def get_hps_for_module(self, module_id: str) -> "ImpalaLearnerHyperparameters":
        """These settings with the module's overrides. Fields that it does not name are kept."""
        changes = self.per_module_overrides.get(module_id, {})
        if not isinstance(changes, Mapping):
            raise UsageError(f"The overrides of {module_id!r} must be a dict of fields.")
        for name in changes:
            check_choice("hyperparameter", name, [f.name for f in fields(self)][:-1])
        if "entropy_coeff" in changes:  # Or the shared schedule would hide it.
            changes = {"entropy_coeff_schedule": None, **changes}
        return replace(self, **changes, per_module_overrides={})


@dataclass(eq=False)
class Rollouts(TensorFields):
    """`B` fragments of `T` steps, time first.

    The slot after a truncated step holds the episode's final observation. It is bootstrapped
    from, and its own step is not learned from.

    Attributes:
        observations: `[T + 1, B, ...]`; the last is only bootstrapped from.
        actions: int64 `[T, B]`.
        behaviour_logprobs, rewards: float `[T, B]`.
        terminated, truncated: bool `[T, B]`. Nothing is bootstrapped after termination.
        mask: bool `[T, B]`, false on padding.
        state: A recurrent module's state before the first step.
        resets: bool `[T + 1, B]`, true on an episode's first observation.
    """

    observations: Tensor
    actions: Tensor
    behaviour_logprobs: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor | None = None
    mask: Tensor | None = None
    state: Any = None
    resets: Tensor | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray | list) and name != "state":
                setattr(self, name, as_tensor(value))
        if self.actions.is_floating_point() and (self.actions % 1).any():
            raise UsageError("actions must be whole numbers.")
        self.actions = self.actions.long()
        if self.actions.ndim != 2:
            raise ShapeError(f"actions must be [T, B], got {list(self.actions.shape)}.")
        steps, batch = self.actions.shape
        for name, value in vars(self).items():
            if value is None or name == "state":
                continue
            wanted = [steps + (name in ("observations", "resets")), batch]
            if list(value.shape[:2] if name == "observations" else value.shape) != wanted:
                raise ShapeError(
                    f"With actions of [T, B] = {[steps, batch]}, {name} must have the shape "
                    f"{wanted}, got {list(value.shape)}."
                )

    def check_actions(self, count: int) -> None:
        """Refuse an action that a module with `count` logits does not have. It waits for a GPU."""
        actions = self.actions[self.learned_steps()]
        if len(wrong := actions[(actions < 0) | (actions >= count)]):
            raise UsageError(f"The module has {count} logits, but an action is {wrong[0]}.")

    def learned_steps(self) -> Tensor:
        """bool `[T, B]`: neither padding nor a truncated episode's final observation."""
        steps = torch.ones_like(self.actions) if self.mask is None else self.mask
        steps = steps.to(torch.bool, copy=True)
        if self.truncated is not None:
            steps[1:] &= ~(self.truncated.bool() & ~self.terminated.bool())[:-1]
        return steps


def impala_terms(
    logits: Tensor,
    values: Tensor,
    rollouts: Rollouts,
    hps: ImpalaLearnerHyperparameters,
    entropy_coeff: float,
) -> dict[str, Term]:
    """The loss's terms. With `sum_losses` the first two are sums over steps, and means over `B`.

    Args:
        logits: `[T + 1, B, A]`, unnormalised.
        values: `[T + 1, B]`.
    """
    if not logits.shape[:-1] == values.shape == rollouts.observations.shape[:2]:
        raise ShapeError(
            "A module must give logits [T + 1, B, A] and values [T + 1, B], with [T + 1, B] = "
            f"{list(rollouts.observations.shape[:2])}; got {list(logits.shape)} and "
            f"{list(values.shape)}."
        )
    real = rollouts.learned_steps()

    logprobs = floored(logits[:-1]).log_softmax(-1)
    actions = rollouts.actions.where(real, 0)
    taken = logprobs.gather(-1, actions[..., None]).squeeze(-1)
    # A weight of zero cuts the trace, and leaves the step before to bootstrap from this value.
    vs, advantages = vtrace(
        (taken - rollouts.behaviour_logprobs).where(real, -torch.inf),
        hps.discount_factor * ~rollouts.terminated.bool(),
        rollouts.rewards.where(real, 0),
        values[:-1],
        values[-1],
        hps.vtrace_clip_rho_threshold,
        hps.vtrace_clip_pg_rho_threshold,
        trace=hps.vtrace_lambda,
    )
    count, behaviour_probs = real.sum(), rollouts.behaviour_logprobs.exp().where(real, 0)
    size = count.new_tensor(real.shape[1]) if hps.sum_losses else count

    def term(losses: Tensor, size: Tensor, weight: float) -> Term:
        return Term(losses.where(real, 0).sum() / size.clamp(min=1e-12), size, weight)

    return {
        "pi_loss": term(-taken * advantages, size, 1.0),
        "vf_loss": term(0.5 * (values[:-1] - vs).square(), size, hps.vf_loss_coeff),
        "entropy": term(-(logprobs.exp() * logprobs).sum(-1), count, -entropy_coeff),
        "cloning_loss": term(-behaviour_probs * taken, behaviour_probs.sum(), hps.cloning_coeff),
    }


DEFAULT_MODULE = "default_policy"
ALL_MODULES = "__all__"
_COUNTS = "num_agent_steps_trained", "num_env_steps_trained"


@dataclass
class _Slot:
    module: nn.Module
    forward: Callable[..., Any]
    optimiser: Optimizer
    timestep: float = 0  # Where its schedules stand.


class ImpalaLearner:
    """Trains modules on rollouts, each with its own optimiser, settings and schedules.

    A module is called as `module(observations, state, resets)`, with those fields of `Rollouts`,
    and returns logits `[T + 1, B, A]` and values `[T + 1, B]`. A logit of -inf rules an action out.
    Unlike RLlib's learner, it applies `entropy_coeff_schedule`.

    Args:
        module: One module, or a dict of them by id.
        optimiser: Makes a module's optimiser; Adam if left out. The learner sets the rate of
            the first group that is not frozen at 0, and the others keep their ratio to that.
        ranks: From `join_ranks`, to make each update on all ranks' rollouts together.
    """

    def __init__(
        self,
        module: nn.Module | Mapping[str, nn.Module] | None = None,
        hps: ImpalaLearnerHyperparameters | None = None,
        optimiser: Callable[[nn.Module], Optimizer] = lambda m: torch.optim.Adam(m.parameters()),
        ranks: Ranks = ALONE,
    ) -> None:
        self.hps = hps or ImpalaLearnerHyperparameters()
        self._make_optimiser, self._ranks = optimiser, ranks
        self._slots: dict[str, _Slot] = {}
        modules = {DEFAULT_MODULE: module} if isinstance(module, nn.Module) else module or {}
        for module_id, each in modules.items():
            self.add_module(module_id=module_id, module=each)

    def build(self) -> Self:
        """Do nothing. It exists for code written for RLlib, which calls it before use."""
        return self

    @property
    def module(self) -> dict[str, nn.Module]:
        return {module_id: slot.module for module_id, slot in self._slots.items()}

    def get_optimizer(self, module_id: str = DEFAULT_MODULE) -> Optimizer:
        return self._slot(module_id).optimiser

    def add_module(self, module_id: str, module: nn.Module) -> None:
        if module_id in self._slots or module_id == ALL_MODULES:
            raise UsageError(f"The module id {module_id!r} is taken. Choose another.")
        forward = self._ranks.joint(operator.call, module)
        optimiser = self._make_optimiser(module)
        if leading := next((group["lr"] for group in optimiser.param_groups if group["lr"]), 0):
            for group in optimiser.param_groups:
                group.setdefault("rate_ratio", group["lr"] / leading)
        self._slots[module_id] = _Slot(module, forward, optimiser)

    def remove_module(self, module_id: str) -> None:
        self._slot(module_id)
        del self._slots[module_id]

    def update(self, batch: Rollouts | Mapping[str, Rollouts]) -> dict[str, dict[str, float]]:
        """Make one gradient step on each module that `batch` has rollouts for.

        Returns:
            Each module's losses under its id, and the steps trained on under `__all__`.
        """
        batches = batch if isinstance(batch, Mapping) else {DEFAULT_MODULE: batch}
        slots = {module_id: self._slot(module_id) for module_id in batches}
        results, steps = {}, [0]
        for module_id, rollouts in batches.items():
            if not isinstance(rollouts, Rollouts):
                raise UsageError(f"`update` takes `Rollouts`, got {type(rollouts).__name__}.")
            slot, hps = slots[module_id], self.hps.get_hps_for_module(module_id)
            if hps.recurrent_seq_len and hps.recurrent_seq_len != len(rollouts.actions):
                raise ShapeError(
                    f"recurrent_seq_len is {hps.recurrent_seq_len}, but these rollouts have "
                    f"{len(rollouts.actions)} steps. Cut them to that length, each with its state."
                )
            outputs = slot.forward(rollouts.observations, rollouts.state, rollouts.resets)
            if not is_sequence(outputs) or len(outputs) != 2:
                raise ShapeError(f"A module must return (logits, values), got {outputs!r:.60}.")
            logits, values = outputs
            rollouts.check_actions(logits.shape[-1])
            entropy_coeff = Scheduler(hps.entropy).value(slot.timestep)
            terms = impala_terms(logits, values, rollouts, hps, entropy_coeff)
            if hps.sum_losses:  # RLlib descends the sums, and reports them divided by B.
                width = sum(self._ranks.gather(rollouts.actions.shape[1]))
                for name in ("pi_loss", "vf_loss"):
                    terms[name] = terms[name]._replace(weight=terms[name].weight * width)
            loss, results[module_id] = joined_loss(terms, self._ranks)
            rate = Scheduler(hps.learning_rate).value(slot.timestep)
            descend(slot.optimiser, loss, rate, hps.grad_clip)
            steps.append(int(rollouts.learned_steps().sum()))
        # Modules that act in one environment share its steps.
        results[ALL_MODULES] = dict(zip(_COUNTS, (sum(steps), max(steps)), strict=True))
        return reduce_impala_results(self._ranks.gather(results))

    def additional_update_for_module(
        self, *, module_id: str, hps: ImpalaLearnerHyperparameters | None = None, timestep: float
    ) -> dict[str, float]:
        """Advance a module's schedules to `timestep`, and return their current values.

        As in RLlib, each module uses its own schedules. So `hps`, if given, must agree with them.
        """
        slot, own = self._slot(module_id), self.hps.get_hps_for_module(module_id)
        asked = own if hps is None else hps.get_hps_for_module(module_id)
        if (asked.entropy, asked.learning_rate) != (own.entropy, own.learning_rate):
            raise UsageError(
                f"`hps` has other schedules than the learner's for {module_id!r}. "
                "Pass the learner's own `hps`, or assign the new ones to `learner.hps`."
            )
        now = {
            "curr_entropy_coeff": Scheduler(own.entropy).value(timestep),
            "curr_lr": Scheduler(own.learning_rate).value(timestep),
        }
        slot.timestep = timestep
        return now

    def get_state(self) -> dict[str, Any]:
        """A copy of each module's weights, optimiser and place in its schedules."""
        return {
            module_id: deepcopy((s.module.state_dict(), s.optimiser.state_dict(), s.timestep))
            for module_id, s in self._slots.items()
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        for module_id, (weights, optimiser, timestep) in state.items():
            slot = self._slot(module_id)
            slot.module.load_state_dict(weights)
            slot.optimiser.load_state_dict(deepcopy(optimiser))
            slot.timestep = timestep

    def _slot(self, module_id: str) -> _Slot:
        check_choice("module", module_id, self._slots)
        return self._slots[module_id]


def reduce_impala_results(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The mean of each leaf over `results`, except that the step counts in `__all__` are summed."""
    if not results:
        raise UsageError("There are no results to reduce.")
    return _reduce(results, ())


def _reduce(parts: Sequence[Any], path: tuple[str, ...]) -> Any:
    if len({frozenset(part) if isinstance(part, Mapping) else None for part in parts}) > 1:
        raise UsageError(f"The results differ in their keys under {list(path)}.")
    if isinstance(parts[0], Mapping):
        return {key: _reduce([part[key] for part in parts], (*path, key)) for key in parts[0]}
    if path in [(ALL_MODULES, name) for name in _COUNTS]:
        return sum(parts)
    return sum(parts) / len(parts)
