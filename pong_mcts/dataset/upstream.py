"""`import`: the games in a file of OpenDILab's layout. What the file cannot tell has no column.

The file is safetensors or `.npz`, and is read a slice at a time. The safetensors library maps the
file, so its resident memory would grow to the file's size, and NumPy reads an `.npz` member whole.
Both formats are plain bytes behind a header.
"""

import json
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from safetensors import SafetensorError, safe_open

from pong_mcts.dataset.configs import EPISODES, split_of
from pong_mcts.dataset.game import Chunk, Game, digest
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.schema import COLUMNS
from pong_mcts.dataset.source import Manifest
from pong_mcts.dataset.write.build import fill, open_draft
from pong_mcts.errors import DataError, summary
from pong_mcts.game.points import FoundGame, UnreadableError, find_games
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.runtime.progress import progress_bar, say
from pong_mcts.spec import COURT_COLOUR, NUM_ACTIONS

HUB_FILE = "pong-v4-expert.safetensors"
_SUFFIXES = ".npz", ".safetensors"
_FROM_SCOREBOARD = ("reward", "terminated", "truncated", "episode_id", "step")
_SLICE_ROWS = 256
MAX_ROWS = 20_000_000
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

Opener = Callable[[], AbstractContextManager["Recording"]]


def import_file(file: StrPath, out: StrPath) -> Manifest:
    """Convert a file in OpenDILab's layout into a dataset, in the new or empty folder `out`.

    The file's keys are `obs` or `observation(s)`, `action(s)`, and optionally `hidden_state(s)`.
    Frames are 96x96, RGB or BGR, with the channels first or last and values from 0 to 255. Rewards
    and games are read from the scoreboard. In the last 17 steps of a truncated game, about 1 point
    in 250 is misplaced or missed.

    Args:
        file: A safetensors or `.npz` file, or the id of a Hub dataset that has such a file.
    """
    path, out = Path(file).expanduser(), Path(out).expanduser()
    settings = {"command": "import", "file": str(path.absolute())}
    with open_draft(out, settings, resumable=False) as draft:
        if manifest := draft.sealed():
            return draft.deliver(manifest)
        if not path.exists() and could_be_hub_id(file) and path.suffix not in _SUFFIXES:
            path = download(str(file), HUB_FILE)
        with open_recording(path) as recording:  # It stays open, because a zip seeks slowly.
            sha256 = sha256_file(path)
            games = imported_games(lambda: nullcontext(recording), sha256)
            manifest = fill(draft, games, imported_configs(games), 1, imported_sha256=sha256)
        return draft.deliver(manifest)


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportedGame(Game):
    """A stretch of a file's rows, with the points that were read from its scoreboard."""

    found: FoundGame
    open_file: Opener
    file_sha256: str

    @property
    def score(self) -> float:
        return sum(self.found.points.values()) if "reward" in self.columns else math.nan

    def _content(self) -> str:
        return digest(self.file_sha256, self.found)

    def _take(self, columns: Sequence[str], size: int, groups: list[np.ndarray]) -> Iterator[Chunk]:
        found = self.found
        with self.open_file() as recording:
            stored = [name for name in recording.columns if name in columns]
            for steps in groups:
                rows = found.first + steps
                first, end, is_last = int(rows[0]), int(rows[-1]) + 1, rows == found.end - 1
                yield {name: recording.read(name, first, end)[rows - first] for name in stored} | {
                    "reward": np.array([found.points.get(row, 0) for row in rows], np.float32),
                    "terminated": is_last & found.terminated,
                    "truncated": is_last & (not found.terminated),
                }


def imported_games(open_file: Opener, sha256: str) -> Games:
    """A file's games, found in a pass that also checks every value. Their order gives their ids.

    If the scoreboard cannot be read, all rows count as one game, which has no rewards.
    """
    with open_file() as recording:
        columns, rows = list(recording.columns), recording.rows
        if recording.is_bgr:
            say("The court is blue, so these frames are BGR. Importing them as RGB.")
        with progress_bar("Checking", rows * len(columns), "value") as bar:

            def slices(name: str) -> Iterator[np.ndarray]:
                for first in range(0, rows, _SLICE_ROWS):
                    yield (values := recording.read(name, first, min(first + _SLICE_ROWS, rows)))
                    bar.update(len(values))

            for name in columns[1:]:
                sum(map(len, slices(name)))
            try:
                stretches = find_games(slices("observation"))
                columns += _FROM_SCOREBOARD
            except UnreadableError as error:
                stretches = [FoundGame(0, rows)]
                say(f"The scoreboard cannot be read: {error}. Importing without rewards or games.")
    return Games(
        ImportedGame(
            id=index,
            split=split_of(index),
            length=len(found),
            columns=tuple(columns),
            config="default",
            found=found,
            open_file=open_file,
            file_sha256=sha256,
        )
        for index, found in enumerate(stretches)
    )


def imported_configs(games: Games) -> tuple[str, ...]:
    """The configs that imported games can be written as."""
    return ("default", "light", EPISODES) if "reward" in games.columns else ("default", "light")


@dataclass(frozen=True)
class _StoredArray:
    stream: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    bfloat16: bool = False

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
        with open(path, "rb") as file, ExitStack() as stack:
            start = file.read(64)
            if start.startswith(b"version https://git-lfs"):
                raise DataError("It is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if start.startswith(b"PK\x03\x04"):
                yield Recording(_npz(file, stack))
            elif start[8:9] == b"{":
                yield Recording(_safetensors(file, path))
            elif start.startswith(b"\x80"):
                raise DataError(_PICKLE)
            else:
                raise DataError("It is neither safetensors nor .npz." if start else "It is empty.")
    except DataError as error:
        raise DataError(f"{path} cannot be imported. {error}") from None


def _safetensors(file: IO[bytes], path: Path) -> dict[str, _StoredArray | None]:
    """Every key in the file. Only the arrays of known keys are opened."""
    try:
        with safe_open(path, "np") as checked:  # It compares the header with the file's size.
            arrays: dict[str, _StoredArray | None] = dict.fromkeys(checked.keys())
    except SafetensorError as error:
        raise _damaged(error) from None
    file.seek(0)
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    for name in _KNOWN_KEYS & arrays.keys():
        kind, offset = header[name]["dtype"], file.tell() + header[name]["data_offsets"][0]
        if kind not in _TYPES:
            raise DataError(f"{name!r} has the type {kind}, expected one of {list(_TYPES)}.")
        shape, dtype = tuple(header[name]["shape"]), np.dtype(_TYPES[kind])
        arrays[name] = _StoredArray(file, offset, shape, dtype, kind == "BF16")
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
    if (size := stream.tell() + math.prod(shape) * dtype.itemsize) > member.file_size:
        raise _damaged(f"{member.filename} has {member.file_size:,} of {size:,} bytes")
    return _StoredArray(stream, stream.tell(), shape, dtype)


def _damaged(reason: object) -> DataError:
    return DataError(
        f"It does not hold what its header claims ({reason}), so it is cut off or its header is "
        "damaged. Download or copy it again."
    )
