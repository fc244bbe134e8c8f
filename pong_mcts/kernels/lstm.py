"""One layer-norm LSTM layer over all its steps, with a hand-written first derivative.

It avoids autograd's many small nodes, and computes each weight's gradient in one large product.
Second derivatives and vectorised backward passes go through the plain formula.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pong_mcts.kernels.fast_paths import autograd_backward, needs_autograd

aten = torch.ops.aten


def plain_layer(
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
    return plain_layer(
        from_inputs, h, c, lambda s: F.layer_norm(s @ wh, bias.shape, gain_h, shift_h, eps)
    )


class FusedLayer(torch.autograd.Function):
    """`_with_layer_norm(eps, *tensors)`, which gives the outputs `[T, B, H]` and the last `c`.

    The tensors are `x`, `h`, `c`, then a weight, a gain and a shift for the inputs and for the
    state, then the bias.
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
