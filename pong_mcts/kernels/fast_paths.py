"""Faster stand-ins on a CPU for torch's linear layers, attention and LSTM, and when to take them.

A fast path gives the plain path's answer, up to floating-point error, or it is not taken. Second
derivatives and vectorised backward passes go through the plain formulas.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional as F

aten = torch.ops.aten

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# Multiplications below which a call to oneDNN costs more than it saves.
_LARGE = 128**3
# Rows from which a batch counts as training's. Play and a dataset's labels have fewer.
_MANY_ROWS = 128
_FEW_TOKENS = 32  # Up to this many, the compiled attention is faster than torch's.


def is_eager_on_cpu(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors, and torch is not tracing or transforming the call."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    ) and all(type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu for tensor in tensors)


def is_full_precision(weight: Tensor) -> bool:
    return weight.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")


def has_hooks(*modules: nn.Module) -> bool:
    """Whether calling one of `modules` would run anything but its class's `forward`."""
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS) or any(
        "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS)
        for module in modules
    )


def layer_types(module: nn.Module) -> list[type]:
    """The type of every submodule, to tell whether a layer has been replaced or wrapped."""
    return [type(part) for part in module.modules()]


def contents(weights: Iterable[Tensor]) -> list[bytes]:
    """A cache key that changes whenever a value does.

    Torch's version counters do not serve: they miss `.data.copy_` and fused optimisers.
    """
    return [xxhash.xxh3_128_digest(weight.detach().contiguous().numpy().data) for weight in weights]


def as_arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Contiguous arrays for a kernel. Those of contiguous tensors share their memory."""
    return [tensor.contiguous().numpy(force=True) for tensor in tensors]


def needs_autograd(*grad_outputs: Tensor) -> bool:
    """Whether a backward pass is itself being differentiated or vectorised."""
    return (
        torch.is_grad_enabled()
        or not is_eager_on_cpu(*grad_outputs)
        or any(map(torch._C._functorch.is_legacy_batchedtensor, grad_outputs))
    )


def autograd_backward(
    formula: Callable[..., Any], inputs: Sequence[Tensor], *grad_outputs: Tensor
) -> list[Tensor | None]:
    """The gradients of `formula(*inputs)`, in place of a hand-written backward pass."""
    with torch.enable_grad():
        # Views keep the inputs apart: one may depend on another through an earlier call.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        outputs = formula(*inputs)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    grads = iter(
        torch.autograd.grad(outputs, wanted, grad_outputs, create_graph=torch.is_grad_enabled())
    )
    return [next(grads) if tensor.requires_grad else None for tensor in inputs]


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    """Torch multiplies with MKL, which uses its widest instructions only on Intel's processors.

    oneDNN comes with torch too, and uses whatever the processor has.
    """
    return (
        _HAS_MKL_AND_ONEDNN
        and is_eager_on_cpu(inputs, weight)
        and bool(torch.backends.mkldnn.enabled)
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
    if _has_many_rows(inputs) and _suits_onednn(inputs, weight) and _fits(inputs, weight, bias):
        return _Linear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def _fits(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """oneDNN reads a bias as if it were contiguous, and its errors do not name a wrong shape."""
    return weight.shape[1:] == inputs.shape[-1:] and (
        bias is None
        or (
            is_eager_on_cpu(bias)
            and (bias.shape, bias.dtype) == (weight.shape[:1], weight.dtype)
            and bias.is_contiguous()
        )
    )


def through(layer: Any, inputs: Tensor) -> Tensor:
    """`layer(inputs)`, with `linear` for a linear layer and for those in a `Sequential`."""
    is_linear = isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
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
        out = _onednn(inputs.flatten(0, -2), weight, bias)
        return out.resize_(*inputs.shape[:-1], len(weight))  # A view could not be changed in place.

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
        attend(*as_arrays(queries, memory), *ctx.found, *as_arrays(out))
        ctx.save_for_backward(queries, memory)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        from pong_mcts.kernels.dense import attend_backward

        saved = ctx.saved_tensors  # Activation checkpointing lets them be read only once.
        if needs_autograd(grad_out):
            return None, None, *autograd_backward(ctx.formula, saved, grad_out)
        gradients = [tensor.new_zeros(tensor.shape) for tensor in saved]
        attend_backward(*as_arrays(*saved), *ctx.found, *as_arrays(grad_out, *gradients))
        return None, None, *gradients


def plain_lstm(
    from_inputs: Tensor, h: Tensor, c: Tensor, from_state: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The outputs and the last `c`, given the inputs' projection onto the gates, `[T, B, 4H]`."""
    outputs = []
    for from_input in from_inputs.unbind():
        gates, candidate = (from_input + from_state(h)).split(3 * h.shape[1], dim=1)
        input_gate, forget_gate, output_gate = gates.contiguous().sigmoid().chunk(3, dim=1)
        c = torch.addcmul(forget_gate * c, input_gate, candidate.contiguous().tanh())
        outputs.append(h := output_gate * c.tanh())
    return torch.stack(outputs), c


def _with_layer_norm(
    eps: float, x: Tensor, h: Tensor, c: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    wx, gain_x, shift_x, wh, gain_h, shift_h, bias = weights
    from_inputs = F.layer_norm(x @ wx, bias.shape, gain_x, shift_x, eps) + bias
    return plain_lstm(
        from_inputs, h, c, lambda s: F.layer_norm(s @ wh, bias.shape, gain_h, shift_h, eps)
    )


class FusedLSTM(torch.autograd.Function):
    """`_with_layer_norm(eps, *tensors)`, which gives the outputs `[T, B, H]` and the last `c`.

    The tensors are `x`, `h`, `c`, then a weight, a gain and a shift for the inputs and for the
    state, then the bias. It avoids autograd's many small nodes, and computes each weight's gradient
    in one large product.
    """

    @staticmethod
    def forward(ctx: Any, eps: float, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        x, h, c, wx, gain_x, shift_x, wh, gain_h, shift_h, bias = tensors
        size, shift = h.shape[1], shift_x + shift_h + bias
        # tanh(z) is 2 * sigmoid(2z) - 1, so one sigmoid serves all four gates. `candidate`
        # below is that sigmoid, before it is rescaled to the tanh.
        doubled = torch.cat([bias.new_ones(3 * size), bias.new_full([size], 2)])
        gain_x, gain_h, shift = gain_x * doubled, gain_h * doubled, shift * doubled
        from_x = x @ wx
        outputs, steps = x.new_empty(len(x) + 1, *h.shape), []
        outputs[0] = h
        for t, step in enumerate(from_x.unbind()):
            from_h = outputs[t] @ wh
            gates, *stats_x = torch.native_layer_norm(step, [4 * size], gain_x, shift, eps)
            normed, *stats_h = torch.native_layer_norm(from_h, [4 * size], gain_h, None, eps)
            gates.add_(normed).sigmoid_()
            input_gate, forget_gate, output_gate, candidate = gates.chunk(4, dim=1)
            c_prev = c
            c = (forget_gate * c).addcmul_(input_gate, candidate, value=2).sub_(input_gate)
            tanh_c = c.tanh()
            torch.mul(output_gate, tanh_c, out=outputs[t + 1])
            steps.append((step, stats_x, from_h, stats_h, gates, c_prev, tanh_c))
        ctx.save_for_backward(*tensors)
        ctx.plain, ctx.steps, ctx.outputs = partial(_with_layer_norm, eps), steps, outputs
        ctx.scaled = gain_x, gain_h, shift, doubled
        return outputs[1:].clone(), c

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor, grad_c: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if needs_autograd(grad_outputs, grad_c):
            return None, *autograd_backward(ctx.plain, tensors, grad_outputs, grad_c)

        x, h, _, wx, _, _, wh, *_ = tensors
        gain_x, gain_h, shift, doubled = ctx.scaled
        width, wh_t = [len(shift)], wh.T.contiguous()
        grad_from_x, grad_from_h, grad_norms = [], [], []
        grad_h, grad_gates = torch.zeros_like(h), h.new_empty(len(h), *width)
        grad_input_gate, grad_forget_gate, grad_output_gate, grad_candidate = grad_gates.chunk(
            4, dim=1
        )
        for grad_output, saved in zip(grad_outputs.unbind()[::-1], ctx.steps[::-1], strict=True):
            from_x, stats_x, from_h, stats_h, gates, c_prev, tanh_c = saved
            input_gate, forget_gate, output_gate, candidate = gates.chunk(4, dim=1)
            torch.mul(grad_h.add_(grad_output), tanh_c, out=grad_output_gate)
            grad_c = aten.tanh_backward(grad_h.mul_(output_gate), tanh_c).add_(grad_c)
            torch.mul(grad_c, c_prev, out=grad_forget_gate)
            twice = grad_c * 2
            torch.mul(twice, input_gate, out=grad_candidate)
            torch.mul(twice, candidate, out=grad_input_gate).sub_(grad_c)
            grad_c, grad_sums = grad_c.mul_(forget_gate), aten.sigmoid_backward(grad_gates, gates)
            grad_projected_x, *grad_norm = aten.native_layer_norm_backward(
                grad_sums, from_x, width, *stats_x, gain_x, shift, [True, True, True]
            )
            grad_projected_h, grad_gain, _ = aten.native_layer_norm_backward(
                grad_sums, from_h, width, *stats_h, gain_h, None, [True, True, False]
            )
            grad_h = grad_projected_h @ wh_t
            grad_from_x.append(grad_projected_x)
            grad_from_h.append(grad_projected_h)
            grad_norms += [*grad_norm, grad_gain]

        grad_projected_x = torch.cat(grad_from_x[::-1])
        grad_projected_h = torch.cat(grad_from_h[::-1])
        summed_norms = torch.stack(grad_norms).unflatten(0, (-1, 3)).sum(0) * doubled
        grad_gain_x, grad_shift, grad_gain_h = summed_norms
        grad_inputs = (grad_projected_x @ wx.T).view(x.shape) if x.requires_grad else None
        grad_wx = x.flatten(0, 1).T @ grad_projected_x
        grad_wh = ctx.outputs[:-1].flatten(0, 1).T @ grad_projected_h
        of_inputs = grad_wx, grad_gain_x, grad_shift
        of_state = grad_wh, grad_gain_h, grad_shift.clone()
        return None, grad_inputs, grad_h, grad_c, *of_inputs, *of_state, grad_shift.clone()
