"""The area resize from the console's screen to an observation.

Pillow's box filter ignores partly covered pixels, so it is not this resize. All sums here are
whole numbers that float32 holds exactly, so every machine computes the same frame.
"""

import threading
from typing import Any

import numpy as np
import xxhash

from pong_mcts.spec import FRAME_SHAPE

SCREEN_SHAPE = (210, 160, 3)


def _overlaps(source: int, target: int) -> np.ndarray:
    """`[target, source]`: how much of each source pixel lies in each target pixel."""
    fine = np.repeat(np.eye(source, dtype=np.float32), target, axis=0)
    return fine.reshape(target, source, source).sum(axis=1)


# The weights repeat: every 35 rows become 16, and every 5 columns become 3.
_ROWS = _overlaps(35, 16)
_COLUMNS = np.kron(_overlaps(5, 3).T, np.eye(3, dtype=np.float32))
_AREA = 35 * 5  # Odd, so rounding never meets a tie.

# So a tile of 35 x 20 pixels can be resized alone, to 16 x 12. These are its sizes and their count.
_HEIGHT, _WIDTH, _DOWN, _ACROSS = 35, 20, 6, 8
_TILE_OF_WORD = (np.arange(210)[:, None] // _HEIGHT * _ACROSS + np.arange(40) // 5).ravel()
_MOST_TILES = 40_000  # 30 MB


def _shrink(bands: np.ndarray) -> np.ndarray:
    """uint8 `[n, 35, 5 * k, 3]` to `[n * 16, 3 * k, 3]`."""
    rows = _ROWS @ bands.reshape(len(bands), _HEIGHT, -1).astype(np.float32)
    sums = rows.reshape(2 * len(bands), -1, 15) @ _COLUMNS
    sums *= 1 / _AREA
    return np.rint(sums, out=sums).astype(np.uint8).reshape(16 * len(bands), -1, 3)


def resize_screen(screen: np.ndarray) -> np.ndarray:
    """Average uint8 `[210, 160, 3]` down to `[96, 96, 3]`, as OpenCV's `INTER_AREA` does."""
    return _shrink(screen.reshape(_DOWN, _HEIGHT, -1, 3))


class Tiles:
    """A console's colours, learned as they appear, and the tiles that were resized before."""

    def __init__(self) -> None:
        self.palette, self._known = np.zeros((256, 3), np.uint8), b""
        self._places, self._lock = dict[bytes, int](), threading.Lock()
        # One array: many small ones among a network's large ones would pin gigabytes of heap.
        self._resized = np.empty((_MOST_TILES, 16, 12, 3), np.uint8)

    def learn(self, ale: Any, numbers: np.ndarray) -> None:
        """`numbers` holds colours of the screen that `ale` now shows."""
        if not self._knows(numbers):
            self.palette[screen := ale.getScreen()] = ale.getScreenRGB()
            self._known += np.unique(screen).tobytes()

    def _knows(self, numbers: np.ndarray) -> bool:
        return not numbers.tobytes().translate(None, self._known)

    def resize(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` `[16, 12, 3]` from the maximum of two frames' tiles `[2, 35, 20]`."""
        key = xxhash.xxh3_128_digest(numbers.tobytes())
        with self._lock:
            if (place := self._places.get(key)) is None:
                if len(self._places) == _MOST_TILES:
                    self._places.clear()
                self._add({key: numbers})
                place = self._places[key]
            out[:] = self._resized[place]

    def _add(self, tiles: dict[bytes, np.ndarray]) -> None:
        colours, first = self.palette.take(list(tiles.values()), axis=0), len(self._places)
        resized = _shrink(np.maximum(colours[:, 0], colours[:, 1]))
        self._resized[first : first + len(tiles)] = resized.reshape(-1, 16, 12, 3)
        self._places.update(zip(tiles, range(first, first + len(tiles)), strict=True))

    def observations(self, screens: np.ndarray) -> np.ndarray | None:
        """`[n, 96, 96, 3]` from the last two frames of consecutive steps, `[n, 2, 210, 160]`.

        It is `None` if they hold a colour that has not been learned. `n` is at most 800.
        """
        words = screens.view(np.uint32).reshape(len(screens), -1)
        step, word = np.divmod(np.flatnonzero(words[1:] != words[:-1]), words.shape[1])
        changed = np.zeros((len(screens), _DOWN * _ACROSS), bool)
        changed[0] = changed[step + 1, _TILE_OF_WORD[word % len(_TILE_OF_WORD)]] = True
        if not (self._knows(screens[0]) and self._knows(words[step + 1, word])):
            return None

        step, tile = changed.nonzero()
        # Each row of a tile is viewed as one item, which NumPy moves far faster than its bytes.
        rows = screens.view(f"V{_WIDTH}").reshape(-1, 2, _DOWN, _HEIGHT, _ACROSS)
        tiles = np.ascontiguousarray(rows[step, :, tile // _ACROSS, :, tile % _ACROSS])
        tiles = tiles.view(np.uint8).reshape(-1, 2, _HEIGHT, _WIDTH)
        keys = [xxhash.xxh3_128_digest(tile.data) for tile in tiles]
        with self._lock:
            if len(self._places) + len(keys) > _MOST_TILES:
                self._places.clear()
            if new := {key: tiles[i] for i, key in enumerate(keys) if key not in self._places}:
                self._add(new)
            resized = self._resized[[self._places[key] for key in keys]]

        # A tile that did not change is the one from its latest change.
        latest = np.maximum.accumulate(changed * (changed.cumsum().reshape(changed.shape) - 1))
        rows = resized.reshape(-1, 16, 36).view("V36").take(latest, axis=0)
        frames = np.ascontiguousarray(rows.reshape(-1, _DOWN, _ACROSS, 16).swapaxes(2, 3))
        return frames.view(np.uint8).reshape(-1, *FRAME_SHAPE)


PONG_TILES = Tiles()


class Screens:
    """The console's last two frames, as colour numbers.

    Few tiles change in a step, and the ball and the paddles soon repeat their looks in one.
    """

    def __init__(self, ale: Any, tiles: Tiles = PONG_TILES) -> None:
        self._ale, self._tiles, self._new = ale, tiles, ale.getScreen()
        tiles.learn(ale, self._new)
        self._numbers, self._frame = np.stack([self._new] * 2), np.empty(FRAME_SHAPE, np.uint8)
        self._stale = set(range(_DOWN * _ACROSS))

    def take(self, slot: int) -> None:
        """Read the console's screen as frame 0 or 1."""
        self._ale.getScreen(self._new)
        new, old = self._new.view(np.uint32).ravel(), self._numbers[slot].view(np.uint32).ravel()
        (changed,) = (new != old).nonzero()
        old[changed] = words = new[changed]
        self._tiles.learn(self._ale, words)
        self._stale.update(_TILE_OF_WORD[changed].tolist())

    def maximum(self) -> np.ndarray:
        """uint8 `[210, 160, 3]`."""
        return np.maximum(*self._tiles.palette.take(self._numbers, axis=0))

    def observation(self) -> np.ndarray:
        """`resize_screen` of the maximum."""
        large = self._numbers.reshape(2, _DOWN, _HEIGHT, _ACROSS, _WIDTH)
        small = self._frame.reshape(_DOWN, 16, _ACROSS, 12, 3)
        while self._stale:
            y, x = divmod(self._stale.pop(), _ACROSS)
            self._tiles.resize(large[:, y, :, x], small[y, :, x])
        return self._frame.copy()
