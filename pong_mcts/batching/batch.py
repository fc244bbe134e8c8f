"""`Batch` and `DataLabels`, and how they are made from the columns of consecutive steps.

Other people's training loops can move, cut and join them.
"""

import json
import math
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cache, wraps
from typing import Any, Self, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pong_mcts.dataset.configs import REPLAY, bundled_games
from pong_mcts.dataset.games import IDS_APART
from pong_mcts.dataset.source import EXPERT_FILE, Source
from pong_mcts.errors import PongError, ShapeError, UsageError, check_fraction
from pong_mcts.game.log import GameLog
from pong_mcts.migrations import model_header
from pong_mcts.ops.returns import returns_to_go
from pong_mcts.runtime.cache import remembered_sha256
from pong_mcts.spec import COURT_SHAPE, EXPERT_WEIGHTS, FRAME_SHAPE, HIDDEN_SHAPE

MAX_BATCH_BYTES = 8 * 2**30
# The lists of `DataLabels`: those with an entry for each labelled step, and the types of all.
_BY_STEP = "scores", "advantages"
_LISTS = dict.fromkeys((*_BY_STEP, "rewards"), torch.float32) | {"steps": torch.int64}

DISCOUNT = 0.99
IGNORE_INDEX = -100  # What `cross_entropy` skips by default.

EXPERT_DISCOUNT = 0.995
# The discount of the self-taught agent, by its number of updates. It played the release's `replay`
# and then, with the first of these discounts, `medium`.
_UPDATES, _DISCOUNTS = (2343.75, 9375), (0.98, 0.99)
_FIRST_SELF_TAUGHT_ID = 1000

Columns = Mapping[str, np.ndarray]
Kind = TypeVar("Kind", bound=type)


def check_batch_bytes(size: int, way_out: str) -> None:
    """Call before making a batch that would take `size` bytes."""
    if size > MAX_BATCH_BYTES:
        raise UsageError(
            f"A batch would take {size / 2**30:,.1f} GiB, past the limit of 8 GiB. {way_out}"
        )


def step_bytes(frames: int, hidden_state: bool = False, cropped: bool = False) -> int:
    """The size of one step in a batch, with that many `frames`, less its small columns."""
    pixels = math.prod(COURT_SHAPE if cropped else FRAME_SHAPE)
    return int(frames) * pixels + hidden_state * 4 * math.prod(HIDDEN_SHAPE)


def is_mps() -> bool:
    """Whether the accelerator is Apple's, which shares the CPU's memory and cannot pin it."""
    return torch.backends.mps.is_available()


@dataclass(eq=False)
class TensorFields:
    """A dataclass whose tensors can be moved, pinned and compared together."""

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self, **{f.name: _mapped(getattr(self, f.name), change) for f in fields(self)}
        )

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A copy with every tensor on `device`."""
        target = torch.device(device)  # Refuses a dtype, which would spoil the integer fields.
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A pinned copy. `DataLoader(pin_memory=True)` calls this. On MPS it is not pinned."""
        if is_mps():
            return self
        return self._map(lambda tensor: tensor.contiguous().pin_memory())

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, TensorFields):
        return value._map(change)
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple) and not (value and isinstance(value[0], int | float)):
        return type(value)(_mapped(item, change) for item in value)
    return value


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)


def also_from_mapping(kind: Kind) -> Kind:
    """Let a dataclass be made as `kind(mapping)`, which is how frameworks rebuild a batch.

    A field that has no default and is not in the mapping is `None`.
    """
    init = kind.__init__  # type: ignore[misc]
    required = dict.fromkeys(
        f.name for f in fields(kind) if f.default is f.default_factory is MISSING
    )

    @wraps(init)
    def from_either(self: object, *args: Any, **named: Any) -> None:
        if len(args) == 1 and not named and isinstance(args[0], Mapping):
            init(self, **required | dict(args[0]))
        else:
            init(self, *args, **named)

    kind.__init__ = from_either  # type: ignore[misc]
    return kind


@dataclass(eq=False)
class TensorMapping(TensorFields, Mapping[str, Any]):
    """A batch that is also a mapping of the fields that it has. Its `len` is still `B`."""

    def __iter__(self) -> Iterator[str]:
        held = {f.name: getattr(self, f.name) for f in fields(self)}
        return (k for k, v in held.items() if v is not None and not (type(v) is dict and not v))

    def __getitem__(self, key: str) -> Any:
        if not isinstance(key, str) or key not in iter(self):
            raise KeyError(key)
        return getattr(self, key)

    # The inherited views would take their length from `len`.
    def keys(self) -> KeysView[str]:
        return dict.fromkeys(self).keys()

    def values(self) -> ValuesView[Any]:
        return dict(self).values()

    def items(self) -> ItemsView[str, Any]:
        return dict(self).items()


@also_from_mapping
@dataclass(eq=False)
class DataLabels(TensorFields, Mapping[str, Any]):
    """A batch's labels, readable as attributes or keys. Padding and burn-in are not labelled.

    Attributes:
        scores: For each labelled step, sequence by sequence: the discounted return-to-go.
        advantages: The return to the next point, under the search's own discount, minus the
            search's root value. Without root values, the score minus the batch's mean score.
        rewards: For each sequence, its labelled steps' summed reward.
        steps: For each sequence, the index of its first step in its game.
        target_ids: int64 `[B, T]`, the action, or -100 on unlabelled steps.
        assistant_mask: int64 `[B, T]`, 1 on labelled steps.
        advantage_mask: float32 `[B, T]`, the advantages as a padded tensor.
        create_step_mask: int32 `[B, T]`, the training step of the policy that acted.
        per_token_logprobs: float32 `[B, T]`, the behaviour log-probability.
    """

    scores: list[float]
    advantages: list[float]
    rewards: list[float]
    steps: list[int]
    target_ids: Tensor
    assistant_mask: Tensor
    advantage_mask: Tensor
    create_step_mask: Tensor
    per_token_logprobs: Tensor | None = None

    def __getitem__(self, key: str) -> Any:
        if key not in self.__dataclass_fields__:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dataclass_fields__)

    def __len__(self) -> int:
        return len(self.__dataclass_fields__)


class LabelTensors(dict[str, Tensor]):
    """`DataLabels` as tensors that all begin with `B`, so that batches can be cut and joined.

    `scores` and `advantages` are `[B, T]`, and `rewards` and `steps` `[B]`. What the data lacks is
    absent. Keys are also attributes.
    """

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    @classmethod
    def of(cls, labels: DataLabels) -> Self:
        mask = labels.assistant_mask.bool()
        tensors = cls({name: value for name, value in labels.items() if isinstance(value, Tensor)})
        for name, dtype in _LISTS.items():
            if labels[name] or isinstance(labels[name], _Present):
                flat = torch.tensor(labels[name], dtype=dtype, device=mask.device)
                by_step = name in _BY_STEP
                tensors[name] = (
                    flat.new_zeros(mask.shape).masked_scatter(mask, flat) if by_step else flat
                )
        return tensors


class _Present(list[Any]):
    """A label that the data has, even if no step is labelled.

    Accelerate receives a batch into one of unset memory, whose keys must not depend on its mask.
    """


def labels_from(tensors: Mapping[str, Tensor]) -> DataLabels:
    """Undo `LabelTensors.of`."""
    mask, fields = tensors["assistant_mask"].bool(), dict[str, Any](tensors)
    for name in _LISTS:
        if (values := tensors.get(name)) is None:
            fields[name] = []
        else:
            fields[name] = _Present((values[mask] if name in _BY_STEP else values).tolist())
    return DataLabels(**fields)


@also_from_mapping
@dataclass(eq=False)
class Batch(TensorMapping):
    """`B` sequences, padded with zeros to `T` steps. A field that the data lacks is `None`.

    It is also a mapping, for `model(**batch)`. In that mapping, `labels` holds only tensors.

    Attributes:
        observations: uint8 `[B, T, frame_stack, 96, 96, 3]`, oldest first, or
            `[B, T, frame_stack, 72, 96]` if `cropped`.
        lengths: int64 `[B]`, burn-in included.
        episode_ids: int64 `[B]`.
        rewards, terminated, truncated: `[B, T]`, what each step's action led to.
        actions: int64 `[B, T]`. Unlike `labels.target_ids`, it covers burn-in.
        hidden_states: float32 `[B, T, 64, 6, 6]`.
        visit_counts, root_values: int32 `[B, T, A]` and float32 `[B, T]`, from the search.
        search_paths: int8 `[B, T, 8]`, the search's principal variation, and -1 past its end.
        returns_to_go: float32 `[B, T]`, the undiscounted rest of the game, the step's own reward
            included. A collate function fills it only if every sequence ends its game.
        timesteps: int64 `[B, T]`, each step's index in its game.
        columns: The extra columns that the loader was asked for, each `[B, T, ...]`.
        points: bool `[B, T]`, true where the step ended a rally, even if the rewards were shaped.
            If the frames do not show the score, each reward of 1 or -1 counts as a point. `None`
            without rewards, or if they were shaped and the frames do not show the score.
    """

    observations: Tensor
    lengths: Tensor
    episode_ids: Tensor | None
    rewards: Tensor | None
    terminated: Tensor | None
    truncated: Tensor | None
    actions: Tensor
    labels: DataLabels
    hidden_states: Tensor | None = None
    visit_counts: Tensor | None = None
    root_values: Tensor | None = None
    search_paths: Tensor | None = None
    returns_to_go: Tensor | None = None
    timesteps: Tensor | None = None
    columns: dict[str, Tensor] = field(default_factory=dict)
    points: Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.observations, Tensor | np.ndarray):
            return  # Accelerate first sends a batch that holds only shapes and types.
        if isinstance(self.labels, dict):
            self.labels = labels_from(self.labels)
        shape = self.observations.shape
        if shape[:2] != self.actions.shape or shape[3:] not in (FRAME_SHAPE, COURT_SHAPE):
            raise ShapeError(
                f"observations must be [B, T, frame_stack, 96, 96, 3] with [B, T] = "
                f"{list(self.actions.shape)}, got {list(shape)}."
            )

    @property
    def mask(self) -> Tensor:
        """bool `[B, T]`, false on padding. For a loss use `labels.assistant_mask`."""
        steps = torch.arange(self.actions.shape[1], device=self.lengths.device)
        return steps < self.lengths.view(-1, 1)

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return LabelTensors.of(value) if isinstance(value, DataLabels) else value


@dataclass(frozen=True)
class Returns:
    """How rewards are summed. The fields are `make_loader`'s arguments."""

    discount: float
    stop_at_points: bool
    root_discount: float | None

    def __post_init__(self) -> None:
        check_fraction("discount", self.discount)
        if self.root_discount is not None:
            check_fraction("root_discount", self.root_discount)

    def of(self, steps: Columns, player_discount: float = EXPERT_DISCOUNT) -> dict[str, np.ndarray]:
        """The `score` of some consecutive steps; with points and root values, their `advantage`."""
        rewards, points = steps["reward"], steps.get("point")
        stops = points if self.stop_at_points else None
        found = {"score": returns_to_go(rewards, self.discount, stops)}
        if points is None or (values := steps.get("root_value")) is None:
            return found
        if not (points[-1] or ("terminated" in steps and steps["terminated"][-1])):
            # The rally goes on after the last step, whose value stands in for the rest of it.
            rewards = np.append(rewards[:-1], values[-1])
        given = self.root_discount
        discount = _released_discounts(steps, player_discount) if given is None else given
        return found | {"advantage": returns_to_go(rewards, discount, points) - values}


def _released_discounts(steps: Columns, otherwise: float) -> np.ndarray | float:
    """Each step's discount, if these are the self-taught agent's root values in the release."""
    episode = int(steps["episode_id"][0]) % IDS_APART if "episode_id" in steps else 0
    log = _self_taught_games().get(episode) if episode >= _FIRST_SELF_TAUGHT_ID else None
    if log is None or log.search is None or "step" not in steps:
        return otherwise
    rows = slice(steps["step"][0], steps["step"][-1] + 1)
    logged, values = log.search.root_values[rows], steps["root_value"]
    # If `label` ran the same search again, floating-point error has changed a few values.
    if logged.shape != values.shape or (logged == values).mean() < 0.5:
        return otherwise
    updates = 0 if log.created_at_steps is None else log.created_at_steps[rows]
    return np.interp(updates, _UPDATES, _DISCOUNTS)


@cache
def _self_taught_games() -> dict[int, GameLog]:
    return {log.plan.episode_id: log for log in bundled_games(["medium", REPLAY])}


def player_discount(source: Source | None) -> float:
    """The discount of the world model whose weights `source` holds, or else the expert's."""
    player = source and source.manifest.get("expert_sha256")
    if source and player and player != remembered_sha256(EXPERT_WEIGHTS):  # Spares a download.
        with (
            suppress(PongError, SafetensorError, LookupError, TypeError, ValueError),
            safe_open(source.path(EXPERT_FILE), "np") as file,
        ):
            header = model_header(json.loads(file.metadata()["pong_mcts"]))
            return float(header["config"]["discount"])
    return EXPERT_DISCOUNT


def assemble(
    observations: Tensor,
    columns: Columns,
    lengths: np.ndarray,
    labelled: np.ndarray,
    extra: Columns | None = None,
) -> Batch:
    """Compute the labels and wrap everything as tensors.

    Args:
        columns: `[B, T, ...]`, zero on padding: any of `BATCHED`, with `score` for the
            discounted return-to-go, `return_to_go`, `point`, and `advantage` if it is known.
        lengths: `[B]`.
        labelled: `[B, T]` bool, false on padding and burn-in.
    """

    def whole(name: str) -> Tensor | None:
        return torch.from_numpy(columns[name]) if name in columns else None

    def masked(values: np.ndarray | None, dtype: type[np.generic], fill: int = 0) -> Tensor:
        return torch.from_numpy(
            np.where(labelled, 0 if values is None else values, fill).astype(dtype)
        )

    scores, advantages = columns.get("score"), columns.get("advantage")
    if advantages is None and scores is not None:
        advantages = scores - scores[labelled].mean()
    rewards, logprobs = columns.get("reward"), columns.get("behaviour_logprob")
    labels = DataLabels(
        scores=[] if scores is None else scores[labelled].tolist(),
        advantages=[] if advantages is None else advantages[labelled].tolist(),
        rewards=[] if rewards is None else (rewards * labelled).sum(axis=1).tolist(),
        steps=columns["step"][:, 0].tolist() if "step" in columns else [],
        target_ids=masked(columns["action"], np.int64, IGNORE_INDEX),
        assistant_mask=torch.from_numpy(labelled.astype(np.int64)),
        advantage_mask=masked(advantages, np.float32),
        create_step_mask=masked(columns.get("created_at_step"), np.int32),
        per_token_logprobs=None if logprobs is None else masked(logprobs, np.float32),
    )
    episode_ids = whole("episode_id")
    return Batch(
        observations=observations,
        lengths=torch.from_numpy(lengths),
        episode_ids=None if episode_ids is None else episode_ids[:, 0].clone(),
        rewards=whole("reward"),
        terminated=whole("terminated"),
        truncated=whole("truncated"),
        actions=torch.from_numpy(columns["action"]),
        labels=labels,
        hidden_states=whole("hidden_state"),
        visit_counts=whole("visit_counts"),
        root_values=whole("root_value"),
        search_paths=whole("search_path"),
        returns_to_go=whole("return_to_go"),
        timesteps=whole("step"),
        columns={name: torch.from_numpy(values) for name, values in (extra or {}).items()},
        points=whole("point"),
    )
