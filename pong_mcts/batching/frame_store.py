"""The frame store: a split's frames and columns, memory-mapped from the cache."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pong_mcts.batching import frame_codec
from pong_mcts.batching.array_cache import ensure_arrays, map_arrays
from pong_mcts.batching.batch import COLUMNS
from pong_mcts.batching.collate import check_one_game
from pong_mcts.batching.rows import to_column, to_frame
from pong_mcts.batching.tables import Tables
from pong_mcts.batching.windows import game_bounds
from pong_mcts.dataset.schema import to_numpy
from pong_mcts.errors import DataError
from pong_mcts.runtime.files import cache_dir
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_SHAPE

# Part of the path. Stores are only a cache, so a new layout takes a new number and no migration.
_LAYOUT = 2
_CODE = {"background": np.uint64, "ends": np.int64, "places": np.uint16, "words": np.uint64}


class FrameStore:
    """Opens the store of `tables`, building it if need be. It pickles as its paths.

    Attributes:
        key: A hash of the data.
        bounds: `[games, 2]`, each game's first row and the row after its last.
        episode_ids: `[games]`. Data without that column counts as the one game 0.
    """

    def __init__(self, tables: Tables, hidden_states: bool = False) -> None:
        if "action" not in tables.columns:
            raise DataError(f"This data has no 'action' column; it has {tables.columns}.")
        if hidden_states and "hidden_state" not in tables.columns:
            raise DataError("This data has no 'hidden_state' column. Use the config `default`.")
        if not tables.rows:
            raise DataError("The dataset is empty: it has no rows.")

        root = cache_dir() / f"frames-{_LAYOUT}"
        small = [name for name in COLUMNS if name in tables.columns and name != "hidden_state"]
        self.key = tables.key(["observation", *small])
        self.folders: list[Path] = [root / self.key]
        ensure_arrays(self.folders[0], lambda: _frame_chunks(tables, small))
        if hidden_states:  # Apart, because they are six times the size of all the rest.
            self.folders.append(root / f"{tables.key(['hidden_state'])}-hidden")
            ensure_arrays(self.folders[1], lambda: _hidden_chunks(tables))

        ids = self.columns.get("episode_id", np.zeros(tables.rows, np.int64))
        self.bounds = game_bounds(ids)
        self.episode_ids = ids[self.bounds[:, 0]]
        for episode, (first, end) in zip(self.episode_ids, self.bounds, strict=True):
            game = {name: column[first:end] for name, column in self.columns.items()}
            check_one_game(game, f"Game {episode}")

    @cached_property
    def _bytes(self) -> dict[str, np.ndarray]:
        return {name: data for folder in self.folders for name, data in map_arrays(folder).items()}

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """Those of `COLUMNS` that the data has, each `[rows, ...]`."""
        return {
            name: self._bytes[name].view(dtype).reshape(-1, *shape)
            for name, (dtype, shape) in COLUMNS.items()
            if name in self._bytes
        }

    def frames(self, rows: np.ndarray) -> np.ndarray:
        """uint8 `[*rows.shape, 96, 96, 3]`; zeros where a row is negative."""
        background, ends, places, words = (self._bytes[n].view(t) for n, t in _CODE.items())
        if rows.max() >= len(ends):  # Compiled code does not check bounds.
            raise IndexError(f"Row {rows.max()} is past the store's {len(ends)} rows.")
        out = np.empty((*rows.shape, *FRAME_SHAPE), np.uint8)
        frame_codec.decode(rows.ravel(), background, ends, places, words, frame_codec.as_words(out))
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bytes"}


def _frame_chunks(tables: Tables, columns: list[str]) -> Iterator[dict[str, np.ndarray]]:
    # Frames from far enough apart that the score has moved on between them.
    sample = [_frames(table.slice(0, 1)) for table in islice(tables.read(["observation"]), 65)]
    background = frame_codec.background_of(np.concatenate(sample))
    yield {"background": background}
    total = 0
    with progress_bar("Frame store", tables.rows, "frame") as bar:
        for table in tables.read(["observation", *columns]):
            counts, places, words = frame_codec.encode(_frames(table), background)
            ends = total + counts.cumsum(dtype=np.int64)
            total = ends[-1]
            yield {"ends": ends, "places": places, "words": words}
            yield {name: to_column(name, to_numpy(table[name])) for name in columns}
            bar.update(len(table))


def _hidden_chunks(tables: Tables) -> Iterator[dict[str, np.ndarray]]:
    with progress_bar("Hidden states", tables.rows, "row") as bar:
        for table in tables.read(["hidden_state"]):
            yield {"hidden_state": to_column("hidden_state", to_numpy(table["hidden_state"]))}
            bar.update(len(table))


def _frames(table: pa.Table) -> np.ndarray:
    column = table["observation"]
    values = column.to_pylist() if pa.types.is_struct(column.type) else to_numpy(column)
    return np.ascontiguousarray(np.stack([to_frame(value) for value in values]))
