"""Running small networks on one thread.

Torch's threads spin while they wait for each other after every operation. When another program
holds one of the cores, a network of many small operations runs several times slower than it does
on one thread, and on an idle machine the extra threads gain it little.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

# Multiplications in a forward pass below which one thread is used. The DQN paper's network passes
# it at a batch of 160, and a ResNet-18 at a batch of 2.
_LARGE_BATCH = 1.5e9
_POSITIONS = 100  # About how often a convolution uses each weight on one frame.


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
