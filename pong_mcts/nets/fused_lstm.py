"""One layer-norm LSTM layer over all its steps, with a hand-written first derivative.

It saves autograd's many small nodes, and gives each weight its gradient in one large product. A
second derivative is taken through the plain formula.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def can_fuse(x: Tensor) -> bool:
    """Not where torch traces or transforms the formula, or changes its types."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not (
        traced
        or not x.is_cpu
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


class FusedLayer(torch.autograd.Function):
    """`plain(*tensors)`, which gives the outputs `[T, B, H]` and the last `c`.

    The tensors are `x`, `h`, `c`, then a weight, a gain and a shift for the inputs and for the
    state, then the bias.
    """

    @staticmethod
    def forward(
        ctx: Any, plain: Callable[..., tuple[Tensor, Tensor]], eps: float, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, h, c, wx, gain_x, shift_x, wh, gain_h, shift_h, bias = tensors
        size, shift = h.shape[1], shift_x + shift_h + bias
        # tanh(z) is 2 * sigmoid(2z) - 1, so one sigmoid serves all four gates.
        doubled = torch.cat([bias.new_ones(3 * size), bias.new_full([size], 2)])
        gain_x, gain_h, shift = gain_x * doubled, gain_h * doubled, shift * doubled
        from_x = x @ wx
        outputs, steps = x.new_empty(len(x) + 1, *h.shape), []
        outputs[0] = h
        for t, step in enumerate(from_x.unbind()):
            from_h = outputs[t] @ wh
            gates, *of_x = torch.native_layer_norm(step, [4 * size], gain_x, shift, eps)
            normed, *of_h = torch.native_layer_norm(from_h, [4 * size], gain_h, None, eps)
            write, keep, show, half = gates.add_(normed).sigmoid_().chunk(4, dim=1)
            before, c = c, (keep * c).addcmul_(write, half, value=2).sub_(write)
            squashed = c.tanh()
            torch.mul(show, squashed, out=outputs[t + 1])
            steps.append((step, of_x, from_h, of_h, gates, before, squashed))
        ctx.save_for_backward(*tensors)
        ctx.plain, ctx.steps, ctx.outputs = plain, steps, outputs
        ctx.scaled = gain_x, gain_h, shift, doubled
        return outputs[1:].clone(), c

    @staticmethod
    def backward(ctx: Any, of_outputs: Tensor, of_c: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            # As aliases: `h` or `x` may stem from these same weights, through earlier steps.
            tensors = [tensor.view_as(tensor) for tensor in tensors]
            wanted = [tensor for tensor in tensors if tensor.requires_grad]
            found = iter(
                torch.autograd.grad(
                    ctx.plain(*tensors), wanted, (of_outputs, of_c), create_graph=True
                )
            )
            return (
                None,
                None,
                *(next(found) if tensor.requires_grad else None for tensor in tensors),
            )

        x, h, _, wx, _, _, wh, *_ = tensors
        gain_x, gain_h, shift, doubled = ctx.scaled
        width, back = [len(shift)], wh.T.contiguous()
        of_from_x, of_from_h, of_norms = [], [], []
        of_h, of_gates = torch.zeros_like(h), h.new_empty(len(h), *width)
        of_write, of_keep, of_show, of_half = of_gates.chunk(4, dim=1)
        for of_output, saved in zip(of_outputs.unbind()[::-1], ctx.steps[::-1], strict=True):
            from_x, of_x, from_h, of_state, gates, before, squashed = saved
            write, keep, show, half = gates.chunk(4, dim=1)
            torch.mul(of_h.add_(of_output), squashed, out=of_show)
            of_c = aten.tanh_backward(of_h.mul_(show), squashed).add_(of_c)
            torch.mul(of_c, before, out=of_keep)
            twice = of_c * 2
            torch.mul(twice, write, out=of_half)
            torch.mul(twice, half, out=of_write).sub_(of_c)
            of_c, of_sums = of_c.mul_(keep), aten.sigmoid_backward(of_gates, gates)
            to_x, *of_norm = aten.native_layer_norm_backward(
                of_sums, from_x, width, *of_x, gain_x, shift, [True, True, True]
            )
            to_h, of_gain, _ = aten.native_layer_norm_backward(
                of_sums, from_h, width, *of_state, gain_h, None, [True, True, False]
            )
            of_h = to_h @ back
            of_from_x.append(to_x)
            of_from_h.append(to_h)
            of_norms += [*of_norm, of_gain]

        to_x, to_h = torch.cat(of_from_x[::-1]), torch.cat(of_from_h[::-1])
        of_gain_x, of_shift, of_gain_h = (
            torch.stack(of_norms).unflatten(0, (-1, 3)).sum(0) * doubled
        )
        of_inputs = (to_x @ wx.T).view(x.shape) if x.requires_grad else None
        of_wx, of_wh = x.flatten(0, 1).T @ to_x, ctx.outputs[:-1].flatten(0, 1).T @ to_h
        of_weights = (
            of_wx,
            of_gain_x,
            of_shift,
            of_wh,
            of_gain_h,
            of_shift.clone(),
            of_shift.clone(),
        )
        return None, None, of_inputs, of_h, of_c, *of_weights
