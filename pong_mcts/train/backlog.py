"""Reading several updates' losses from an accelerator at once.

Reading a number makes the host wait until the device has done all the work in its queue, and the
device then idles until the host has queued more.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from pong_mcts.train.optimiser import check_finite


class Backlog:
    """Updates whose losses have been neither checked nor logged.

    On a CPU nothing is gained by waiting, so it holds one update, which is checked before its step.
    """

    CAPACITY = 25

    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self._losses: list[Mapping[str, Tensor]] = []
        self._unchecked: list[Tensor] = []

    def check(self, loss: Tensor, norm: Tensor) -> None:
        """`check_finite`, which an accelerator's update gets only in `read`."""
        if self._on_cpu:
            check_finite(loss, norm)
        else:
            self._unchecked.append(torch.stack([loss.detach(), norm]))

    def add(self, losses: Mapping[str, Tensor]) -> None:
        self._losses.append({name: loss.detach() for name, loss in losses.items()})

    def __len__(self) -> int:
        return len(self._losses)

    @property
    def is_full(self) -> bool:
        return len(self) >= (1 if self._on_cpu else self.CAPACITY)

    def read(self) -> list[dict[str, float]]:
        """Each update's losses, oldest first, or an error if any was not finite. It empties."""
        updates, unchecked, self._losses, self._unchecked = self._losses, self._unchecked, [], []
        for loss, norm in torch.stack(unchecked).cpu() if unchecked else ():
            check_finite(loss, norm)
        values = iter(torch.stack([x for update in updates for x in update.values()]).tolist())
        return [{name: next(values) for name in update} for update in updates]
