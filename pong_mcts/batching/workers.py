"""Making batches ahead of the loop that takes them.

Workers are threads unless processes are asked for, and those answer through pipes. Neither needs
shared memory, of which a container may have less than one batch.
"""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_all_start_methods
from typing import Any

import numpy as np
import torch
import torch.utils.data

from pong_mcts.batching.tensor_fields import is_mps
from pong_mcts.errors import check_choice, check_count, warn_ignored
from pong_mcts.runtime.processes import MAX_WORKERS

Read = Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class Workers:
    """A loader's `num_workers`, `pin_memory` and `multiprocessing_context`."""

    count: int
    pin: bool
    context: Any

    def __post_init__(self) -> None:
        check_count("num_workers", self.count, 0, MAX_WORKERS)
        if isinstance(self.context, str):
            check_choice("multiprocessing_context", self.context, get_all_start_methods())
        if self.context is not None and not self.count:
            warn_ignored("multiprocessing_context", "num_workers is 0")

    def batches(self, read: Read, jobs: Iterable[np.ndarray]) -> Iterator[Any]:
        """`read` of each job, in order."""
        pin = self.pin and torch.accelerator.is_available() and not is_mps()
        if self.pin and not pin:
            warnings.warn(
                "pin_memory has no effect without an accelerator, or on MPS.", stacklevel=2
            )

        def finish(batch: Any) -> Any:
            return batch.pin_memory() if pin else batch

        if not self.count:
            return (finish(read(job)) for job in jobs)
        if self.context is None:
            return _in_threads(lambda job: finish(read(job)), jobs, self.count)
        sent = torch.utils.data.DataLoader(
            _Jobs(read),
            batch_size=None,
            sampler=jobs,
            collate_fn=pickle.dumps,
            generator=torch.Generator(),  # Or it would draw from the caller's random stream.
            num_workers=self.count,
            multiprocessing_context=self.context,
        )
        return (finish(pickle.loads(data)) for data in sent)


class _Jobs(torch.utils.data.Dataset[Any]):
    def __init__(self, read: Read) -> None:
        self._read = read

    def __getitem__(self, job: np.ndarray) -> Any:
        return self._read(job)


def _in_threads(read: Read, jobs: Iterable[np.ndarray], count: int) -> Iterator[Any]:
    threads, waiting = ThreadPoolExecutor(count), deque[Future[Any]]()
    try:
        for job in jobs:
            waiting.append(threads.submit(read, job))
            if len(waiting) > count:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
