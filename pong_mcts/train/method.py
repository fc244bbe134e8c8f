"""`Method`: what the loop asks of an algorithm, and what it hands to it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static, isabstract, isfunction, isroutine, signature
from itertools import chain, islice, repeat
from numbers import Real
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import torch
from pydantic import Field
from torch import Tensor, nn

from pong_mcts.batching.batch import Batch, TensorFields
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.modules import can_pin, device_of, unwrapped
from pong_mcts.nets.optimiser import Backlog, Muon, descend, learning_rate, weighted_sum
from pong_mcts.nets.policy import CustomPolicy, PolicyConfig, PolicyNetwork, new_policy
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.ops.losses import Term, search_targets
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.train.settings import Settings, shown
from pong_mcts.train.stage import Stage

_SAVE_EVERY = 500  # Batches between the checkpoints that a run resumes from.
_VALIDATION_BATCHES = 20
_DATA_DEFAULTS = "EXPERT_DEFAULTS", "EXPLORING_DEFAULTS"

# Learns from a batch, given the steps done before it, and returns the numbers to log.
Update: TypeAlias = Callable[[Any, int], Mapping[str, Tensor | float]]
Temperature = Annotated[
    float | None, Field(ge=0, le=100, description="The sampling temperature in play; 0 is greedy.")
]


@dataclass
class Training:
    """A run under way, as `Method.batches` and `Method.updater` get it.

    Attributes:
        run: It has the run's `folder` and `id`.
        loader: This rank's batches, from `Method.loader`. A method that plays has none.
        step: The steps that had been done when the run was started or resumed.
        results: What is added here goes into the run's results.
    """

    network: Any
    optimiser: torch.optim.Optimizer
    run: Stage
    ranks: Ranks
    device: torch.device
    loader: Loader[Any] | None = None
    step: int = 0
    results: dict[str, Any] = field(default_factory=dict)
    backlog: Backlog = field(init=False)

    def __post_init__(self) -> None:
        self.backlog = Backlog(self.device)


class Method(Settings):
    """An algorithm: its settings as fields, and its batches, network, loss, optimiser and agent.

    Only `losses` is required. The other defaults train a feed-forward policy on single steps.

    A hook may keep state on `self`, in names that begin with an underscore. A checkpoint holds its
    numbers, tensors, random generators and `state_dict`s, but no classes and no object's text, so
    make any object that `agent` uses in `network`. Evaluations run on a copy of the method.

    Attributes:
        CONFIG: The dataset config that it reads by default, or `None` if it plays its own games.
        COLUMNS: The columns that it needs, besides frames and actions.
        TAKES_NETWORK: Whether it can train a network that is passed to `fit`.
        CROPPED: Whether its batches hold cropped frames (see `make_loader`), which load faster.
            A subclass with code of its own gets whole frames unless it sets this again, and so
            does a network that is passed to `fit`.
        SAMPLES: Whether its player gives logits, which are sampled at temperature 0.25. If not,
            it plays the highest score. The setting `temperature` comes before either.
        EXPERT_DEFAULTS: Other defaults for some settings, if the mean return of the games that it
            trains on is above 15. A default that a subclass gives such a setting holds on any data.
        EXPLORING_DEFAULTS: The same, if it needs the column `behaviour_logprob` and most of the
            data's actions had a probability below a half. They come first.
        ROUND: The number of updates on each batch of the loader.
        UNIT: What `steps` counts: `update`, or `step` for steps of play.
        UNUSED_HOOKS: The hooks that it never calls. A subclass that overrides one is refused.
    """

    CONFIG: ClassVar[str | None] = "light"
    COLUMNS: ClassVar[tuple[str, ...]] = ()
    TAKES_NETWORK: ClassVar[bool] = True
    CROPPED: ClassVar[bool] = False
    SAMPLES: ClassVar[bool] = False
    EXPERT_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    EXPLORING_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    ROUND: ClassVar[int] = 1
    UNIT: ClassVar[str] = "update"
    UNUSED_HOOKS: ClassVar[tuple[str, ...]] = ()

    games: int | None = Field(None, ge=1, description="Train on only N games.")
    spread: bool = Field(
        False,
        description="Those N games are spread evenly over the split, unless this is turned off.",
    )
    temperature: Temperature = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = vars(cls)
        has_code = any(isroutine(v) for name, v in own.items() if not name.startswith("_"))
        has_mixin = not all(issubclass(base, Method) for base in cls.__bases__)
        if "CROPPED" not in own and (has_code or has_mixin):
            cls.CROPPED = False
        for name in _DATA_DEFAULTS:
            inherited = getattr(cls, name)
            if replaced := inherited.keys() & _declared_after(cls, name):
                setattr(cls, name, {k: v for k, v in inherited.items() if k not in replaced})

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Keep an inherited setting's default, which pydantic replaces by a hook of its name."""
        for name in SHARED_NAMES & cls.model_fields.keys():
            if isfunction(cls.model_fields[name].default):
                for base in reversed(cls.__bases__):
                    if field := getattr(base, "model_fields", {}).get(name):
                        cls.model_fields[name] = field
                cls.model_rebuild(force=True)

    def label(self, name: str) -> str:
        """Its name in tables: `name`, followed by the settings that are not the defaults."""
        defaults = self.defaults()
        changed = {k for k, value in self if value != defaults[k]}
        # If a default follows the data, any value that was given for it may be another.
        fixed = self.model_fields_set & following_data(type(self))
        return " ".join([name, *shown(self, changed | fixed)])

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """These settings, with `defaults` in place of those that were not given."""
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})

    def needs(self) -> tuple[str, ...]:
        """`COLUMNS`, and any further columns that these settings need."""
        return self.COLUMNS

    def for_games(self, returns: Mapping[int, float]) -> tuple[Self, list[int]]:
        """Given each game's return by its id, the settings to train with and the games to use."""
        return self, list(returns)

    def adapted(self, columns: Collection[str]) -> Self:
        """These settings, with those filled in that depend on the data's columns."""
        return self

    def for_gumbel(self) -> Self:
        """These settings, adapted to data from Gumbel search, whose visit counts are no policy."""
        return self

    def starting_from(self, checkpoint: Checkpoint) -> Self:
        """These settings, adapted to the model that `fit`'s `init` names."""
        return self

    def loader(self) -> partial[Loader[Any]]:
        """A `partial` of a loader. The loop adds the data, and by default the seed and 4 frames."""
        return partial(make_loader, batch_size=self.batch, window=1)

    def network(self, own: nn.Module | None) -> nn.Module:
        """Everything that is trained, with random weights. `own` is `fit`'s `network`, if any."""
        return new_policy(PolicyConfig(sparse_encoder=self.sparse_encoder), own)

    def optimiser(self, network: Any) -> torch.optim.Optimizer:
        """Any torch optimiser. Its learning rate is the peak of the schedule in `rate`.

        Parameter groups keep the ratios of their rates, and a group whose rate is 0 stays frozen.
        """
        return Muon(network, self.weight_decay, self.newton_schulz_steps, self.learning_rate)

    def player(self, network: Any) -> nn.Module:
        """The part of the network that maps stacks of frames to logits or action values."""
        return network

    def agent(self, network: Any) -> Any:
        """How the trained network plays: anything that `evaluate` takes.

        By default it is `player`, which plays as `SAMPLES` and `temperature` say.
        """
        return with_temperature(self, policy_network(self, network))

    def calibrate(self, network: Any, batches: Sequence[Any]) -> None:
        """Called before training with the first batch of each rank."""

    def rate(self, step: int) -> float:
        """The learning rate of update number `step`."""
        return learning_rate(self.learning_rate, step, self.steps)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        """Move a batch from the loader to where `prepare` needs it."""
        if isinstance(batch, TensorFields):  # Ours are copied without waiting for the device.
            return batch.to(device, non_blocking=can_pin(device))
        return batch.to(device)

    def prepare(self, network: Any, batch: Any) -> Any:
        """Preprocess `batch`. `losses` gets the result, in each of the next `ROUND` updates."""
        return batch

    def batches(self, training: Training) -> Iterator[Any]:
        """What `losses` gets in each update, from `training.step` until `steps`.

        By default they come from `loader`, through `to_device` and `prepare`, and each is used
        `ROUND` times. A method that plays its own games yields those here. A checkpoint does not
        hold a generator's variables, so write what must last into `training.run.folder`.
        """
        assert training.loader is not None
        training.loader.seek(training.step // self.ROUND)
        loaded = chain.from_iterable(repeat(training.loader))
        for step in range(training.step, self.steps):
            if step == training.step or step % self.ROUND == 0:
                batch = self.to_device(next(loaded), training.device)
                batch = self.prepare(training.network, batch)
            yield batch

    def validation_batches(self, network: Any, loader: Loader[Any]) -> Iterable[Any]:
        """What `losses` gets from the `loader` of a task's validation games. It may be nothing."""
        for batch in islice(loader, max(1, _VALIDATION_BATCHES // self.ROUND)):
            yield self.prepare(network, self.to_device(batch, device_of(network)))

    def steps_per_batch(self) -> int:
        """How much of `steps` each of `batches` counts for, such as a round's steps of play."""
        return 1

    def save_interval(self) -> int:
        """The number of `batches` between the checkpoints that a run resumes from."""
        return math.ceil(_SAVE_EVERY / self.ROUND) * self.ROUND

    def updater(self, training: Training) -> Update:
        """The function that learns from each of `batches`: one gradient step on `losses`."""
        network, ranks, check = training.network, training.ranks, training.backlog.check
        losses = ranks.joint(self.losses, network, unused=True)

        def update(batch: Any, step: int) -> Mapping[str, Tensor]:
            loss, terms = weighted_sum(checked_terms(losses(batch, step)), ranks)
            if not loss.requires_grad:
                raise UsageError(
                    f"None of the terms of `losses` ({', '.join(terms)}) has a gradient. Compute "
                    "them from `network`, without `detach` or `no_grad`."
                )
            descend(training.optimiser, loss, self.rate(step), self.max_grad_norm, check)
            self.after_update(network)
            return terms

        return update

    @abstractmethod
    def losses(self, network: Any, batch: Any, step: int) -> dict[str, Term]:
        """The loss terms of update number `step`. Their weighted sum is minimised."""

    def after_update(self, network: Any) -> None:
        """Called after each update, for example to move a target network."""

    def logits(self, player: Any, batch: Batch) -> Tensor | None:
        """`[B, T, A]`, the player's scores on held-out steps, or `None` to report no accuracy."""
        if not isinstance(unwrapped(player), PolicyNetwork):
            return None
        return player(batch.observations, batch.lengths)[0]

    def targets(self, batch: Batch) -> Tensor:
        """`[B, T, A]` probabilities, whose most likely action counts as right for the accuracy."""
        return search_targets(batch.actions, batch.visit_counts)


def _declared_after(kind: type, name: str) -> set[str]:
    """The names that `kind` and its bases define, and that override the base which sets `name`."""
    owner, names = next(base for base in kind.__mro__ if name in vars(base)), set[str]()
    for base in kind.__mro__[: kind.__mro__.index(owner)]:
        names |= {*vars(base)}
        if not issubclass(base, owner):  # Pydantic has moved a finished class's defaults.
            names |= {*getattr(base, "model_fields", ())}
    return names


def following_data(kind: type[Method]) -> set[str]:
    """The settings whose defaults depend on the data."""
    return {setting for name in _DATA_DEFAULTS for setting in getattr(kind, name)}


def policy_network(method: Method, network: nn.Module) -> nn.Module:
    """The method's player, called as our policies are."""
    player = returned(method, "player", nn.Module, network)
    is_ours = isinstance(unwrapped(player), PolicyNetwork | WorldModel)
    return player if is_ours else CustomPolicy(player)


def with_temperature(method: Method, policy: nn.Module) -> nn.Module:
    """`policy` at the method's temperature. A policy network without one samples at 0.25."""
    inner: Any = unwrapped(policy)
    if method.temperature is not None:
        inner.temperature = method.temperature
    elif isinstance(inner, PolicyNetwork) and not method.SAMPLES:
        vars(inner).setdefault("temperature", 0.0)
    return policy


def hook_of(method: Method, name: str) -> Any:
    """The hook of this name, even if the method has a setting of that name too."""
    return getattr_static(type(method), name).__get__(method, type(method))


def returned(method: Method, hook: str, kind: Any, *arguments: Any) -> Any:
    """What the hook of this name returns, which must be an instance of `kind`."""
    if not isinstance(result := hook_of(method, hook)(*arguments), kind):
        wanted = "torch.nn.Module" if kind is nn.Module else kind.__name__
        raise UsageError(f"`{hook}` must return a {wanted}, got {type(result).__name__}.")
    return result


def checked_terms(terms: Any) -> dict[str, Term]:
    """What `losses` returned, if it is a dict of terms that can be summed and logged."""
    if not (isinstance(terms, Mapping) and terms):
        raise UsageError(
            f"`losses` must return a dict of `Term(mean, size)`, by name. It gave {terms!r:.80}."
        )
    check_logged_names(terms)
    for name, term in terms.items():
        where = f"The term {name!r} of `losses`"
        if not isinstance(term, Term):
            raise UsageError(f"{where} must be a `Term(mean, size)`, got {type(term).__name__}.")
        for part, value in zip(term._fields, term, strict=True):
            if isinstance(value, Tensor) and value.numel() != 1:
                raise UsageError(
                    f"{where} has a {part} of shape {list(value.shape)}. Reduce it to one number."
                )
            if not isinstance(value, Tensor if part == "mean" else Tensor | Real):
                wanted = "tensor" if part == "mean" else "number"
                raise UsageError(f"{where} needs a {wanted} as its {part}, got {value!r:.80}.")
    return {
        name: Term(*(x.reshape(()) if getattr(x, "ndim", 0) else x for x in term))
        for name, term in terms.items()
    }


def check_logged_names(names: Collection[Any]) -> None:
    """Refuse a name that the curve and `callback` use for something else."""
    ours = {"step", "mean_return", *(f"validation_{name}" for name in names)}
    for name in names:
        if not isinstance(name, str) or name in ours:
            raise UsageError(
                f"A loss term cannot be named {name!r}. Use text, other than `step`, `mean_return` "
                "and `validation_` before another term's name, which the curve uses itself."
            )


# Hooks that are called only through `hook_of`, so that a setting may have the same name.
SHARED_NAMES = {"agent", "batches", "optimiser", "save_interval", "starting_from"}
SHARED_NAMES |= {"label", "steps_per_batch", "updater", "validation_batches"}
HOOKS = [
    name
    for name, value in (vars(Settings) | vars(Method)).items()
    if isfunction(value) and not name.startswith(("_", "model_"))
]


def check_hooks(kind: type[Method]) -> None:
    """Refuse a class with a hook that could not be called, or that never would be."""
    if isabstract(kind):
        missing = " and ".join(f"`{hook}`" for hook in sorted(kind.__abstractmethods__))
        raise UsageError(f"{kind.__name__} must define {missing}.")
    if isroutine(getattr(kind, "optimizer", None)) and kind.optimiser is Method.optimiser:
        raise UsageError(
            f"`{kind.__name__}.optimizer` would never be called. Spell it `optimiser`."
        )
    for name in sorted(following_data(kind) - kind.model_fields.keys()):
        raise UsageError(
            f"{kind.__name__} has a default for `{name}` on some data, but no such setting. "
            f"Choose from: {', '.join(kind.model_fields)}."
        )
    base = next(base for base in kind.__mro__ if "UNUSED_HOOKS" in vars(base))
    for hook in kind.UNUSED_HOOKS:
        if getattr(kind, hook) != getattr(base, hook):
            raise UsageError(
                f"`{kind.__name__}.{hook}` would do nothing, because {base.__name__} never calls "
                "it. Override `updater` or `batches` to call it, and set `UNUSED_HOOKS = ()`."
            )
    for hook in HOOKS:
        if not callable(found := getattr(kind, hook)):
            raise UsageError(f"`{kind.__name__}.{hook}` must be a method, got {found!r:.80}.")
        wanted = signature(getattr(Method, hook)).parameters
        try:
            if found is not getattr(Method, hook) and isfunction(getattr_static(kind, hook)):
                signature(found, follow_wrapped=False).bind(*wanted)
        except TypeError:
            raise UsageError(
                f"`{kind.__name__}.{hook}` takes ({', '.join(signature(found).parameters)}), but "
                f"it is called with ({', '.join(wanted)})."
            ) from None
