"""Cutting games into windows: from a frame store for the loader, and over a user's dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice, starmap
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import torch.utils.data

from pong_mcts.batching.batch import Batch, assemble
from pong_mcts.batching.collate import END_FLAGS, as_row
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.dataset.schema import from_arrow, to_column
from pong_mcts.dataset.tables import LoadedRows, check_has_games, find_games, scattered
from pong_mcts.errors import DataError, check_count
from pong_mcts.ops.returns import returns_to_go
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.progress import say

MAX_WINDOW = 100_000


class WindowIndex:
    """Numbers the windows of some games without listing them."""

    def __init__(self, bounds: np.ndarray, window: int, stride: int) -> None:
        self._bounds, self.window, self.stride = bounds, window, stride
        lengths = bounds[:, 1] - bounds[:, 0]
        # A game's windows stop with the first that reaches its end.
        to_reach_end = 1 + -(-np.maximum(lengths - window, 0) // stride)
        counts = np.minimum(to_reach_end, -(-lengths // stride))
        self._firsts = np.concatenate([[0], counts.cumsum()])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, numbers: Any) -> tuple[np.ndarray, ...]:
        """Each window's game, that game's first row, its own, and the row after its last."""
        games = self._firsts.searchsorted(numbers, side="right") - 1
        starts, ends = self._bounds[games].T
        firsts = starts + (numbers - self._firsts[games]) * self.stride
        return games, starts, firsts, np.minimum(firsts + self.window, ends)


@dataclass
class WindowReader:
    """Reads numbered windows of a store's games. The fields are `make_loader`'s arguments."""

    store: FrameStore
    index: WindowIndex
    burn_in: int
    frame_stack: int
    discount: float
    stop_at_points: bool
    cropped: bool

    def __post_init__(self) -> None:
        store, self._derived = self.store, dict[str, np.ndarray]()
        if (rewards := store.columns.get("reward")) is None:
            return
        scores, rest = np.zeros((2, len(rewards)), np.float32)
        points = store.all_points(self.stop_at_points)
        for game in starmap(slice, store.bounds):
            stops = points[game] if self.stop_at_points and points is not None else None
            scores[game] = returns_to_go(rewards[game], self.discount, stops)
            rest[game] = rewards[game][::-1].cumsum()[::-1]
        self._derived = {"score": scores, "return_to_go": rest}
        self._derived |= {} if points is None else {"point": points}
        if {*END_FLAGS} <= store.columns.keys() and not store.ended.all():
            say(f"{(~store.ended).sum()} game(s) stop short of their end, so returns are partial.")

    def __call__(self, numbers: np.ndarray) -> Batch:
        _, starts, firsts, ends = (part[:, None] for part in self.index.locate(numbers))
        begins = np.maximum(firsts - self.burn_in, starts)
        rows = begins + np.arange(self.burn_in + self.index.window)
        padding, steps = rows >= ends, rows - starts
        if padding.any():  # Padded steps are zeros, so their stacks cannot overlap in memory.
            shown = np.where(padding[..., None], -1, stack_rows(rows, steps, self.frame_stack))
            stacks = torch.from_numpy(self.store.frames(shown, self.cropped))
        else:  # All of a window's stacks are views of the one long stack at its last step.
            shown = stack_rows(rows[:, -1], steps[:, -1], rows.shape[1] + self.frame_stack - 1)
            frames = torch.from_numpy(self.store.frames(shown, self.cropped))
            stacks = frames.unfold(1, self.frame_stack, 1).movedim(-1, 2)

        def take(sources: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            taken = {name: column.take(rows, 0, mode="clip") for name, column in sources.items()}
            for column in taken.values():
                column[padding] = 0
            return taken

        columns, further = take(self.store.columns | self._derived), take(self.store.further)
        columns.setdefault("step", np.where(padding, 0, steps))
        self.store.release_memory()
        labelled = (rows >= firsts) & ~padding
        return assemble(stacks, columns, (ends - begins)[:, 0], labelled, further)


class _Windows(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: datasets.Dataset, length: int) -> None:
        check_has_games(dataset.column_names)
        ids = LoadedRows(dataset.select_columns("episode_id").with_format(None))
        edges = np.cumsum([0, *(game.length for game in find_games([ids], split="train"))])
        bounds = np.stack([edges[:-1], edges[1:]], axis=1)
        self._dataset, self._index = dataset, WindowIndex(bounds, length, length)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Any:
        *_, first, end = self._index.locate(range(len(self))[number])
        with _naming_nulls(self._dataset):
            return self._dataset[int(first) : int(end)]


class _StreamedWindows(torch.utils.data.IterableDataset[Any]):
    def __init__(self, dataset: Any, length: int) -> None:
        self._dataset, self._length = dataset, length

    def __iter__(self) -> Iterator[list[Any]]:
        def game(row: Any) -> int:
            row = as_row(row)
            check_has_games(row)
            return int(to_column("episode_id", [row["episode_id"]])[0])

        # A stream gives each worker its own shards, and a shard holds whole games.
        seen = set()
        with _naming_nulls(self._dataset):
            for episode, rows in groupby(self._dataset, game):
                if episode in seen:
                    raise scattered(episode)
                seen.add(episode)
                while window := list(islice(rows, self._length)):
                    yield window


@contextmanager
def _naming_nulls(dataset: Any) -> Iterator[None]:
    """`datasets` cannot format an `Array3D` with a null inside, and its error names no column."""
    try:
        yield
    except ValueError as error:
        if not isinstance(error, DataError):
            for table in dataset.with_format("arrow").iter(256):
                for field in table.schema:
                    if isinstance(field.type, pa.ExtensionType):
                        from_arrow(field.name, table[field.name])
        raise


def windows(
    dataset: datasets.Dataset | datasets.IterableDataset, length: int
) -> torch.utils.data.Dataset[Any]:
    """A torch dataset of up to `length` rows at a time, for `collate_sequences`.

    It covers each row once and never crosses games. `dataset` must not be shuffled; shuffle in
    the `DataLoader` instead.
    """
    check_count("window", length, 1, MAX_WINDOW)
    if isinstance(dataset, datasets.Dataset):
        return _Windows(dataset, length)
    if isinstance(dataset, datasets.IterableDataset):
        return _StreamedWindows(dataset, length)
    raise DataError(f"Expected one split from `load_dataset`, got {type(dataset).__name__}.")
