"""A lossless frame code: a shared background, and the 8-byte words that differ from it.

Pong's frames differ from their background in a few percent of words. A frame that differs
everywhere is still exact, at 1.25 times its raw size.

Workers that replay games import this module, so it imports neither torch nor `datasets`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from pong_mcts.dataset.game import CHUNK_ROWS, Chunk, Game, ReplayedGame
from pong_mcts.dataset.schema import OF_NETWORKS
from pong_mcts.game.points import read_scoreboards
from pong_mcts.spec import COURT, COURT_SHAPE, FRAME_SHAPE

WORDS = math.prod(FRAME_SHAPE) // 8
_MANY_FRAMES = 50_000
_REPLAYED_AT_ONCE = 32  # Few enough frames to stay in the processor's cache.
# The byte of a frame that each court pixel is; and each word's first court pixel, then their count.
_COURT_BYTES = np.arange(WORDS * 8).reshape(FRAME_SHAPE)[COURT].ravel()
_FIRST_PIXELS = _COURT_BYTES.searchsorted(np.arange(WORDS + 1) * 8)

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


class GameEncoder:
    """Reads `columns` of games, and encodes their frames against `background`."""

    def __init__(self, columns: Sequence[str], background: np.ndarray) -> None:
        self._columns, self._background = columns, background

    def chunks(self, game: Game) -> Iterator[tuple[Chunk, Chunk]]:
        """For some rows at a time: their frames' code and scoreboards, and their other columns."""
        # A network's rounding depends on its batch, which must be that of a dataset's files.
        is_free = isinstance(game, ReplayedGame) and {*self._columns}.isdisjoint(OF_NETWORKS)
        for columns in game.chunks(self._columns, _REPLAYED_AT_ONCE if is_free else CHUNK_ROWS):
            code = {}
            if (frames := columns.pop("observation", None)) is not None:
                code = encode(frames, self._background) | {"scoreboards": read_scoreboards(frames)}
            yield code, columns

    def __call__(self, game: Game) -> tuple[int, list[tuple[Chunk, Chunk]]]:
        """A worker's job: the game's id and all of its chunks."""
        return game.id, list(self.chunks(game))


class Decoder:
    """Decodes with NumPy at first, and with a compiled loop once it has been asked for many frames.

    The loop is faster, but Numba takes seconds and 100 MB to load and compile it. A negative row
    gives a frame of zeros.
    """

    def __init__(self, code: Code) -> None:
        self._code, self._decoded = code, 0

    def frames(self, rows: np.ndarray) -> np.ndarray:
        """uint8 `[n, 96, 96, 3]`, for `rows` `[n]`."""
        out = np.empty((len(rows), *FRAME_SHAPE), np.uint8)
        self._decoded += len(rows)
        decode = _compiled(_frame_loop) if self._decoded > _MANY_FRAMES else _with_numpy
        decode(rows, self._code, as_words(out))
        return out

    def courts(self, rows: np.ndarray) -> np.ndarray:
        """uint8 `[n, 72, 96]`: the `COURT` of those frames."""
        background, ends, places, words = self._code
        blank = background.view(np.uint8).reshape(FRAME_SHAPE)[COURT].ravel()
        out = np.empty((len(rows), len(blank)), np.uint8)
        _compiled(_court_loop)(rows, (blank, ends, places, words.view(np.uint8)), out)
        return out.reshape(-1, *COURT_SHAPE)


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
    blank, ends, places, word_bytes = code
    for i, row in enumerate(rows):
        court = out[i]
        if row < 0:
            court[:] = 0
            continue
        for pixel in range(len(blank)):
            court[pixel] = blank[pixel]
        for entry in range(ends[row - 1] if row else 0, ends[row]):
            for pixel in range(_FIRST_PIXELS[places[entry]], _FIRST_PIXELS[places[entry] + 1]):
                court[pixel] = word_bytes[8 * entry + (_COURT_BYTES[pixel] & 7)]
