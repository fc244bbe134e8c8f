"""Arrays in a safetensors or `.npz` file, read a slice at a time.

The safetensors library maps the file, so its resident memory would grow to the file's size, and
NumPy reads an `.npz` member whole. Both formats are plain bytes behind a header.
"""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from pong_mcts.errors import DataError, summary

MAX_HEADER_BYTES = 16 * 2**20
_PICKLE = "It is a pickle, which is never opened because it can run code. Save it as safetensors."
_TYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}


@dataclass(frozen=True)
class StoredArray:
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


@contextmanager
def open_arrays(path: Path, names: frozenset[str]) -> Iterator[dict[str, StoredArray | None]]:
    """Every key in the file, whatever its suffix. Only the arrays in `names` are opened."""
    with ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise DataError("It is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if start.startswith(b"PK\x03\x04"):
            yield _npz(file, names, stack)
        elif start[8:9] == b"{":
            yield _safetensors(file, path.stat().st_size, names)
        elif start.startswith(b"\x80"):
            raise DataError(_PICKLE)
        else:
            raise DataError("It is neither safetensors nor .npz." if start else "It is empty.")


def _safetensors(
    file: IO[bytes], size: int, names: frozenset[str]
) -> dict[str, StoredArray | None]:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise DataError(f"Its header claims a size of {length:,} bytes; the limit is 16 MiB.")
    _check_size(8 + length, size)
    try:
        header = json.loads(file.read(length))
        arrays: dict[str, StoredArray | None] = dict.fromkeys(header)
        spans = {}
        for name in names & arrays.keys():
            entry = header[name]
            begin, end = map(int, entry["data_offsets"])
            shape, dtype = tuple(map(int, entry["shape"])), np.dtype(_TYPES[entry["dtype"]])
            array = StoredArray(file, 8 + length + begin, shape, dtype, entry["dtype"] == "BF16")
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


def _npz(file: IO[bytes], names: frozenset[str], stack: ExitStack) -> dict[str, StoredArray | None]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(file))
    except zipfile.BadZipFile:
        raise DataError("It is a zip that is cut off. Download or copy it again.") from None
    arrays: dict[str, StoredArray | None] = {}
    for member in archive.infolist():
        if member.filename.endswith(".pkl"):  # What `torch.save` writes.
            raise DataError(_PICKLE)
        name = member.filename.removesuffix(".npy")
        arrays[name] = _npy(archive, member, stack) if name in names else None
    return arrays


def _npy(archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack) -> StoredArray:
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
    array = StoredArray(stream, stream.tell(), shape, dtype)
    _check_size(array.offset + array.nbytes, member.file_size)
    return array


def _check_size(claimed: int, found: int) -> None:
    if claimed > found:
        raise DataError(
            f"It is cut off: its header claims a size of {claimed:,} bytes, and there are "
            f"{found:,}. Download or copy it again."
        )
