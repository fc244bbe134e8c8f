"""Replaying an update as a CUDA graph.

An update of our small networks is several hundred kernels of a few microseconds each, so a GPU
mostly waits for Python to launch them. A graph launches them all at once.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from pong_mcts.batching.batch import TensorFields
from pong_mcts.kernels.fast_paths import has_hooks
from pong_mcts.nets.optimiser import Muon
from pong_mcts.nets.recurrent import GRU, LSTM, PytorchLSTM

Check: TypeAlias = Callable[[Tensor, Tensor], None]
# Given a batch, the steps done, the learning rate and `descend`'s check, it returns the losses.
Step: TypeAlias = Callable[[Any, int, Any, Check], Mapping[str, Tensor]]

_WARM_UP = 3  # Plain updates before the capture, in which the optimiser makes its state.


def is_capturable(network: nn.Module, optimiser: torch.optim.Optimizer) -> bool:
    """Whether they are on a GPU, and run no code of the user's, which a replay would skip.

    A recurrent core reads its sequences' lengths from the GPU, which a graph cannot do.
    """
    modules = [*network.modules()]
    return (
        type(optimiser) is Muon
        and all(weight.is_cuda for weight in network.parameters())
        and all(type(part).__module__.startswith(("torch.nn.", "pong_mcts.")) for part in modules)
        and not any(isinstance(part, LSTM | PytorchLSTM | GRU) for part in modules)
        and not has_hooks(*modules)
    )


class CapturedStep:
    """Calls `step` at first, and then replays the kernels that it launched.

    A batch of another shape, such as an epoch's last, takes the plain path.
    """

    def __init__(self, step: Step, optimiser: torch.optim.Optimizer) -> None:
        self._step, self._optimiser = step, optimiser
        self._graph: torch.cuda.CUDAGraph | None = None
        self._shapes: list[torch.Size] = []
        self._repeats = 0

    def __call__(
        self, batch: TensorFields, step: int, rate: float, check: Check
    ) -> Mapping[str, Tensor]:
        tensors = _tensors_of(batch)
        shapes = [tensor.shape for tensor in tensors]
        if self._graph is None:
            self._repeats = self._repeats + 1 if shapes == self._shapes else 0
            self._shapes = shapes
            if self._repeats == _WARM_UP:
                self._capture(batch, step)
        if self._graph is None or shapes != self._shapes:
            return self._step(batch, step, rate, check)
        torch._foreach_copy_(self._inputs, tensors)
        self._rate.fill_(rate)
        self._graph.replay()
        loss, norm, *terms = self._outputs.clone()
        check(loss, norm)
        return dict(zip(self._names, terms, strict=True))

    def _capture(self, batch: TensorFields, step: int) -> None:
        batch = batch._map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        self._inputs = _tensors_of(batch)
        self._rate = torch.zeros((), device=self._inputs[0].device)
        (group,), checked = self._optimiser.param_groups, list[Tensor]()
        rate, self._graph = group["lr"], torch.cuda.CUDAGraph()
        # The loader's thread goes on using the GPU meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            terms = self._step(batch, step, self._rate, lambda *found: checked.extend(found))
            self._outputs = torch.stack([*checked, *terms.values()]).detach()
        self._names, group["lr"] = list(terms), rate


def _tensors_of(batch: TensorFields) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    batch._map(note)
    return found
