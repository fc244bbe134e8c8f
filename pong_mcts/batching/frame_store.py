"""The frame store: a split's frames and columns, memory-mapped from the cache."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pong_mcts.batching import frame_codec
from pong_mcts.batching.array_cache import ensure_arrays, map_arrays
from pong_mcts.batching.batch import COLUMNS
from pong_mcts.batching.collate import check_one_game
from pong_mcts.batching.rows import to_column, to_frame, to_numbers
from pong_mcts.batching.tables import Tables
from pong_mcts.batching.windows import game_bounds
from pong_mcts.dataset.schema import to_numpy
from pong_mcts.errors import DataError, check_choice
from pong_mcts.ops.png import decode_pngs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_SHAPE

_CODE = {"background": np.uint64, "ends": np.int64, "places": np.uint16, "words": np.uint64}


class FrameStore:
    """The frames and columns of `tables`, stored on first use. It pickles as its paths.

    Attributes:
        key: A hash of the data.
        bounds: `[games, 2]`, each game's first row and the row after its last.
        episode_ids: `[games]`. Data without that column counts as the one game 0.
    """

    def __init__(
        self, tables: Tables, hidden_states: bool = False, further: Sequence[str] = ()
    ) -> None:
        if "action" not in tables.columns:
            raise DataError(f"This data has no 'action' column; it has {tables.columns}.")
        if hidden_states and "hidden_state" not in tables.columns:
            raise DataError(
                "This data has no 'hidden_state' column. The config `default` has one, for games "
                "that an expert played."
            )
        for name in further:
            check_choice(
                "column", name, [other for other in tables.columns if other != "observation"]
            )
        if not tables.rows:
            raise DataError("The dataset is empty: it has no rows.")

        small = [name for name in COLUMNS if name in tables.columns and name != "hidden_state"]
        self.key, self._rows = tables.key(["observation", *small]), tables.rows
        self.folders = [ensure_arrays(self.key, lambda: _frame_chunks(tables, small))]
        if hidden_states:  # Apart, because they are six times the size of all the rest.
            key = f"{tables.key(['hidden_state'])}-hidden"
            self.folders.append(ensure_arrays(key, lambda: _hidden_chunks(tables)))
        self._decode = frame_codec.Decoder()
        self._further: dict[str, Path | None] = {}
        for name in further:
            if name in small:
                self._further[name] = None
                continue
            kind = str(next(tables.read([name]))[name].type)
            key = hashlib.sha256(repr((tables.key([name]), name, kind)).encode()).hexdigest()
            chunks = partial(_further_chunks, tables, name)
            self._further[name] = ensure_arrays(f"{key}-column", chunks)

        ids = self.columns.get("episode_id", np.zeros(tables.rows, np.int64))
        self.bounds = game_bounds(ids)
        self.episode_ids = ids[self.bounds[:, 0]]
        for episode, (first, end) in zip(self.episode_ids, self.bounds, strict=True):
            game = {name: column[first:end] for name, column in self.columns.items()}
            check_one_game(game, f"Game {episode}")

    @cached_property
    def _bytes(self) -> dict[str, np.ndarray]:
        return {name: data for folder in self.folders for name, data in map_arrays(folder).items()}

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """Those of `COLUMNS` that the data has, each `[rows, ...]`."""
        return {
            name: self._bytes[name].view(dtype).reshape(-1, *shape)
            for name, (dtype, shape) in COLUMNS.items()
            if name in self._bytes
        }

    @cached_property
    def further(self) -> dict[str, np.ndarray]:
        """The further columns that were asked for, each `[rows, ...]`."""
        found = {}
        for name, folder in self._further.items():
            if folder is None:
                found[name] = self.columns[name]
            else:
                stored = map_arrays(folder)
                dtype, shape = json.loads(stored["form"].tobytes())
                found[name] = stored["values"].view(dtype).reshape(self._rows, *shape)
        return found

    def ends_its_game(self, rows: np.ndarray | int) -> np.ndarray:
        """Whether each of `rows` is terminated or truncated; false if the data does not say."""
        flags = [self.columns[n][rows] for n in ("terminated", "truncated") if n in self.columns]
        return np.any([np.zeros(np.shape(rows), bool), *flags], axis=0)

    def frames(self, rows: np.ndarray, cropped: bool = False) -> np.ndarray:
        """uint8 `[*rows.shape, 96, 96, 3]`, or `[*rows.shape, 72, 96]` if `cropped`.

        A negative row gives a frame of zeros.
        """
        background, ends, places, words = (self._bytes[n].view(t) for n, t in _CODE.items())
        if rows.max() >= len(ends):  # Compiled code does not check bounds.
            raise IndexError(f"Row {rows.max()} is past the store's {len(ends)} rows.")
        if cropped:
            courts = frame_codec.decode_courts(rows.ravel(), background, ends, places, words)
            return courts.reshape(*rows.shape, *courts.shape[1:])
        out = np.empty((*rows.shape, *FRAME_SHAPE), np.uint8)
        self._decode(rows.ravel(), background, ends, places, words, frame_codec.as_words(out))
        return out

    def __getstate__(self) -> dict[str, Any]:
        mapped = "_bytes", "columns", "further"
        return {name: value for name, value in vars(self).items() if name not in mapped}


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
            yield {name: to_column(name, _values(table, name)) for name in columns}
            bar.update(len(table))


def _hidden_chunks(tables: Tables) -> Iterator[dict[str, np.ndarray]]:
    with progress_bar("Hidden states", tables.rows, "row") as bar:
        for table in tables.read(["hidden_state"]):
            yield {"hidden_state": to_column("hidden_state", to_numpy(table["hidden_state"]))}
            bar.update(len(table))


def _further_chunks(tables: Tables, name: str) -> Iterator[dict[str, np.ndarray]]:
    form = None
    for table in tables.read([name]):
        values = _values(table, name)
        values = to_column(name, values) if name in COLUMNS else to_numbers(name, values)
        found = json.dumps([values.dtype.str, values.shape[1:]])
        if form is None:
            yield {"form": np.frombuffer((form := found).encode(), np.uint8)}
        if found != form:
            raise DataError(f"{name!r} must hold numbers, of one type and shape in every row.")
        yield {"values": values}


def _values(table: pa.Table, name: str) -> np.ndarray:
    """NumPy would turn what is missing into NaN."""
    inner = table[name]
    while not inner.null_count and hasattr(inner.type, "value_field"):
        inner = pc.list_flatten(inner)
    if inner.null_count:
        raise DataError(f"The column {name!r} has missing values. Fill them in first.")
    return to_numpy(table[name])


def _frames(table: pa.Table) -> np.ndarray:
    column = table["observation"]
    values = column.to_pylist() if pa.types.is_struct(column.type) else to_numpy(column)
    if all(isinstance(value, dict) and value.get("bytes") for value in values):
        return decode_pngs([value["bytes"] for value in values])
    return np.ascontiguousarray(np.stack([to_frame(value) for value in values]))
