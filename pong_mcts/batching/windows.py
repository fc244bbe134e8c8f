"""Cutting games into windows: from a frame store for the loader, and over a user's dataset."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import torch.utils.data

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.collate import as_row
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.labels import END_FLAGS, Returns, assemble, player_discount
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.schema import from_arrow, to_column
from pong_mcts.dataset.tables import LoadedRows, check_has_games, find_games, scattered
from pong_mcts.errors import DataError, check_count
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.progress import say

MAX_WINDOW = 100_000


class WindowIndex:
    """Numbers the windows of games of some `lengths`, without listing them."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, window: int, stride: int) -> None:
        self._lengths = lengths = np.asarray(lengths)
        self.window, self._stride = int(window), int(stride)
        # A game's windows stop with the first that reaches its end.
        to_reach_end = 1 + -(-np.maximum(lengths - window, 0) // stride)
        counts = np.minimum(to_reach_end, -(-lengths // stride))
        self._firsts = np.concatenate([[0], counts.cumsum()])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, numbers: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For windows `numbers`: the game's index, the first step, and the step after the last."""
        games = self._firsts.searchsorted(numbers, side="right") - 1
        firsts = (numbers - self._firsts[games]) * self._stride
        return games, firsts, np.minimum(firsts + self.window, self._lengths[games])


def returns_of(games: Games, store: FrameStore, returns: Returns) -> dict[str, np.ndarray]:
    """The columns that follow from the rewards of whole games, for each row of their store."""
    if "reward" not in store.columns:
        return {}
    points = store.all_points(returns.stop_at_points)
    known = {} if points is None else {"point": points}
    columns = store.columns | known
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(columns["reward"]), np.float32))
    sources = {game.offset: game.source for game in games}  # One for each that was joined.
    has_values = "root_value" in columns
    discounts = {at: player_discount(one if has_values else None) for at, one in sources.items()}
    for game, (first, end) in zip(games, store.bounds.tolist(), strict=True):
        steps = {name: column[first:end] for name, column in columns.items()}
        sums["return_to_go"][first:end] = steps["reward"][::-1].cumsum()[::-1]
        for name, values in returns.of(steps, discounts[game.offset]).items():
            sums[name][first:end] = values
    if {*END_FLAGS} <= columns.keys() and not store.ended.all():
        say(f"{(~store.ended).sum()} game(s) stop short of their end, so returns are partial.")
    return {**known, **sums}


@dataclass
class WindowReader:
    """Reads numbered windows of a store's games. Most fields are `make_loader`'s arguments.

    Attributes:
        derived: Columns to give beside the store's own.
    """

    store: FrameStore
    index: WindowIndex
    derived: dict[str, np.ndarray]
    burn_in: int
    frame_stack: int
    cropped: bool
    share_frames: bool

    def __call__(self, numbers: np.ndarray) -> Batch:
        games, firsts, ends = (part[:, None] for part in self.index.locate(numbers))
        begins = np.maximum(firsts - self.burn_in, 0)
        steps = begins + np.arange(self.burn_in + self.index.window)
        rows, padding = self.store.bounds[games, 0] + steps, steps >= ends
        if self.share_frames and not padding.any():  # A padded step's stack is all zeros.
            # All of a window's stacks are views of the one long stack at its last step.
            shown = stack_rows(rows[:, -1], steps[:, -1], rows.shape[1] + self.frame_stack - 1)
            frames = torch.from_numpy(self.store.frames(shown, self.cropped))
            stacks = frames.unfold(1, self.frame_stack, 1).movedim(-1, 2)
        else:
            shown = np.where(padding[..., None], -1, stack_rows(rows, steps, self.frame_stack))
            stacks = torch.from_numpy(self.store.frames(shown, self.cropped))

        def take(sources: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            taken = {name: column.take(rows, 0, mode="clip") for name, column in sources.items()}
            for column in taken.values():
                column[padding] = 0
            return taken

        columns, further = take(self.store.columns | self.derived), take(self.store.further)
        columns.setdefault("step", np.where(padding, 0, steps))
        self.store.release_memory()
        labelled = (steps >= firsts) & ~padding
        return assemble(stacks, columns, (ends - begins)[:, 0], labelled, further)


class _Windows(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: datasets.Dataset, length: int) -> None:
        check_has_games(dataset.column_names)
        ids = LoadedRows(dataset.select_columns("episode_id").with_format(None))
        lengths = [game.length for game in find_games([ids], split="train")]
        self._dataset, self._starts = dataset, np.cumsum([0, *lengths])
        self._index = WindowIndex(lengths, length, length)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Any:
        game, first, end = self._index.locate(range(len(self))[number])
        start = self._starts[game]
        with _naming_nulls(self._dataset):
            return self._dataset[int(start + first) : int(start + end)]


class _StreamedWindows(torch.utils.data.IterableDataset[Any]):
    def __init__(self, dataset: Any, length: int) -> None:
        self._dataset, self._length = dataset, length

    def __iter__(self) -> Iterator[list[Any]]:
        def game(row: Any) -> int:
            row = as_row(row)
            check_has_games(row)
            return int(to_column("episode_id", [row["episode_id"]])[0])

        # A stream gives each worker its own shards, and a shard holds whole games.
        seen = set()
        with _naming_nulls(self._dataset):
            for episode, rows in groupby(self._dataset, game):
                if episode in seen:
                    raise scattered(episode)
                seen.add(episode)
                while window := list(islice(rows, self._length)):
                    yield window


@contextmanager
def _naming_nulls(dataset: Any) -> Iterator[None]:
    """`datasets` cannot format an `Array3D` with a null inside, and its error names no column."""
    try:
        yield
    except ValueError as error:
        if not isinstance(error, DataError):
            for table in dataset.with_format("arrow").iter(256):
                for field in table.schema:
                    if isinstance(field.type, pa.ExtensionType):
                        from_arrow(field.name, table[field.name])
        raise


def windows(
    dataset: datasets.Dataset | datasets.IterableDataset, length: int
) -> torch.utils.data.Dataset[Any]:
    """A torch dataset of up to `length` rows at a time, for `collate_sequences`.

    It covers each row once and never crosses games. `dataset` must not be shuffled; shuffle in
    the `DataLoader` instead.
    """
    check_count("window", length, 1, MAX_WINDOW)
    if isinstance(dataset, datasets.Dataset):
        return _Windows(dataset, length)
    if isinstance(dataset, datasets.IterableDataset):
        return _StreamedWindows(dataset, length)
    raise DataError(f"Expected one split from `load_dataset`, got {type(dataset).__name__}.")
