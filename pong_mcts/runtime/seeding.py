"""Seeding the global random generators of Python, NumPy and torch, and putting them back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CPU = torch.device("cpu")


def _has_own_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "manual_seed")


@contextmanager
def keeping_random_state(device: torch.device = _CPU) -> Iterator[None]:
    """Leave the caller's random streams, on the CPU and on `device`, as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [device] if _has_own_generator(device) else []
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_everything(seed: int, device: torch.device = _CPU) -> None:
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
