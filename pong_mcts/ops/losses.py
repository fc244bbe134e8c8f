"""Losses over padded batches."""

from torch import Tensor
from torch.nn import functional as F


def cloning_loss(
    logits: Tensor, targets: Tensor, mask: Tensor, divisor: Tensor | None = None
) -> Tensor:
    """Mean cross-entropy over real steps.

    Args:
        logits: `[B, T, A]` float, unnormalised.
        targets: `[B, T]` int64 actions, or `[B, T, A]` float probabilities.
        mask: `[B, T]` bool, false on padding.
        divisor: In place of the number of real steps, for a part of a larger batch.

    Returns:
        A scalar; zero when every step is padding.
    """
    divisor = mask.sum().clamp(min=1) if divisor is None else divisor
    # Padding may hold NaN, which would survive a multiplication by zero.
    return F.cross_entropy(logits[mask], targets[mask], reduction="sum") / divisor
