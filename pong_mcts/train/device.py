"""The device that a run trains on: choosing it, setting it up, and not waiting for it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch import distributed as dist

from pong_mcts.errors import UsageError, summary
from pong_mcts.nets.optimiser import check_finite


def _is_one_of_many(device: torch.device) -> bool:
    """Whether its kind has a current device, as CUDA has and the CPU and MPS have not."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "set_device")


def pick_device(name: str) -> torch.device:
    """The device `name`, once it has been tried. Under `torchrun`, `cuda` is the rank's own GPU."""
    try:
        device = torch.device(name)
        # A caller who has set up the process group has chosen the current device too.
        is_rank = dist.is_available() and dist.is_torchelastic_launched()
        if is_rank and not dist.is_initialized() and _is_one_of_many(device):
            index = int(os.environ["LOCAL_RANK"]) if device.index is None else device.index
            device = torch.device(device.type, index)
            torch.get_device_module(device).set_device(index)
        torch.zeros(1, device=device).item()
    except (AssertionError, AttributeError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"The device {name!r} cannot be used ({summary(error)}). Try `cpu`."
        ) from None
    return device


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Set torch up to train inside the block."""
    with ExitStack() as stack:
        if _is_one_of_many(device):  # Seeding and pinning act on the current device.
            stack.enter_context(torch.get_device_module(device).device(device.index))
        # A confident policy's tiny gradients are denormal floats, which CPUs multiply very slowly.
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        yield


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
