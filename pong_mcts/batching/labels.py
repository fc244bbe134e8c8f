"""`DataLabels`, with AgentCPM's fields, and the moving and comparing that `Batch` shares."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

IGNORE_INDEX = -100  # What `cross_entropy` skips by default.


@dataclass(eq=False)
class TensorFields:
    """A dataclass whose tensors can be moved, pinned and compared together."""

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed = {
            name: change(value) if isinstance(value, Tensor) else value._map(change)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | TensorFields)
        }
        return replace(self, **changed)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """A copy with every tensor on `device`."""
        target = torch.device(device)  # Refuses a dtype, which would spoil the integer fields.
        return self._map(lambda tensor: tensor.to(target, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """A pinned copy. `DataLoader(pin_memory=True)` calls this."""
        return self._map(lambda tensor: tensor.contiguous().pin_memory())

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(_same(getattr(self, f.name), getattr(other, f.name)) for f in fields(self))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)


@dataclass(eq=False)
class DataLabels(TensorFields, Mapping[str, Any]):
    """A batch's labels, by attribute or by key. Padding and burn-in steps have none.

    Attributes:
        scores: For each labelled step, sequence by sequence: the discounted return-to-go.
        advantages: The score minus the search's root value; without one, minus the batch's mean.
        rewards: For each sequence, its labelled steps' summed reward.
        steps: For each sequence, the index of its first step in its game.
        target_ids: int64 `[B, T]`, the action; otherwise -100.
        assistant_mask: int64 `[B, T]`, 1 on labelled steps.
        advantage_mask: float32 `[B, T]`, the advantage itself.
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
