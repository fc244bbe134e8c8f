"""Cutting games into windows: by row numbers for the loader, and over a user's dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch.utils.data

from pong_mcts.batching.collate import SAME_ID
from pong_mcts.batching.rows import as_row, episode_ids, from_arrow, to_column
from pong_mcts.errors import DataError, check_count

MAX_WINDOW = 100_000


def game_bounds(episode_ids: np.ndarray) -> np.ndarray:
    """`[games, 2]`: each game's first row, and the row after its last."""
    if len(episode_ids) == 0:
        raise DataError("The dataset is empty: it has no rows.")
    edges = np.concatenate([[0], np.flatnonzero(np.diff(episode_ids)) + 1, [len(episode_ids)]])
    ids, counts = np.unique(episode_ids[edges[:-1]], return_counts=True)
    if counts.max() > 1:
        raise _scattered(ids[counts.argmax()])
    return np.stack([edges[:-1], edges[1:]], axis=1)


def _scattered(episode: int) -> DataError:
    return DataError(
        f"The episode id {episode} appears in more than one place. {SAME_ID} "
        "Or the rows are mixed up: make windows before any shuffling."
    )


def check_has_games(columns: Any) -> None:
    if "episode_id" not in columns or "observation" not in columns:
        raise DataError(
            "Windows need the columns 'observation' and 'episode_id', but this data has "
            f"{list(columns)}. Use a config with one row per step. For one without ids, give "
            "`make_loader` the dataset's folder and the config's name."
        )


class WindowIndex:
    """Numbers the windows of some games without listing them."""

    def __init__(self, bounds: np.ndarray, window: int, stride: int | None = None) -> None:
        stride = window if stride is None else stride
        check_count("window", window, 1, MAX_WINDOW)
        check_count("stride", stride, 1, MAX_WINDOW)
        self._bounds, self._window, self._stride = bounds, window, stride
        lengths = bounds[:, 1] - bounds[:, 0]
        # A game's windows stop with the first that reaches its end.
        to_reach_end = 1 + -(-np.maximum(lengths - window, 0) // stride)
        counts = np.minimum(to_reach_end, -(-lengths // stride))
        self._firsts = np.concatenate([[0], counts.cumsum()])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, numbers: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For windows `numbers`: the game's first row, the window's, and the row after its last."""
        games = self._firsts.searchsorted(numbers, side="right") - 1
        starts, ends = self._bounds[games].T
        firsts = starts + (numbers - self._firsts[games]) * self._stride
        return starts, firsts, np.minimum(firsts + self._window, ends)


class _Windows(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: datasets.Dataset, length: int) -> None:
        check_has_games(dataset.column_names)
        table = dataset.select_columns("episode_id").with_format("arrow")[:]
        bounds = game_bounds(episode_ids(table) if len(table) else np.empty(0))
        self._dataset, self._index = dataset, WindowIndex(bounds, length)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Any:
        _, first, end = self._index.locate(range(len(self))[number])
        with _naming_nulls(self._dataset):
            return self._dataset[int(first) : int(end)]


class _StreamedWindows(torch.utils.data.IterableDataset[Any]):
    def __init__(self, dataset: Any, length: int) -> None:
        check_count("window", length, 1, MAX_WINDOW)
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
                    raise _scattered(episode)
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
    if isinstance(dataset, datasets.Dataset):
        return _Windows(dataset, length)
    if isinstance(dataset, datasets.IterableDataset):
        return _StreamedWindows(dataset, length)
    raise DataError(f"Expected one split from `load_dataset`, got {type(dataset).__name__}.")
