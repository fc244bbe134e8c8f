"""A file's frames, actions and hidden states in this package's shapes, however it spells them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pong_mcts.dataset.upstream.containers import StoredArray, open_arrays
from pong_mcts.errors import DataError
from pong_mcts.spec import COURT_COLOUR, FRAME_SHAPE, HIDDEN_SHAPE, NUM_ACTIONS

MAX_ROWS = 20_000_000
SLICE_ROWS = 256

# Each column's keys, upstream's own first; and one row's shape.
KEYS = {
    "observation": ("obs", "observation", "observations"),
    "action": ("actions", "action"),
    "hidden_state": ("hidden_state", "hidden_states"),
}
SHAPES = {"observation": FRAME_SHAPE, "action": (), "hidden_state": HIDDEN_SHAPE}
_OTHER_ORDER = {"observation": (3, 96, 96), "hidden_state": (6, 6, 64)}


class _Column:
    def __init__(self, name: str, key: str, array: StoredArray) -> None:
        self.key, self._array, self._wanted = key, array, SHAPES[name]
        split = max(len(array.shape) - len(self._wanted), 0)
        leading, self._row = array.shape[:split], array.shape[split:]
        found = f"{key!r} has shape {list(array.shape)}, expected {['N', *self._wanted]}"
        if self._row not in (self._wanted, _OTHER_ORDER.get(name)) or not leading:
            raise DataError(f"{found}. A row is one step, with one 96x96 RGB frame.")
        if sum(size != 1 for size in leading) > 1:
            raise DataError(f"{found}. It is ambiguous which of its first axes is time.")
        self.rows = math.prod(leading)

    def read(self, first: int, end: int) -> np.ndarray:
        size = math.prod(self._row)
        values = self._array.read(first * size, (end - first) * size).reshape(-1, *self._row)
        if self._row == self._wanted:
            return values
        return np.moveaxis(values, 1, -1) if self._row[0] == 3 else np.moveaxis(values, -1, 1)


class Recording:
    """The rows of a file in upstream's layout.

    Attributes:
        columns: `observation`, `action` and, if the file has it, `hidden_state`.
        is_bgr: Whether its frames are in OpenCV's order. They are read as RGB all the same.
    """

    def __init__(self, arrays: Mapping[str, StoredArray | None]) -> None:
        self.columns: dict[str, _Column] = {}
        for name, keys in KEYS.items():
            found = {key: array for key in keys if (array := arrays.get(key))}
            if len(found) > 1:
                raise DataError(f"It has the keys {list(found)}; which to use is ambiguous.")
            if found:
                self.columns[name] = _Column(name, *found.popitem())
            elif name != "hidden_state":
                raise DataError(f"It has no key {keys[0]!r}; its keys are {list(arrays)[:20]}.")
        lengths = {column.key: column.rows for column in self.columns.values()}
        if len(set(lengths.values())) > 1:
            raise DataError(f"Its arrays have unequal lengths: {lengths}.")
        self.rows = self.columns["action"].rows
        if not 1 <= self.rows <= MAX_ROWS:
            raise DataError(f"It has {self.rows:,} rows, expected 1 to {MAX_ROWS:,}.")
        # Pong's court is brown. Other colours, as just after a reset, say nothing either way.
        middle = self.rows // 2
        court = self.columns["observation"].read(middle, min(middle + 4, self.rows))[:, 20:85]
        colours = np.median(court.reshape(len(court), -1, 3), axis=1)
        self.is_bgr = bool((abs(colours - COURT_COLOUR[::-1]) < 8).all(axis=1).any())

    def read(self, name: str, first: int, end: int) -> np.ndarray:
        """Rows `first` to `end` of a column, checked, in the dataset's type."""
        column = self.columns[name]
        values = column.read(first, end)
        with np.errstate(invalid="ignore", over="ignore"):
            if name == "hidden_state":
                cast = values.astype(np.float32)
                good, wanted = np.isfinite(cast), "no NaN and no infinity"
            elif name == "action":
                cast = values.astype(np.int64)
                good = (cast == values) & (cast >= 0) & (cast < NUM_ACTIONS)
                wanted = f"whole numbers from 0 to {NUM_ACTIONS - 1}, Pong's minimal action set"
            else:
                values = values[..., ::-1] if self.is_bgr else values
                cast = values.astype(np.uint8)
                good = cast == values
                wanted = "whole numbers from 0 to 255; how scaled frames were scaled is ambiguous"
        if not good.all():
            spot = tuple(np.argwhere(~good)[0])
            value = "NaN" if np.isnan(values[spot]) else values[spot]
            raise DataError(
                f"{column.key!r} holds {value} in row {first + spot[0]}, expected {wanted}."
            )
        return np.ascontiguousarray(cast)

    def slices(self, name: str) -> Iterator[np.ndarray]:
        for first in range(0, self.rows, SLICE_ROWS):
            yield self.read(name, first, min(first + SLICE_ROWS, self.rows))


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    """Whatever is found wrong with the file inside the block is reported with its path."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {problem}. Give a .safetensors or .npz file.")
    try:
        with open_arrays(path, frozenset(k for keys in KEYS.values() for k in keys)) as arrays:
            yield Recording(arrays)
    except DataError as error:
        raise DataError(f"{path} cannot be imported. {error}") from None
