"""Cutting games into windows: from a frame store for the loader, and over a user's dataset."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import torch.utils.data

from pong_mcts.batching.batch import Batch, check_batch_bytes, step_bytes
from pong_mcts.batching.collate import BURN_IN, StoredRows, as_row, by_column
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.labels import END_FLAGS, Returns, assemble, check_one_game, player_discount
from pong_mcts.dataset.game import Chunk
from pong_mcts.dataset.games import Games, open_games
from pong_mcts.dataset.schema import from_arrow, to_column
from pong_mcts.dataset.tables import LoadedRows, check_has_games, find_games, scattered
from pong_mcts.errors import DataError, PongError, check_count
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


@dataclass(frozen=True)
class _Cut:
    """How a dataset is cut into windows. The fields are the arguments of `windows`."""

    length: int
    frame_stack: int
    burn_in: int

    @property
    def context(self) -> int:
        """The number of rows before a window that it needs."""
        return self.burn_in + self.frame_stack - 1

    def window(self, rows: Any, before: int) -> Any:
        """A window, from its own rows and the `before` rows of its game that precede them."""
        if not self.context:
            return rows
        columns, skipped = by_column(rows), max(before - self.burn_in, 0)
        if "step" in columns:
            check_one_game({"step": to_column("step", columns["step"])}, "A window")
        window = {name: values[skipped:] for name, values in columns.items()}
        steps = np.arange(skipped, len(columns["observation"]))
        if self.burn_in:
            window[BURN_IN] = steps < before
        if self.frame_stack > 1:
            check_batch_bytes(len(steps) * step_bytes(self.frame_stack), "Use a smaller window.")
            frames = to_column("observation", columns["observation"])
            window["observation"] = frames[stack_rows(steps, steps, self.frame_stack)]
        return window


class _Windows(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: datasets.Dataset, cut: _Cut) -> None:
        check_has_games(dataset.column_names)
        ids = LoadedRows(dataset.select_columns("episode_id").with_format(None))
        lengths = [game.length for game in find_games([ids], split="train")]
        self._dataset, self._cut, self._starts = dataset, cut, np.cumsum([0, *lengths])
        self._index, self._store = WindowIndex(lengths, cut.length, cut.length), None
        self._points: dict[tuple[int, bool], np.ndarray | None] = {}
        if _shows_stored_values(dataset):
            # Rows that the store refuses may still make windows, or are refused in their batch.
            with suppress(PongError, OSError):
                hidden_states = "hidden_state" in dataset.column_names
                self._store = FrameStore(open_games(dataset), hidden_states)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Any:
        game, first, end = map(int, self._index.locate(range(len(self))[number]))
        place = int(self._starts[game]), first, end
        if self._store is None or not _shows_stored_values(self._dataset):
            return self._read(*place)
        steps = end - max(first - self._cut.burn_in, 0)
        size = steps * step_bytes(self._cut.frame_stack, "hidden_state" in self._store.columns)
        read, from_store = partial(self._read, *place), partial(self._from_store, *place)
        return StoredRows.of(read, from_store, size)

    def _read(self, start: int, first: int, end: int) -> Any:
        """The window from step `first` to before `end`, of the game at row `start`."""
        before = min(first, self._cut.context)
        with _naming_nulls(self._dataset):
            return self._cut.window(self._dataset[start + first - before : start + end], before)

    def _from_store(self, start: int, first: int, end: int, stop_at_points: bool) -> Chunk:
        store, steps = self._store, np.arange(max(first - self._cut.burn_in, 0), end)
        assert store is not None
        store.release_memory()
        rows = slice(start + steps[0], start + end)
        columns = {name: column[rows] for name, column in store.columns.items()}
        shown = stack_rows(start + steps, steps, self._cut.frame_stack)
        columns["observation"] = store.frames(shown)
        if self._cut.burn_in:
            columns["labelled"] = steps >= first
        if "reward" in columns:  # Finding its points takes as long as all the rest, so do it once.
            if (key := (start + first, stop_at_points)) not in self._points:
                self._points[key] = store.points(rows, stop_at_points)
            if (points := self._points[key]) is not None:
                columns["point"] = points
        return columns


def _shows_stored_values(dataset: datasets.Dataset) -> bool:
    """Whether a slice of it is a dict of all its columns, with no transform or conversion."""
    form = dataset.format
    return (
        form["type"] in (None, "numpy", "torch")
        and not form["format_kwargs"]
        and len(form["columns"]) == dataset.num_columns
        and getattr(dataset.info.features["observation"], "mode", None) is None
    )


class _StreamedWindows(torch.utils.data.IterableDataset[Any]):
    def __init__(self, dataset: Any, cut: _Cut) -> None:
        self._dataset, self._cut = dataset, cut

    def __iter__(self) -> Iterator[Any]:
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
                before = deque[Any](maxlen=self._cut.context)
                while own := list(islice(rows, self._cut.length)):
                    yield self._cut.window([*before, *own], len(before))
                    before.extend(own)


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
    dataset: datasets.Dataset | datasets.IterableDataset,
    length: int,
    *,
    frame_stack: int = 1,
    burn_in: int = 0,
) -> torch.utils.data.Dataset[Any]:
    """A torch dataset of up to `length` rows at a time, for `collate_sequences`.

    It covers each row once and never crosses games. `dataset` must not be shuffled; shuffle in
    the `DataLoader` instead. Unless it is streamed or has a transform, its rows are first put in
    the frame store, from which they are collated much faster.

    Args:
        frame_stack: As for `make_loader`. Above 1, a window's `observation` is a uint8 array
            `[T, frame_stack, 96, 96, 3]`.
        burn_in: As for `make_loader`. Above 0, a window's column `is_burn_in` marks those steps.
    """
    check_count("window", length, 1, MAX_WINDOW)
    check_count("frame_stack", frame_stack, 1, MAX_WINDOW)
    check_count("burn_in", burn_in, 0, MAX_WINDOW)
    cut = _Cut(int(length), int(frame_stack), int(burn_in))
    if isinstance(dataset, datasets.Dataset):
        return _Windows(dataset, cut)
    if isinstance(dataset, datasets.IterableDataset):
        return _StreamedWindows(dataset, cut)
    raise DataError(f"Expected one split from `load_dataset`, got {type(dataset).__name__}.")
