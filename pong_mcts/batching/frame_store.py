"""The frame store: the frames and columns of some games, memory-mapped from the cache.

A store is a folder of flat arrays for the frames and the small columns, and one more for each extra
column. A folder is named by its content, built once, checked on opening and rebuilt if damaged.

A frame is stored as the 8-byte words in which it differs from a shared background. For Pong's
frames, that is a few percent of them. A frame that differs everywhere is still exact, at 1.25 times
its raw size.

Workers that replay games import this module, so it imports neither torch nor `datasets`.
"""

import hashlib
import json
import math
import mmap
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from pong_mcts.dataset.game import CHUNK_ROWS, Chunk, Game, ReplayedGame
from pong_mcts.dataset.schema import BATCHED, COLUMNS, END_FLAGS, OF_NETWORKS, check_one_game
from pong_mcts.errors import DataError, check_choice
from pong_mcts.game.points import BOARD_ROWS, find_points, is_unshaped, read_scoreboards
from pong_mcts.runtime.cache import (
    NAME_FILE,
    STORE_FORMAT,
    build_lock,
    cache_dir,
    remembered_sha256,
    writable,
)
from pong_mcts.runtime.files import delete_unless_open, staged_folder, write_json
from pong_mcts.runtime.processes import default_workers, run_jobs
from pong_mcts.runtime.progress import progress_bar, say, say_if_slow
from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_SHAPE, SEARCH_PATH_STEPS

if TYPE_CHECKING:
    from pong_mcts.dataset.games import Games

WORDS = math.prod(FRAME_SHAPE) // 8
_STORES, _INDEX = f"frames-{STORE_FORMAT}", "index.json"
_FRAMES = "observation"  # Among the extra columns' names, it stands for the folder of the frames.
_BACKGROUND_FRAMES = 65
_SCORES = 21
_MANY_FRAMES = 50_000
_REPLAYED_AT_ONCE = 32  # Few enough frames to stay in the processor's cache.
# The byte of a frame that each court pixel is; and each word's first court pixel, then their count.
_COURT_BYTES = np.arange(WORDS * 8).reshape(FRAME_SHAPE)[COURT].ravel()
_FIRST_PIXELS = _COURT_BYTES.searchsorted(np.arange(WORDS + 1) * 8)
_FIRST_WORD, _LAST_WORD = _COURT_BYTES[0] // 8, _COURT_BYTES[-1] // 8
# `[WORDS, 3]`: the court pixels in each word, and their places in its little-endian bits.
# Where a word has only two, the second is repeated, because a loop of fixed length is faster.
_PIXELS = np.minimum(_FIRST_PIXELS[:-1, None] + np.arange(3), _FIRST_PIXELS[1:, None] - 1)
_PIXELS, _SHIFTS = _PIXELS.astype(np.uint16), (_COURT_BYTES[_PIXELS] % 8 * 8).astype(np.uint8)

# Encoded frames are these arrays. Frame `i` is `background` with `words[j]` at `places[j]`, for
# each `j` from `ends[i - 1]` to before `ends[i]`.
CODE = {"background": np.uint64, "ends": np.int64, "places": np.uint16, "words": np.uint64}
Code = tuple[np.ndarray, ...]


def as_words(frames: np.ndarray) -> np.ndarray:
    """Contiguous uint8 `[..., 96, 96, 3]` seen as uint64 `[frames, WORDS]`."""
    return frames.reshape(-1, WORDS * 8).view(np.uint64)


def background_of(frames: np.ndarray) -> np.ndarray:
    """`[WORDS]`: each byte's median over `frames`."""
    return as_words(np.sort(frames, axis=0)[len(frames) // 2])[0]


def encode(frames: np.ndarray, background: np.ndarray) -> Chunk:
    """The frames' `places` and `words`, end to end, and the `counts` of those in each frame."""
    words = as_words(frames)
    differs = words != background
    spots = np.flatnonzero(differs)
    places = (spots % WORDS).astype(np.uint16)
    return {"counts": differs.sum(axis=1), "places": places, "words": words.ravel()[spots]}


class Decoder:
    """Decodes with NumPy at first, and with a compiled loop once it has been asked for many frames.

    The loop is faster, but Numba takes seconds and 100 MB to load and compile it. A negative row
    gives a frame of zeros.
    """

    def __init__(self, code: Code) -> None:
        self._code, self._decoded = code, 0

    def __call__(self, rows: np.ndarray, cropped: bool = False) -> np.ndarray:
        """The frames of `rows` `[n]`, or only their `COURT` if `cropped`."""
        out = np.empty((len(rows), *(COURT_SHAPE if cropped else FRAME_SHAPE)), np.uint8)
        if cropped:
            background, *changes = self._code
            blank = background.view(np.uint8).reshape(FRAME_SHAPE)[COURT].ravel()
            _compiled(_court_loop)(rows, (blank, *changes), out.reshape(len(rows), -1))
        else:
            self._decoded += len(rows)
            decode = _compiled(_frame_loop) if self._decoded > _MANY_FRAMES else _with_numpy
            decode(rows, self._code, as_words(out))
        return out


@cache
def _compiled(loop: Callable[..., None]) -> Callable[..., None]:
    from pong_mcts.kernels.compiled import compiled

    return compiled(loop)


def _with_numpy(rows: np.ndarray, code: Code, out: np.ndarray) -> None:
    background, ends, places, words = code
    firsts = np.where(rows > 0, ends[rows.clip(1) - 1], 0)
    counts = np.where(rows < 0, 0, ends[rows] - firsts)
    entries = np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)
    out[:], out[rows < 0] = background, 0
    out[np.arange(len(rows)).repeat(counts), places[entries]] = words[entries]


def _frame_loop(rows: np.ndarray, code: Code, out: np.ndarray) -> None:
    background, ends, places, words = code
    for i, row in enumerate(rows):
        frame = out[i]
        if row < 0:
            frame[:] = 0
            continue
        for place in range(WORDS):
            frame[place] = background[place]
        for entry in range(ends[row - 1] if row else 0, ends[row]):
            frame[places[entry]] = words[entry]


def _court_loop(rows: np.ndarray, code: Code, out: np.ndarray) -> None:
    blank, ends, places, words = code
    for i, row in enumerate(rows):
        court = out[i]
        if row < 0:
            court[:] = 0
            continue
        for pixel in range(len(blank)):
            court[pixel] = blank[pixel]
        # Unsigned indices spare the checks for negative ones.
        for entry in range(np.uint64(ends[row - 1] if row else 0), np.uint64(ends[row])):
            place, word = places[entry], words[entry]
            if _FIRST_WORD <= place <= _LAST_WORD:
                for k in range(3):
                    court[_PIXELS[place, k]] = word >> _SHIFTS[place, k]


def usual_columns(games: "Games") -> list[str]:
    """The columns that every store of `games` has. Hidden states are six times all of these."""
    return [name for name in BATCHED if name in games.columns and name != "hidden_state"]


class FrameStore:
    """The frames and columns of `games`, stored on first use. It pickles as its paths.

    Its arrays may have the rows of other games too, so that choices from one set of games share
    one store.

    Args:
        extra: The names of columns beyond those that batches have.
        workers: The processes that replay games.

    Attributes:
        bounds: `[games, 2]`, each game's first row and the row after its last.
        episode_ids: `[games]`.
        folders: Where its arrays are, the frames' first.
    """

    def __init__(
        self,
        games: "Games",
        hidden_states: bool = False,
        extra: Sequence[str] = (),
        workers: int | None = None,
    ) -> None:
        if absent := [name for name in (_FRAMES, "action") if name not in games.columns]:
            raise DataError(f"This data has no {absent[0]!r} column; it has {[*games.columns]}.")
        if hidden_states and "hidden_state" not in games.columns:
            raise DataError(
                "This data has no 'hidden_state' column. The config `default` has one, for games "
                "that an expert played."
            )
        for name in extra:
            check_choice("column", name, [other for other in games.columns if other != _FRAMES])
        if "episode_id" not in games.columns:
            say("This data's game boundaries are unknown, so windows and stacks may cross games.")

        usual = usual_columns(games)
        self._batched, self._extra = [*usual[1:], *["hidden_state"] * hidden_states], extra
        apart = [name for name in (*self._batched, *extra) if name not in usual]
        contents = {_FRAMES: usual} | {name: [name] for name in apart}
        stored = games.whole if _is_cheap(games, contents) else games
        self._folders = _ensure_folders(stored, contents, workers or default_workers())
        self.folders, self._rows = list(self._folders.values()), stored.steps

        ends = np.cumsum([game.length for game in stored])
        chosen = np.isin(stored.ids, games.ids)
        self.bounds = np.stack([np.append(0, ends[:-1]), ends], axis=1)[chosen]
        self.episode_ids = np.array(games.ids)

    @cached_property
    def _bytes(self) -> dict[str, np.ndarray]:
        return _map_arrays(self._folders[_FRAMES])

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(tuple(self._bytes[name].view(dtype) for name, dtype in CODE.items()))

    @cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The columns that batches have, each `[rows, ...]`."""
        return {name: self._column(name) for name in self._batched}

    @cached_property
    def extra(self) -> dict[str, np.ndarray]:
        """The extra columns that were asked for, each `[rows, ...]`."""
        return {name: self.columns.get(name, self._column(name)) for name in self._extra}

    def _column(self, name: str) -> np.ndarray:
        if name not in self._folders:
            return self._bytes[name].view(COLUMNS[name].dtype).reshape(-1, *COLUMNS[name].shape)
        stored = _map_arrays(self._folders[name])
        dtype, shape = json.loads(stored["form"].tobytes())
        return stored["values"].view(dtype).reshape(self._rows, *shape)

    @cached_property
    def ended(self) -> np.ndarray:
        """bool `[games]`: whether each game's last row is marked as terminated or truncated."""
        lasts = self.bounds[:, 1] - 1
        flags = [self.columns[name][lasts] for name in END_FLAGS if name in self.columns]
        return np.any([np.zeros(len(lasts), bool), *flags], axis=0)

    def points(self, rows: slice, stop_at_points: bool = False) -> np.ndarray | None:
        """bool `[T]`: which of some consecutive rows of one game ended a rally, if it is known."""
        boards = self._bytes["scoreboards"].view(np.uint64)[rows]
        rewards, first = self.columns["reward"][rows], rows.start
        found = find_points(rewards, boards, lambda steps: self.frames(first + steps))
        return points_or_rewards(found, rewards, stop_at_points)

    def all_points(self, stop_at_points: bool) -> np.ndarray | None:
        """bool `[rows]`: the `points` of all its games, if each game's are known."""
        points = np.zeros(self._rows, bool)
        for first, end in self.bounds:
            if (found := self.points(slice(first, end), stop_at_points)) is None:
                return None
            points[first:end] = found
        return points

    def release_memory(self) -> None:
        """Call after a read: gigabytes of hidden states would otherwise end up resident."""
        mapped: object = (self.columns | self.extra).get("hidden_state")
        while isinstance(mapped, np.ndarray):
            mapped = mapped.base
        if isinstance(mapped, mmap.mmap) and sys.platform != "win32":  # Windows has no `madvise`.
            mapped.madvise(mmap.MADV_DONTNEED)

    def frames(self, rows: np.ndarray, cropped: bool = False) -> np.ndarray:
        """uint8 `[*rows.shape, 96, 96, 3]`, or `[*rows.shape, 72, 96]` if `cropped`.

        A negative row gives a frame of zeros.
        """
        if rows.max() >= self._rows:  # Compiled code does not check bounds.
            raise IndexError(f"Row {rows.max()} is past the store's {self._rows} rows.")
        frames = self._decoder(rows.ravel(), cropped)
        return frames.reshape(*rows.shape, *frames.shape[1:])

    def __getstate__(self) -> dict[str, Any]:
        mapped = "_bytes", "_decoder", "columns", "extra"
        return {name: value for name, value in vars(self).items() if name not in mapped}


def points_or_rewards(
    found: np.ndarray | None, rewards: np.ndarray, stop_at_points: bool = False
) -> np.ndarray | None:
    """The points that were `found` in the frames; failing that, the steps with an unshaped reward.

    Args:
        stop_at_points: The caller's sums depend on the answer. So it is warned if the rewards had
            to be trusted, and refused if there is no answer.
    """
    if found is not None:
        return found
    problem = "`stop_at_points` reads points from Pong's scoreboard, which these frames do not show"
    if is_unshaped(rewards):
        if stop_at_points:
            warnings.warn(f"{problem}. Every reward of 1 or -1 counts as a point.", stacklevel=1)
        return rewards != 0
    if stop_at_points:
        raise DataError(
            f"{problem}, and the rewards are not just -1, 0 and 1. Keep the original frames and "
            "transform the batches instead, or pass stop_at_points=False."
        )
    return None


def _is_cheap(games: "Games", contents: Mapping[str, list[str]]) -> bool:
    """Whether a store of all the games that `games` were chosen from needs no extra replay."""
    whole = games.whole
    if len(whole) == len(games) or not any(isinstance(game, ReplayedGame) for game in whole):
        return True
    return all(_is_whole(cache_dir() / _STORES / whole.only(c).key) for c in contents.values())


def _ensure_folders(
    games: "Games", contents: Mapping[str, list[str]], workers: int
) -> dict[str, Path]:
    """A folder for each of `contents`. Those that are missing are filled in one pass."""
    folders, writers = {}, {}
    with ExitStack() as stack:
        for name in sorted(contents):  # Every process takes the locks in one order.
            folders[name], is_missing = _claim(games.only(contents[name]).key, stack)
            if is_missing:
                writers[name] = _Writer(stack.enter_context(staged_folder(folders[name])), stack)
        if writers:
            _fill(writers, games, [c for name in writers for c in contents[name]], workers)
        for name, writer in writers.items():
            writer.finish(f"{'frames' if name == _FRAMES else name} of {_in_words(games)}")
    return {name: folders[name] for name in contents}


def _in_words(games: "Games") -> str:
    """What `pong-mcts cache` calls them."""

    def origin(game: Game) -> str:
        if game.config is None:
            return "a loaded Dataset"
        what = f"task {game.task}" if game.task else f"config {game.config}"
        return f"{what}, {game.split}" + (f", in {game.source.name}" if game.source else "")

    return f"{len(games)} game(s): {'; '.join(dict.fromkeys(map(origin, games)))}"


def _claim(key: str, stack: ExitStack) -> tuple[Path, bool]:
    """The folder for `key`, and whether it is missing. If so, `stack` now holds its lock."""
    root = cache_dir() / _STORES
    if _is_whole(root / key):
        return root / key, False
    folder = writable(root) / key
    stack.enter_context(build_lock(folder))
    if _is_whole(folder):  # Another process built it while this one waited.
        return folder, False
    if folder.exists():
        if not delete_unless_open(folder):  # On Windows, a loader may still have it mapped.
            return _claim(f"{key}-rebuilt", stack)
        say(f"The frame store in {folder} is damaged. Building it again.")
    return folder, True


class _Writer:
    """Appends to the arrays in `folder`. `stack` closes their files after an error."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack.enter_context(ExitStack())
        self._files: dict[str, tuple[BinaryIO, Any]] = {}
        self._form = ""

    def append(self, arrays: Chunk) -> None:
        for name, array in arrays.items():
            if name not in self._files:
                path = self._folder / f"{name}.bin"
                self._files[name] = self._stack.enter_context(path.open("wb")), hashlib.sha256()
            file, total = self._files[name]
            file.write(data := array.tobytes())
            total.update(data)

    def append_column(self, name: str, values: np.ndarray) -> None:
        """For a column of any type and shape. The array `form` records those."""
        form = json.dumps([values.dtype.str, values.shape[1:]])
        if not self._form:
            self._form = form
            self.append({"form": np.frombuffer(form.encode(), np.uint8)})
        if form != self._form:
            raise DataError(f"{name!r} must hold numbers, of one type and shape in every row.")
        self.append({"values": values})

    def finish(self, title: str) -> None:
        (self._folder / NAME_FILE).write_text(title, encoding="utf-8", errors="replace")
        hashes = {f"{name}.bin": total.hexdigest() for name, (_, total) in self._files.items()}
        write_json(self._folder / _INDEX, hashes)


def _fill(writers: Mapping[str, _Writer], games: "Games", columns: list[str], workers: int) -> None:
    frames, background, words = writers.get(_FRAMES), np.empty(0, np.uint64), 0
    if frames:
        frames.append({"background": (background := _background(games))})
    with (
        progress_bar("Frame store", games.steps, "frame") as bar,
        closing(_encode_games(games, columns, background, workers)) as encoded,
    ):
        for game, chunks in encoded:
            order: dict[str, list[np.ndarray]] = {name: [] for name in ("step", *END_FLAGS)}
            for code, values in chunks:
                bar.update(len(next(iter(values.values()))))
                for name in values.keys() & writers.keys():
                    writers[name].append_column(name, values.pop(name))
                for name in values.keys() & order.keys():
                    order[name].append(values[name])
                if "search_path" in values:
                    values["search_path"] = values["search_path"][:, :SEARCH_PATH_STEPS]
                if frames:
                    code["ends"] = words + code.pop("counts").cumsum(dtype=np.int64)
                    words = code["ends"][-1]
                    frames.append(code | values)
            check_one_game({n: np.concatenate(v) for n, v in order.items() if v}, f"Game {game.id}")


def _encode_games(
    games: "Games", columns: list[str], background: np.ndarray, workers: int
) -> Generator[tuple[Game, Iterable[tuple[Chunk, Chunk]]], None, None]:
    """Each game in order, with its encoded chunks. Replays run ahead, a game on each worker."""
    replayed, finished = (
        [game for game in games if isinstance(game, ReplayedGame)],
        dict[int, Any](),
    )
    with closing(
        run_jobs(partial, (_encode_whole, columns, background), replayed, workers)
    ) as results:
        for game in games:
            while isinstance(game, ReplayedGame) and game.id not in finished:
                finished |= next(results)
            yield game, finished.pop(game.id, None) or _encode_chunks(columns, background, game)


def _encode_whole(columns: list[str], background: np.ndarray, game: Game) -> dict[int, Any]:
    return {game.id: list(_encode_chunks(columns, background, game))}


def _encode_chunks(
    columns: list[str], background: np.ndarray, game: Game
) -> Iterator[tuple[Chunk, Chunk]]:
    """For some rows at a time: their frames' code and scoreboards, and their other columns."""
    # A network's rounding depends on its batch, which must be that of a dataset's files.
    is_free = isinstance(game, ReplayedGame) and {*columns}.isdisjoint(OF_NETWORKS)
    for chunk in game.chunks(columns, _REPLAYED_AT_ONCE if is_free else CHUNK_ROWS):
        code = {}
        if (frames := chunk.pop(_FRAMES, None)) is not None:
            code = encode(frames, background) | {"scoreboards": read_scoreboards(frames)}
        yield code, chunk


def _background(games: "Games") -> np.ndarray:
    """Any background gives the same frames back. A typical one only makes the store smaller."""
    if stored := [game for game in games if not isinstance(game, ReplayedGame)]:
        # Frames from far enough apart that the score has changed between them.
        chunks = (
            chunk[_FRAMES]
            for game in stored
            for chunk in game.chunks([_FRAMES], steps=np.arange(0, game.length, CHUNK_ROWS))
        )
        return background_of(np.concatenate([*islice(chunks, _BACKGROUND_FRAMES)]))
    # Imported late: reading a finished folder does not need the emulator.
    from pong_mcts.game.emulator import scoreboard_frames

    frames = np.stack([game.final_frame for game in games[:_BACKGROUND_FRAMES]])
    frames[:, BOARD_ROWS] = np.median(scoreboard_frames(_SCORES)[:, BOARD_ROWS], axis=0)
    return background_of(frames)


def _map_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Every array's bytes, memory-mapped and read-only."""
    return {
        path.stem: np.asarray(np.memmap(path, mode="r"))
        if path.stat().st_size
        else np.frombuffer(b"", np.uint8)
        for path in folder.glob("[!.]*.bin")
    }


def _is_whole(folder: Path) -> bool:
    try:
        with say_if_slow(f"Checking the frame store in {folder} for damage, once."):
            found = {path.name: remembered_sha256(path) for path in folder.glob("[!.]*.bin")}
        return bool(found) and found == json.loads((folder / _INDEX).read_bytes())
    except (OSError, ValueError):
        return False
