"""A file's frames, actions and hidden states in this package's shapes, however it spells them.

The file is safetensors or `.npz`, and is read a slice at a time. The safetensors library maps the
file, so its resident memory would grow to the file's size, and NumPy reads an `.npz` member whole.
Both formats are plain bytes behind a header.
"""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from pong_mcts.dataset.schema import COLUMNS
from pong_mcts.errors import DataError, summary
from pong_mcts.spec import COURT_COLOUR, NUM_ACTIONS

MAX_ROWS = 20_000_000
MAX_HEADER_BYTES = 16 * 2**20
# Each column's keys, upstream's own first.
KEYS = {
    "observation": ("obs", "observation", "observations"),
    "action": ("actions", "action"),
    "hidden_state": ("hidden_state", "hidden_states"),
}
_KNOWN_KEYS = frozenset(key for keys in KEYS.values() for key in keys)
_OTHER_ORDER = {"observation": (3, 96, 96), "hidden_state": (6, 6, 64)}
_PICKLE = "It is a pickle, which is never opened because it can run code. Save it as safetensors."
_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}


@dataclass(frozen=True)
class _StoredArray:
    stream: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    bfloat16: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, first: int, count: int) -> np.ndarray:
        """`count` elements of the flattened array."""
        try:
            self.stream.seek(self.offset + first * self.dtype.itemsize)
            values = np.frombuffer(self.stream.read(count * self.dtype.itemsize), self.dtype, count)
        except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"It is damaged or cut off ({summary(error)}).") from None
        return (values.astype(np.uint32) << 16).view(np.float32) if self.bfloat16 else values


class _Column:
    def __init__(self, name: str, key: str, array: _StoredArray) -> None:
        self.key, self._array, self._wanted = key, array, COLUMNS[name].shape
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

    def __init__(self, arrays: Mapping[str, _StoredArray | None]) -> None:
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


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    """Whatever is found wrong with the file inside the block is reported with its path."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise DataError(f"{path} {problem}. Give a .safetensors or .npz file.")
    try:
        with _open_arrays(path) as arrays:
            yield Recording(arrays)
    except DataError as error:
        raise DataError(f"{path} cannot be imported. {error}") from None


@contextmanager
def _open_arrays(path: Path) -> Iterator[dict[str, _StoredArray | None]]:
    """Every key in the file, whatever its suffix. Only the arrays of known keys are opened."""
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise DataError("It is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if start.startswith(b"PK\x03\x04"):
            yield _npz(file, stack)
        elif start[8:9] == b"{":
            yield _safetensors(file, path.stat().st_size)
        elif start.startswith(b"\x80"):
            raise DataError(_PICKLE)
        else:
            raise DataError("It is neither safetensors nor .npz." if start else "It is empty.")


def _safetensors(file: IO[bytes], size: int) -> dict[str, _StoredArray | None]:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise DataError(f"Its header claims a size of {length:,} bytes; the limit is 16 MiB.")
    _check_size(8 + length, size)
    try:
        header = json.loads(file.read(length))
        arrays: dict[str, _StoredArray | None] = dict.fromkeys(header)
        spans = {}
        for name in _KNOWN_KEYS & arrays.keys():
            entry = header[name]
            begin, end = map(int, entry["data_offsets"])
            shape, dtype = tuple(map(int, entry["shape"])), np.dtype(_TYPES[entry["dtype"]])
            array = _StoredArray(file, 8 + length + begin, shape, dtype, entry["dtype"] == "BF16")
            arrays[name], spans[name] = array, (array, begin, end)
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"Its header is damaged ({summary(error)}).") from None
    for name, (array, begin, end) in spans.items():
        if min(begin, 0, *array.shape) < 0 or array.nbytes != end - begin:
            raise DataError(
                f"Its header claims the shape {list(array.shape)} for {name!r}, "
                f"but gives it a size of {end - begin:,} bytes."
            )
        _check_size(array.offset + array.nbytes, size)
    return arrays


def _npz(file: IO[bytes], stack: ExitStack) -> dict[str, _StoredArray | None]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(file))
    except zipfile.BadZipFile:
        raise DataError("It is a zip that is cut off. Download or copy it again.") from None
    arrays: dict[str, _StoredArray | None] = {}
    for member in archive.infolist():
        if member.filename.endswith(".pkl"):  # What `torch.save` writes.
            raise DataError(_PICKLE)
        name = member.filename.removesuffix(".npy")
        arrays[name] = _npy(archive, member, stack) if name in _KNOWN_KEYS else None
    return arrays


def _npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack) -> _StoredArray:
    npy = np.lib.format
    try:
        stream = stack.enter_context(archive.open(member))
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except (RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{member.filename} cannot be read ({summary(error)}).") from None
    if dtype.hasobject:
        raise DataError(f"{member.filename} holds Python objects. {_PICKLE}")
    if fortran_order or dtype.kind not in "biuf":
        raise DataError(f"{member.filename} must hold numbers, saved by `np.ascontiguousarray`.")
    array = _StoredArray(stream, stream.tell(), shape, dtype)
    _check_size(array.offset + array.nbytes, member.file_size)
    return array


def _check_size(claimed: int, found: int) -> None:
    if claimed > found:
        raise DataError(
            f"It is cut off: its header claims a size of {claimed:,} bytes, and there are "
            f"{found:,}. Download or copy it again."
        )
