"""Masks over padded sequences, and losses under those masks. A mask is true on real steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pong_mcts.errors import UsageError, check_count
from pong_mcts.spec import NUM_ACTIONS


def is_sequence(data: Any) -> bool:
    """True for a list or a tuple."""
    return isinstance(data, list | tuple)


def as_tensor(values: Any, device: torch.device | None = None) -> Tensor:
    """A tensor as it is, or a copy of an array, which may be reversed or read-only."""
    return (
        values if isinstance(values, Tensor) else torch.as_tensor(np.array(values), device=device)
    )


def as_lengths(lengths: Tensor | Sequence[int]) -> Tensor:
    """int64 `[n]` from `[n]` or `[n, 1]` whole numbers, none of them negative."""
    found = as_tensor(lengths) if isinstance(lengths, np.ndarray) else torch.as_tensor(lengths)
    if not (found.ndim == 1 or (found.ndim == 2 and found.shape[1] == 1)):
        raise UsageError(f"lengths must have shape [n] or [n, 1], got {list(found.shape)}.")
    whole = found.long()
    if (whole != found).any():
        raise UsageError(f"lengths must be whole numbers, got {found[whole != found][0].item()}.")
    if (whole < 0).any():
        raise UsageError(f"lengths must not be negative, got {whole.min().item()}.")
    return whole.flatten()


def sequence_mask(
    lengths: Tensor | Sequence[int], max_len: int | None = None, *, pad_to_max_len: bool = False
) -> Tensor:
    """bool `[n, width]`, true on the first `lengths[i]` steps of row `i`.

    Args:
        lengths: `[n]` or `[n, 1]`. The mask is on its device.
        max_len: An upper limit on the width, which is otherwise the longest length.
        pad_to_max_len: Make the width `max_len` even if every sequence is shorter.
    """
    lengths = as_lengths(lengths)
    width = int(lengths.max()) if len(lengths) else 0
    if max_len is not None:
        max_len = max_len.item() if isinstance(max_len, Tensor) else max_len
        check_count("max_len", max_len, 0)
        width = max_len if pad_to_max_len else min(width, max_len)
    elif pad_to_max_len:
        raise UsageError("pad_to_max_len needs a max_len.")
    return torch.arange(width, device=lengths.device) < lengths[:, None]


class Term(NamedTuple):
    """One term of a loss.

    Attributes:
        mean: A scalar.
        size: The number of elements in the mean. Distributed training weights the ranks by it.
        weight: Its weight in the total loss. With 0, the term is only logged.
    """

    mean: Tensor
    size: Tensor | float
    weight: float = 1.0

    @classmethod
    def mean_of(cls, values: Tensor, mask: Tensor, weight: float = 1.0) -> "Term":
        """The mean of `values` where `mask` is true, or zero if it is all false."""
        return cls(values.where(mask, 0).sum() / mask.sum().clamp(min=1), mask.sum(), weight)


def floored(logits: Tensor) -> Tensor:
    """With a very low logit for -inf, which rules an action out but makes 0 * -inf a NaN."""
    return logits.clamp(min=max(-1e9, torch.finfo(logits.dtype).min / 2))


def search_targets(actions: Tensor, visit_counts: Tensor | None) -> Tensor:
    """`[B, T, A]` probabilities: the search's visit shares, or the action where it has none."""
    taken = F.one_hot(actions, NUM_ACTIONS).float()
    if visit_counts is None:
        return taken
    visits = visit_counts.sum(dim=-1, keepdim=True)
    return torch.where(visits > 0, visit_counts / visits.clamp(min=1), taken)


def cloning_loss(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Mean cross-entropy over real steps.

    Args:
        logits: `[B, T, A]` float, unnormalised.
        targets: `[B, T]` int64 actions, or `[B, T, A]` float probabilities.
        mask: `[B, T]` bool, false on padding.

    Returns:
        A scalar; zero when every step is padding.
    """
    # Padding may hold NaN, which would survive a multiplication by zero. Indexing by the mask
    # would make every update wait for a GPU.
    real = mask[..., None]
    logits = floored(logits.where(real, 0)).flatten(0, -2)
    targets = targets.where(real if targets.ndim > mask.ndim else mask, 0).flatten(0, mask.ndim - 1)
    return Term.mean_of(F.cross_entropy(logits, targets, reduction="none"), mask.flatten()).mean
