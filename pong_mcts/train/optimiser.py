"""The Muon optimiser, the learning-rate curve, and one step of descent.

Muon (Jordan et al., 2024) steps along the orthogonalised momentum, and fits these networks in
fewer samples than Adam. `torch.optim.Muon` does not serve here: it refuses convolutions, and it
works in bfloat16, which most CPUs multiply far more slowly than float32.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pong_mcts.errors import TrainingError, UsageError
from pong_mcts.nets.frames import wants_plain
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.ranks import Ranks

CLIP = 2.0  # The largest norm of a gradient.
_MOMENTUM, _SECOND_MOMENTUM = 0.9, 0.99
# Odd quintics, applied in turn. The three are each the best uniform fit to 1 on what the one before
# leaves of [0.01, 1] (arXiv 2505.16932). The five also lift singular values down to 0.002.
_FIVE_STEPS = ((3.4445, -4.7750, 2.0315),) * 5
_THREE_STEPS = (7.9424, -22.2873, 15.8239), (3.6316, -2.6919, 0.5248), (2.672, -1.9698, 0.445)


def orthogonalise(matrix: Tensor, rough: bool = False) -> Tensor:
    """Keep the singular vectors and bring the singular values near one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, rough).T
    x = matrix / (matrix.norm() + 1e-12)
    for a, b, c in _THREE_STEPS if rough else _FIVE_STEPS:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """An optimiser with orthogonal steps for wide matrices, and Adam-like ones for the rest.

    Both kinds are scaled to one size, so they share a learning rate. Only the matrices decay.

    Args:
        rough: Orthogonalise in three steps instead of five, unless `$PONG_MCTS_PLAIN` is set.
    """

    def __init__(self, model: nn.Module, weight_decay: float, rough: bool = False) -> None:
        super().__init__(model.parameters(), {"lr": 0.0, "weight_decay": weight_decay})
        self._rough = rough and not wants_plain()

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            state = self.state[weight]
            if "momentum" not in state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            # Heads, embeddings and patterns are too thin to gain from orthogonal steps.
            if weight.ndim > 1 and min(len(weight), weight[0].numel()) > 8:
                ahead = weight.grad.lerp(momentum, _MOMENTUM).flatten(1)
                change = orthogonalise(ahead, self._rough).reshape(weight.shape)
                change.mul_(0.2).mul_(max(ahead.shape) ** 0.5)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            else:
                square = state.setdefault("square", weight.grad.square())
                square.lerp_(weight.grad.square(), 1 - _SECOND_MOMENTUM)
                change = 0.5 * momentum / (square.sqrt() + 1e-8)
            weight.sub_(change, alpha=group["lr"])


@torch.no_grad()
def follow(copy: nn.Module, original: nn.Module, rate: float) -> None:
    """Move `copy`'s weights that share of the way to `original`'s, and give it their buffers."""
    for behind, weight in zip(copy.parameters(), original.parameters(), strict=True):
        behind.lerp_(weight.to(behind.device), rate)
    for behind_buffer, buffer in zip(copy.buffers(), original.buffers(), strict=True):
        behind_buffer.copy_(buffer)


def learning_rate(peak: float, step: int, steps: int) -> float:
    """A short linear rise, a plateau, then a linear fall over the last 70% of `steps`."""
    return peak * min((step + 1) / min(50, 0.1 * steps + 1), 1.0, (1 - step / steps) / 0.7)


def fast_precision(device: torch.device) -> torch.autocast:
    """Multiply in bfloat16 on a CPU that has instructions for it. Weights stay float32."""
    abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    native = abilities.get("avx512_bf16") or abilities.get("amx_bf16")
    # Cached casts would go stale when the optimiser steps inside the block.
    enabled = device.type == "cpu" and bool(native)
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled, cache_enabled=False)


def joined_loss(terms: Mapping[str, Term], ranks: Ranks) -> tuple[Tensor, dict[str, float]]:
    """The weighted sum to descend, and each term's value, with the sum first if there are several.

    Averaged over ranks, as gradients are, each is that of the ranks' batches joined.
    """
    if not (isinstance(terms, Mapping) and all(isinstance(term, Term) for term in terms.values())):
        raise UsageError("`losses` must return a dict of `Term(mean, size)`, by name.")
    means = {name: term.mean for name, term in terms.items()}
    if ranks.size > 1:
        means = {
            n: t.mean * t.size / ranks.divisor(t.mean.new_tensor(float(t.size)), 1e-12)
            for n, t in terms.items()
        }
    loss = torch.stack([term.weight * means[name] for name, term in terms.items()]).sum()
    shown = {"total_loss": loss, **means} if len(means) > 1 else means
    return loss, dict(zip(shown, torch.stack([*shown.values()]).tolist(), strict=True))


def descend(
    optimiser: torch.optim.Optimizer, loss: Tensor, rate: float, clip: float = CLIP
) -> None:
    """One clipped step. A loss or gradient that is not finite leaves the weights untouched."""
    groups = optimiser.param_groups
    first = groups[0]["lr"]
    for group in groups:
        group["lr"] = rate * group.setdefault("rate_ratio", group["lr"] / first if first else 1)
    optimiser.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(
        [weight for group in groups for weight in group["params"]], clip
    )
    if not (loss + norm).isfinite():
        raise TrainingError(
            f"Training stopped: the loss is {loss.item()} and the gradient's norm {norm.item()}. "
            "The last good checkpoint is kept."
        )
    optimiser.step()
