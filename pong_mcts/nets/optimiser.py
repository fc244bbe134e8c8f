"""The Muon optimiser, the learning-rate schedule, and a gradient step with its checks.

Muon (Jordan et al., 2024) steps along the orthogonalised momentum, and fits these networks in
fewer samples than Adam. `torch.optim.Muon` does not serve here: it refuses convolutions, and it
works in bfloat16, which most CPUs multiply far more slowly than float32.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pong_mcts.errors import TrainingError
from pong_mcts.kernels.fast_paths import is_eager_on_cpu, is_full_precision, product
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.ranks import Ranks

_MOMENTUM, _SECOND_MOMENTUM = 0.9, 0.99
# Each Newton-Schulz step maps a singular value s to a*s + b*s^3 + c*s^5. The three steps are the
# Polar Express polynomials (arXiv 2505.16932) for [0.01, 1]; the five are Jordan et al.'s.
_NEWTON_SCHULZ = {
    3: ((7.9424, -22.2873, 15.8239), (3.6316, -2.6919, 0.5248), (2.672, -1.9698, 0.445)),
    5: ((3.4445, -4.7750, 2.0315),) * 5,
}
# The sides up to which a matrix's steps cost less than torch's calls for them.
_SMALL_ROWS, _SMALL_COLUMNS = 256, 1024
_UPDATE_RMS = 0.2  # Of a matrix's update, so that it matches AdamW's (arXiv 2502.16982).
_THIN = 8  # Matrices with a side this short, such as heads, gain nothing from orthogonal steps.


def orthogonalise(matrix: Tensor, steps: int = 5, gain: float = 1.0) -> Tensor:
    """Keep the singular vectors and bring the singular values near `gain`.

    It takes a matrix, or a batch of them.
    """
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    if steps == 3:  # Five steps would magnify the Gram matrix's floating-point error too much.
        root = _inverse_square_root(product(x, x.mT), gain)
        return product(matrix, root.mT) if is_tall else product(root, matrix)
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    for coefficients in _NEWTON_SCHULZ[steps]:
        x = product(_polynomial(product(x, x.mT), *coefficients), x)
    return gain * (x.mT if is_tall else x)


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """`a * I + b * gram + c * gram @ gram`."""
    total = product(gram, gram).mul_(c).add_(gram, alpha=b)
    total.diagonal(0, -2, -1).add_(a)
    return total


def _inverse_square_root(gram: Tensor, gain: float) -> Tensor:
    """The matrix that three Newton-Schulz steps multiply `x` by, from `x @ x.T` alone."""
    is_small = gram.ndim == 2 and gram.shape[0] <= _SMALL_ROWS
    if is_small and is_eager_on_cpu(gram) and is_full_precision(gram):
        from pong_mcts.kernels.dense import inverse_square_root  # Numba takes a while to import.

        polynomials = np.array(_NEWTON_SCHULZ[3])
        return torch.from_numpy(inverse_square_root(gram.detach().numpy(), polynomials, gain))
    norm = gram.diagonal(0, -2, -1).sum(-1).sqrt()[..., None, None] + 1e-12
    gram = gram / norm / norm
    factors: list[Tensor] = []
    for coefficients in _NEWTON_SCHULZ[3]:
        if factors:
            gram = product(product(factors[-1], gram), factors[-1])
        factors.append(_polynomial(gram, *coefficients))
    return reduce(product, reversed(factors)) * (gain / norm)


def _orthogonalise_together(matrices: Sequence[Tensor], steps: int) -> None:
    """`orthogonalise` each in place, in few operations: an accelerator waits for each launch.

    Those of one shape make a batch, and so do all the small ones, padded with zeros.
    """
    batches = defaultdict(list)
    for x in (matrix.T if matrix.shape[0] > matrix.shape[1] else matrix for matrix in matrices):
        is_small = x.shape[0] <= _SMALL_ROWS and x.shape[1] <= _SMALL_COLUMNS
        batches[is_small or x.shape, x.dtype, x.device].append(x)
    for members in batches.values():
        sides = map(max, zip(*(x.shape for x in members), strict=True))
        padded = members[0].new_zeros(len(members), *sides)
        corners = [(i, slice(x.shape[0]), slice(x.shape[1])) for i, x in enumerate(members)]
        torch._foreach_copy_([padded[corner] for corner in corners], members)
        padded = orthogonalise(padded, steps)
        torch._foreach_copy_(members, [padded[corner] for corner in corners])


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
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if matrices := [weight for weight in weights if _is_matrix(weight)]:
            self._orthogonal_step(matrices, group["lr"], group["weight_decay"])
        if others := [weight for weight in weights if not _is_matrix(weight)]:
            self._adam_step(others, group["lr"])

    def _momenta(self, weights: list[Tensor], grads: list[Any]) -> list[Tensor]:
        """The weights' momenta, once they have taken in `grads`."""
        for weight in weights:
            if "momentum" not in self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, grads, 1 - _MOMENTUM)
        return momenta

    def _orthogonal_step(self, weights: list[Tensor], rate: float, decay: float) -> None:
        grads: list[Any] = [weight.grad for weight in weights]
        nesterov = torch._foreach_lerp(grads, self._momenta(weights, grads), _MOMENTUM)
        matrices = [matrix.flatten(1) for matrix in nesterov]
        gains = [_UPDATE_RMS * max(x.shape) ** 0.5 for x in matrices]
        if is_eager_on_cpu(*matrices):
            matrices = [*map(orthogonalise, matrices, repeat(self._steps), gains)]
        else:
            _orthogonalise_together(matrices, self._steps)
            torch._foreach_mul_(matrices, gains)
        changes = [x.reshape_as(weight) for x, weight in zip(matrices, weights, strict=True)]
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_sub_(weights, changes, alpha=rate)

    def _adam_step(self, weights: list[Tensor], rate: float) -> None:
        grads: list[Any] = [weight.grad for weight in weights]
        latest = torch._foreach_mul(grads, grads)
        squares = [
            self.state[weight].setdefault("square", square)
            for weight, square in zip(weights, latest, strict=True)
        ]
        torch._foreach_lerp_(squares, latest, 1 - _SECOND_MOMENTUM)
        scales = torch._foreach_sqrt(squares)
        torch._foreach_add_(scales, 1e-8)
        torch._foreach_addcdiv_(weights, self._momenta(weights, grads), scales, -0.5 * rate)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and _THIN < weight.shape[0] < weight.numel() / _THIN


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, rate: float) -> None:
    """Polyak averaging: `target += rate * (online - target)`. Buffers are copied."""
    if targets := list[Tensor](target.parameters()):
        pairs = zip(targets, online.parameters(), strict=True)
        torch._foreach_lerp_(targets, [weight.to(kept.device) for kept, weight in pairs], rate)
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


class Backlog:
    """Updates whose losses have been neither checked nor logged.

    Reading a number makes the host wait until an accelerator has done all the work in its queue,
    and the accelerator then idles until the host has queued more. So several updates are read at
    once. On a CPU nothing is gained by waiting, and each update is checked before its step.
    """

    CAPACITY = 25

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._updates: list[tuple[int, dict[str, Tensor | float]]] = []
        self._unchecked: list[Tensor] = []

    def check(self, loss: Tensor, norm: Tensor) -> None:
        """`check_finite`, which an accelerator's update gets only in `read`."""
        if self._on_cpu:
            check_finite(loss, norm)
        else:
            self._unchecked.append(torch.stack([loss.detach(), norm]))

    def add(self, step: int, numbers: Mapping[str, Tensor | float]) -> None:
        detached = {k: x.detach() if isinstance(x, Tensor) else x for k, x in numbers.items()}
        self._updates.append((step, detached))

    @property
    def can_wait(self) -> bool:
        return 0 < len(self._unchecked) < self.CAPACITY

    def read(self) -> list[tuple[int, dict[str, float]]]:
        """Each step and its numbers, oldest first, or an error if a loss was not finite."""
        updates, unchecked, self._updates, self._unchecked = self._updates, self._unchecked, [], []
        for loss, norm in torch.stack(unchecked).cpu() if unchecked else ():
            check_finite(loss, norm)
        tensors = [x for _, numbers in updates for x in numbers.values() if isinstance(x, Tensor)]
        values = iter(torch.stack(tensors).tolist() if tensors else ())
        return [
            (
                step,
                {k: next(values) if isinstance(x, Tensor) else float(x) for k, x in each.items()},
            )
            for step, each in updates
        ]
