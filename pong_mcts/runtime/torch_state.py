"""Setting torch's global state for a block, and putting it back: random generators, and threads.

Python's and NumPy's generators are seeded with torch's. All threads share them, so the blocks of
different threads take turns. A block must therefore not wait for a thread that enters another.

Small networks run on one thread. Torch's threads spin while they wait for each other after every
operation. When another program holds one of the cores, a network of many small operations runs
several times slower than it does on one thread, and on an idle machine more threads gain it little.
"""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

_CPU = torch.device("cpu")
_GENERATORS_IN_USE = threading.RLock()
# Multiplications in a forward pass below which one thread is used. The DQN paper's network passes
# it at a batch of 160, and a ResNet-18 at a batch of 2.
_LARGE_BATCH = 1.5e9
_POSITIONS = 100  # About how often a convolution uses each weight on one frame.


def _has_own_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "manual_seed")


@contextmanager
def restoring_random_state(device: torch.device = _CPU) -> Iterator[None]:
    """Leave the caller's random streams, on the CPU and on `device`, as they were.

    Other threads' blocks may run meanwhile, so this block may wait for them.
    """
    devices, saved = [device] if _has_own_generator(device) else [], ExitStack()
    with _GENERATORS_IN_USE:
        saved.callback(random.setstate, random.getstate())
        saved.callback(np.random.set_state, np.random.get_state())
        kind = device.type if devices else "cpu"
        saved.enter_context(torch.random.fork_rng(devices, device_type=kind))
    try:
        yield
    finally:
        with _GENERATORS_IN_USE:
            saved.close()


@contextmanager
def keeping_random_state(device: torch.device = _CPU) -> Iterator[None]:
    """As `restoring_random_state`, but other threads' blocks wait until this one ends."""
    with _GENERATORS_IN_USE, restoring_random_state(device):
        yield


def seed_everything(seed: int, device: torch.device = _CPU) -> None:
    with _GENERATORS_IN_USE:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if _has_own_generator(device):
            getattr(torch, device.type).manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device = _CPU) -> Iterator[None]:
    """Seed the generators inside the block, and then give the caller's streams back."""
    with keeping_random_state(device):
        seed_everything(seed, device)
        yield


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Lower torch's number of threads inside the block, and then put it back."""
    before = torch.get_num_threads()
    if before <= count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def threads_for(networks: Iterable[nn.Module], batch_size: int) -> Iterator[None]:
    """Use one thread inside the block, unless `networks` have enough work to share out."""
    threads = torch.get_num_threads()
    small = threads > 1 and batch_size * sum(map(_multiplications, networks)) < _LARGE_BATCH
    with at_most_threads(1 if small else threads):
        yield


def _multiplications(module: nn.Module) -> int:
    """A rough count for one sample. The sparse encoder's kernels have only one thread anyway."""
    if getattr(module, "sparse", None) is True:
        return 0
    weights = [w for w in module.parameters(recurse=False) if not nn.parameter.is_lazy(w)]
    own = sum(weight.numel() * (_POSITIONS if weight.ndim > 2 else 1) for weight in weights)
    return own + sum(map(_multiplications, module.children()))
