"""The processes that train one model together under `torchrun`."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from pong_mcts.errors import UsageError
from pong_mcts.runtime.processes import PARENT, attempt, unwrap

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """This process's rank, and the number of ranks. All must call the methods in one order."""

    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def share(self, name: str, count: int) -> int:
        """`count` divided by the number of ranks."""
        if count % self.size:
            fits = ", ".join(str(n) for n in range(1, min(count, 64) + 1) if count % n == 0)
            raise UsageError(
                f"{self.size} ranks cannot share {count} {name} equally. Start one of: {fits}."
            )
        return count // self.size

    def divisor(self, count: Tensor, floor: float = 1) -> Tensor:
        """What to divide this rank's sum of `count` terms by, for a mean over all ranks' terms.

        Gradients and results are averaged over ranks, so it is the ranks' mean count.
        """
        if self.size == 1:
            return count.clamp(min=floor)
        total = count.detach().clone()
        dist.all_reduce(total)
        return total.clamp(min=floor) / self.size

    def joint(
        self, work: Callable[..., Value], module: nn.Module, unused: bool = False
    ) -> Callable[..., Value]:
        """`work(module, ...)`, with the gradients of what it returns averaged over ranks.

        Args:
            unused: Whether some of its weights may get no gradient.
        """
        if self.size == 1:
            return partial(work, module)
        forward = _Forward(work, module)
        if unused:  # DDP prints a warning unless some weight really is unused.
            forward.spare = nn.Parameter(next(module.parameters()).new_zeros(1))
        return nn.parallel.DistributedDataParallel(forward, find_unused_parameters=unused)

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def first_does(self, work: Callable[[], Value]) -> Value:
        """Call `work` on the first rank only, and give every rank its result or its error."""
        if self.size == 1:
            return work()
        outcome = [attempt(work) if self.first else None]
        dist.broadcast_object_list(outcome)
        return unwrap(outcome[0])


ALONE = Ranks()


class _Forward(nn.Module):
    """DDP prepares to average gradients in `forward`, so the work must pass through it."""

    def __init__(self, work: Callable[..., Any], module: nn.Module) -> None:
        super().__init__()
        self.work, self.module = work, module

    def forward(self, *args: Any) -> Any:
        return self.work(self.module, *args)


def join_ranks(device: torch.device | str = "cpu") -> Ranks:
    """Join the processes that `torchrun` started, if it started this one.

    A process group that is already set up is used as it is.
    """
    if not (dist.is_available() and (dist.is_torchelastic_launched() or dist.is_initialized())):
        return ALONE
    if not dist.is_initialized():
        threading.Thread(target=_end_with, args=(PARENT,), daemon=True).start()
        if (device := torch.device(device)).type == "cuda":
            torch.cuda.set_device(
                int(os.environ["LOCAL_RANK"]) if device.index is None else device.index
            )
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)
    return Ranks(dist.get_rank(), dist.get_world_size())


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _end_with(launcher: int) -> None:
    """A killed `torchrun` would leave its ranks training."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)
