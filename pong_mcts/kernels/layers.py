"""Linear layers and attention, for batches of training's size on a CPU.

Torch multiplies float32 matrices with MKL, which leaves out its widest instructions on processors
that are not Intel's. oneDNN comes with torch too, and uses whatever the processor has.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.kernels.fast_paths import (
    as_arrays,
    autograd_backward,
    has_hooks,
    is_eager_on_cpu,
    is_full_precision,
    needs_autograd,
)

_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# Multiplications below which a call to oneDNN costs more than it saves.
_LARGE = 128**3
# Rows from which a batch counts as training's. Play and a dataset's labels have fewer.
_MANY_ROWS = 128
_FEW_TOKENS = 32  # Up to this many, the compiled attention is faster than torch's.


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        _HAS_BOTH
        and is_eager_on_cpu(inputs, weight)
        and inputs.numel() * weight.shape[0] >= _LARGE
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # oneDNN would fall back on its slow reference code.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for matrices or batches of them that need no gradient."""
    if left.ndim == 2 and _suits_onednn(left, transposed := right.T):
        return _onednn(left, transposed)
    return left @ right


def _has_many_rows(inputs: Tensor) -> bool:
    return is_eager_on_cpu(inputs) and inputs.shape[:-1].numel() >= _MANY_ROWS


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if _has_many_rows(inputs) and _suits_onednn(inputs, weight):
        return _Linear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def through(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`, with `linear` for a linear layer and for those in a `Sequential`."""
    is_linear = type(layer).forward is nn.Linear.forward
    if (
        (is_linear or type(layer) is nn.Sequential)
        and _has_many_rows(inputs)
        and not has_hooks(layer)
    ):
        if is_linear:
            return linear(inputs, layer.weight, layer.bias)
        return reduce(lambda x, part: through(part, x), layer, inputs)
    return layer(inputs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        multiply = torch.mm if needs_autograd(grad_out) else product
        grad, rows = grad_out.reshape(-1, weight.shape[0]), inputs.reshape(-1, weight.shape[1])
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            multiply(grad, weight).view(inputs.shape) if for_inputs else None,
            multiply(grad.T, rows) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def causal_attention(queries: Tensor, memory: Tensor, places: slice, heads: int) -> Tensor:
    """`[B, Q, width]`: what the tokens at `places` find in themselves and the tokens before.

    Args:
        queries: `[B, Q, width]`.
        memory: `[B, L, 2 * width]`, each token's key and then its value.
    """
    is_trained = torch.is_grad_enabled() and is_eager_on_cpu(queries, memory)
    if is_trained and is_full_precision(queries) and memory.shape[1] <= _FEW_TOKENS:
        from pong_mcts.kernels.compiled import LANES  # Numba takes a while to import.

        if queries.shape[2] == heads * LANES:
            return _Attention.apply(places, heads, queries, memory)
    return _attend_plain(places, heads, queries, memory)


def _attend_plain(places: slice, heads: int, queries: Tensor, memory: Tensor) -> Tensor:
    q = queries.unflatten(2, (heads, -1)).transpose(1, 2)
    k, v = memory.unflatten(2, (2, heads, -1)).permute(2, 0, 3, 1, 4)
    mask = q.new_full((memory.shape[1],) * 2, -torch.inf).triu(1)[places]
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, places: slice, heads: int, queries: Tensor, memory: Tensor) -> Tensor:
        from pong_mcts.kernels.dense import attend

        (count, length, _), out = memory.shape, queries.new_zeros(queries.shape)
        shares = queries.new_empty(count, heads, queries.shape[1], length).numpy()
        ctx.found = np.arange(length)[places].copy(), shares
        ctx.formula = partial(_attend_plain, places, heads)
        attend(*as_arrays(queries, memory), *ctx.found, out.numpy())
        ctx.save_for_backward(queries, memory)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        from pong_mcts.kernels.dense import attend_backward

        if needs_autograd(grad_out):
            return None, None, *autograd_backward(ctx.formula, ctx.saved_tensors, grad_out)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in ctx.saved_tensors]
        attend_backward(
            *as_arrays(*ctx.saved_tensors), *ctx.found, *as_arrays(grad_out, *gradients)
        )
        return None, None, *gradients
