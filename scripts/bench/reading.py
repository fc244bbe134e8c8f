"""The part of `bench_loader.py` that its worker processes import."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path

import datasets
import psutil

from pong_mcts import Batch, load, make_loader
from pong_mcts.batching.loader import Loader
from pong_mcts.dataset.games import open_games

WINDOWS, WINDOW = 32, 32


def first_games(data: Path, count: int) -> datasets.Dataset:
    rows = load(data, "light")
    return rows.select(range(sum(game.length for game in open_games(rows)[:count])))


def endless(loader: Loader[Batch]) -> Iterator[Batch]:
    """Full batches, pass after pass."""
    return (batch for batch in chain.from_iterable(repeat(loader)) if len(batch) == WINDOWS)


class Reading:
    """Reads in a process of its own, so that its memory is its own."""

    def __init__(self, data: Path, games: int) -> None:
        rows = first_games(data, games)
        self._batches = endless(make_loader(rows, batch_size=WINDOWS, window=WINDOW))

    def __call__(self) -> int:
        """Read 20 batches. Returns the resident bytes that are not mapped files."""
        for batch in islice(self._batches, 20):
            batch.observations.contiguous()
        memory = psutil.Process().memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
