"""When a hand-written CPU kernel may stand in for torch's own operations.

A fast path gives the plain path's answer, up to floating-point error, or it is not taken.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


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
