"""The frame store: a split's frames and columns, memory-mapped from the cache."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from pong_mcts.batching import frame_codec
from pong_mcts.batching.array_cache import ensure_arrays, map_arrays, release_pages
from pong_mcts.batching.batch import COLUMNS
from pong_mcts.batching.collate import check_one_game
from pong_mcts.batching.points import points_or_rewards
from pong_mcts.batching.store_chunks import extra_column_chunks, frame_chunks, hidden_state_chunks
from pong_mcts.batching.tables import LoggedGames, Tables
from pong_mcts.batching.windows import game_bounds
from pong_mcts.errors import DataError, check_choice
from pong_mcts.game.points import find_points
from pong_mcts.spec import FRAME_SHAPE

_CODE = {"background": np.uint64, "ends": np.int64, "places": np.uint16, "words": np.uint64}


def store_key(tables: Tables | LoggedGames) -> str:
    return tables.key(["observation", *_small_columns(tables)])


def _small_columns(tables: Tables | LoggedGames) -> list[str]:
    """The columns that are always stored beside the frames."""
    return [name for name in COLUMNS if name in tables.columns and name != "hidden_state"]


class FrameStore:
    """The frames and columns of `tables`, stored on first use. It pickles as its paths.

    Attributes:
        key: A hash of the data.
        bounds: `[games, 2]`, each game's first row and the row after its last.
        episode_ids: `[games]`. Data without that column counts as the one game 0.
    """

    def __init__(
        self, tables: Tables | LoggedGames, hidden_states: bool = False, further: Sequence[str] = ()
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

        small, self.key, self._rows = _small_columns(tables), store_key(tables), tables.rows
        files = cast(Tables, tables)  # `LoggedGames` has only small columns, so it is never read.
        self.folders = [ensure_arrays(self.key, lambda: frame_chunks(tables, small))]
        if hidden_states:  # Stored separately, because they are six times the size of all the rest.
            key = f"{tables.key(['hidden_state'])}-hidden"
            self.folders.append(ensure_arrays(key, lambda: hidden_state_chunks(files)))
        self._decode = frame_codec.Decoder()
        self._further: dict[str, Path | None] = {}
        for name in further:
            if name in small:
                self._further[name] = None
                continue
            kind = str(next(files.read([name]))[name].type)
            key = hashlib.sha256(repr((tables.key([name]), name, kind)).encode()).hexdigest()
            chunks = partial(extra_column_chunks, files, name)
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
        """The extra columns that were asked for, each `[rows, ...]`."""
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

    def points(self, bounds: np.ndarray, stop_at_points: bool) -> np.ndarray | None:
        """bool `[rows]`: the steps of the games in `bounds` that ended a rally, if it is known."""
        rewards, boards = self.columns["reward"], self._bytes["scoreboards"].view(np.uint64)
        points = np.zeros(len(rewards), bool)
        for first, end in bounds:
            found = find_points(
                rewards[first:end], boards[first:end], partial(self._frames_after, first)
            )
            if (found := points_or_rewards(found, rewards[first:end], stop_at_points)) is None:
                return None
            points[first:end] = found
        return points

    def _frames_after(self, first: int, offsets: np.ndarray) -> np.ndarray:
        return self.frames(first + offsets)

    def release_memory(self) -> None:
        """Call after a read: gigabytes of hidden states would otherwise end up resident."""
        for columns in (self.columns, self.further):
            if "hidden_state" in columns:
                release_pages(columns["hidden_state"])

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
