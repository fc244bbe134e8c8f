"""The Muon optimiser, the learning-rate schedule, and one gradient step.

Muon (Jordan et al., 2024) steps along the orthogonalised momentum, and fits these networks in
fewer samples than Adam. `torch.optim.Muon` does not serve here: it refuses convolutions, and it
works in bfloat16, which most CPUs multiply far more slowly than float32.
"""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from pong_mcts.errors import TrainingError, UsageError
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.ranks import Ranks

_MOMENTUM, _SECOND_MOMENTUM = 0.9, 0.99
# Each Newton-Schulz step maps a singular value s to a*s + b*s^3 + c*s^5. The three steps are the
# Polar Express polynomials (arXiv 2505.16932) for [0.01, 1]; the five are Jordan et al.'s.
_NEWTON_SCHULZ = {
    3: ((7.9424, -22.2873, 15.8239), (3.6316, -2.6919, 0.5248), (2.672, -1.9698, 0.445)),
    5: ((3.4445, -4.7750, 2.0315),) * 5,
}
_WIDE = 1.9  # Past this ratio of its sides, iterating on a matrix's Gram matrix is cheaper.
_UPDATE_RMS = 0.2  # Of a matrix's update, so that it matches AdamW's (arXiv 2502.16982).
_THIN = 8  # Matrices with a side this short, such as heads, gain nothing from orthogonal steps.


def orthogonalise(matrix: Tensor, steps: int = 5) -> Tensor:
    """Keep the singular vectors and bring the singular values near one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, steps).T
    x = matrix / (matrix.norm() + 1e-12)
    # Five steps would magnify the Gram matrix's floating-point error too much.
    if steps == 3 and x.shape[1] > _WIDE * x.shape[0]:
        return _inverse_square_root(x @ x.T, steps) @ x
    for a, b, c in _NEWTON_SCHULZ[steps]:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _inverse_square_root(gram: Tensor, steps: int) -> Tensor:
    """The matrix that the same Newton-Schulz steps multiply `x` by, from `x @ x.T` alone."""
    factors: list[Tensor] = []
    for a, b, c in _NEWTON_SCHULZ[steps]:
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal().add_(a)
    return reduce(torch.mm, reversed(factors))


class Muon(torch.optim.Optimizer):
    """An optimiser with orthogonal steps for wide matrices, and Adam-like ones for the rest.

    Both kinds are scaled to one size, so they share a learning rate. Only the matrices decay.
    """

    def __init__(
        self, model: nn.Module, weight_decay: float, newton_schulz_steps: int = 5, lr: float = 0.0
    ) -> None:
        super().__init__(model.parameters(), {"lr": lr, "weight_decay": weight_decay})
        self._steps = newton_schulz_steps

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
            if weight.ndim > 1 and len(weight) > _THIN and weight[0].numel() > _THIN:
                nesterov = weight.grad.lerp(momentum, _MOMENTUM).flatten(1)
                change = orthogonalise(nesterov, self._steps).reshape(weight.shape)
                change.mul_(_UPDATE_RMS).mul_(max(nesterov.shape) ** 0.5)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            else:
                square = state.setdefault("square", weight.grad.square())
                square.lerp_(weight.grad.square(), 1 - _SECOND_MOMENTUM)
                change = 0.5 * momentum / (square.sqrt() + 1e-8)
            weight.sub_(change, alpha=group["lr"])


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, rate: float) -> None:
    """Polyak averaging: `target += rate * (online - target)`. Buffers are copied."""
    for target_weight, weight in zip(target.parameters(), online.parameters(), strict=True):
        target_weight.lerp_(weight.to(target_weight.device), rate)
    for target_buffer, buffer in zip(target.buffers(), online.buffers(), strict=True):
        target_buffer.copy_(buffer)


def learning_rate(peak: float, step: int, steps: int) -> float:
    """A short linear warm-up, a plateau, then a linear decay over the last 70% of `steps`."""
    return peak * min((step + 1) / min(50, 0.1 * steps + 1), 1.0, (1 - step / steps) / 0.7)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether `device` is a CPU with instructions for bfloat16."""
    abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def joined_loss(terms: Mapping[str, Term], ranks: Ranks) -> tuple[Tensor, dict[str, float]]:
    """`weighted_sum`, with the values to log read from the device."""
    loss, shown = weighted_sum(terms, ranks)
    return loss, dict(zip(shown, torch.stack([*shown.values()]).tolist(), strict=True))


def weighted_sum(terms: Mapping[str, Term], ranks: Ranks) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the terms, and their values to log, with the sum first if it differs.

    Each is scaled so that its average over ranks is the loss of the ranks' batches joined.
    """
    if not (
        isinstance(terms, Mapping) and {isinstance(term, Term) for term in terms.values()} == {True}
    ):
        raise UsageError("`losses` must return a dict of `Term(mean, size)`, by name.")
    means = {name: term.mean for name, term in terms.items()}
    if ranks.size > 1:
        means = {
            n: t.mean * t.size / ranks.divisor(t.mean.new_ones(()) * t.size, 1e-12)
            for n, t in terms.items()
        }
    loss = torch.stack([term.weight * means[name] for name, term in terms.items()]).sum()
    return loss, {"total_loss": loss, **means} if len(means) > 1 else means


def check_finite(loss: Tensor, norm: Tensor) -> None:
    """Raise a `TrainingError` unless a loss and its gradient's norm are finite."""
    if not (loss + norm).isfinite():
        raise TrainingError(
            f"Training stopped: the loss is {loss.item()} and the gradient's norm {norm.item()}. "
            "The last good checkpoint is kept."
        )


def descend(
    optimiser: torch.optim.Optimizer,
    loss: Tensor,
    rate: float,
    clip: float = 2.0,
    check: Callable[[Tensor, Tensor], None] = check_finite,
) -> None:
    """One step, with the gradient's norm clipped unless `clip` is 0.

    A parameter group's learning rate is `rate` times its `rate_ratio`. `check` gets the loss and
    the gradient's norm before the step, so its error leaves the weights untouched.
    """
    groups = optimiser.param_groups
    first = groups[0]["lr"]
    for group in groups:
        group["lr"] = rate * group.setdefault("rate_ratio", group["lr"] / first if first else 1)
    optimiser.zero_grad()
    loss.backward()
    for weight in (weight for group in groups for weight in group["params"]):
        if weight.grad is not None and weight.grad.is_sparse:  # From `Embedding(sparse=True)`.
            weight.grad = weight.grad.to_dense()
    norm = nn.utils.clip_grad_norm_(
        [weight for group in groups for weight in group["params"]], clip or math.inf
    )
    check(loss, norm)
    optimiser.step()
