"""`windows` and the collate functions, which make batches in a stock `DataLoader`."""

from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice
from operator import length_hint
from typing import Any, TypeGuard

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.utils.data

from pong_mcts.batching.batch import (
    DISCOUNT,
    Batch,
    Returns,
    assemble,
    check_batch_bytes,
    step_bytes,
)
from pong_mcts.batching.frame_store import FrameStore, points_or_rewards
from pong_mcts.batching.loader import MAX_WINDOW, WindowIndex
from pong_mcts.dataset.game import Chunk
from pong_mcts.dataset.games import open_games
from pong_mcts.dataset.schema import (
    BATCHED,
    END_FLAGS,
    check_one_game,
    from_arrow,
    to_column,
    to_numbers,
)
from pong_mcts.dataset.source import LoadedRows, check_has_games, games_in, scattered
from pong_mcts.errors import DataError, PongError, check_count
from pong_mcts.game.points import find_points, points_of_single_steps, read_scoreboards
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.spec import FRAME_SHAPE, SEARCH_PATH_STEPS

_BURN_IN = "is_burn_in"  # The column in which `windows` marks the steps that get no labels.
_SLICES = Mapping, pa.Table, pd.DataFrame  # What a slice of a dataset is, in any format.

# A list of rows, a slice of a dataset (a dict or a table of columns), or a small dataset.
Rows = Iterable[Mapping[str, Any]] | Mapping[str, Any]


def collate_steps(rows: Rows) -> Batch:
    """Collate single rows from any games into a batch with `T = 1`.

    `scores` are the rewards. A root value can only be compared with the rest of its rally, so rows
    that have one give no `advantages`. For those, use `make_loader` with `window=1`.
    """
    check_not_empty(rows)
    _check_size([rows], "Use fewer rows.")
    columns = {name: column[:, None].copy() for name, column in read_rows(rows).items()}
    frames = torch.from_numpy(columns.pop("observation"))
    if "reward" in columns:
        rewards = columns["score"] = columns["reward"]
        found = points_of_single_steps(rewards[:, 0], frames[:, 0, -1].numpy())
        if (points := points_or_rewards(found, rewards[:, 0])) is not None:
            columns["point"] = points[:, None]
    count = len(frames)
    batch = assemble(frames, columns, np.ones(count, np.int64), np.ones((count, 1), bool))
    if "root_value" in columns:
        batch.labels.advantages, batch.labels.advantage_mask[:] = [], 0
    return batch


def collate_sequences(
    sequences: Sequence[Rows],
    *,
    discount: float = DISCOUNT,
    stop_at_points: bool = False,
    root_discount: float | None = None,
) -> Batch:
    """Pad sequences of consecutive rows, each from one game, to the longest.

    Args:
        sequences: Each is a list of rows or a dict of columns, such as `dataset[10:42]`, in any
            format of `datasets`. Their frames may have the channels first or last.
        discount, stop_at_points, root_discount: As for `make_loader`, but `scores` end with the
            sequence.
    """
    returns = Returns(discount, stop_at_points, root_discount)
    if isinstance(sequences, _SLICES):
        raise DataError("Got one sequence where a list of them belongs. Pass `[sequence]`.")
    check_not_empty(sequences := list(sequences))
    _check_size(sequences, "Use fewer or shorter sequences.")
    read = [_read_sequence(rows, index, stop_at_points) for index, rows in enumerate(sequences)]
    return pad_and_assemble([c | returns.of(c) if "reward" in c else c for c in read])


def _read_sequence(rows: Rows, index: int, stop_at_points: bool) -> dict[str, np.ndarray]:
    if _is_unread(rows):
        return rows.windows.from_store(*rows.place, stop_at_points)
    columns = read_rows(rows)
    check_one_game(columns, f"Sequence {index}")
    add_points(columns, stop_at_points)
    if isinstance(rows, Mapping) and _BURN_IN in rows:
        columns["labelled"] = np.logical_not(to_numbers(_BURN_IN, rows[_BURN_IN]))
    return columns


def _check_size(sequences: Sequence[Any], way_out: str) -> None:
    """Refuse too large a batch before any frame is decoded, as far as the lengths are known."""

    def size(rows: Any) -> int:
        if _is_unread(rows):
            return rows.windows.size(*rows.place[1:])
        actions = rows.get("action") if isinstance(rows, Mapping) else rows
        return length_hint(actions) * step_bytes(1) if getattr(actions, "ndim", 1) else 0

    check_batch_bytes(len(sequences) * max(map(size, sequences)), way_out)


def add_points(columns: dict[str, np.ndarray], stop_at_points: bool = False) -> None:
    """Add the column `point` to one sequence, if it has rewards and its points can be found."""
    if "reward" not in columns:
        return
    frames, rewards = columns["observation"][:, -1], columns["reward"]
    found = find_points(rewards, read_scoreboards(frames), frames.__getitem__)
    if (points := points_or_rewards(found, rewards, stop_at_points)) is not None:
        columns["point"] = points


def check_not_empty(items: Any, what: str = "The batch") -> None:
    if hasattr(items, "__len__") and len(items) == 0:
        raise DataError(f"{what} is empty: there is nothing to collate.")


def pad_and_assemble(sequences: Sequence[Mapping[str, np.ndarray]]) -> Batch:
    """A batch from each sequence's columns. A `labelled` column marks what is not burn-in."""
    lengths = np.array([len(columns["action"]) for columns in sequences], np.int64)
    odd = {name for columns in sequences for name in columns.keys() ^ sequences[0].keys()}
    # If one sequence's points cannot be found, the batch has none, and nothing that rests on them.
    if missing := odd - ({"point", "advantage"} if "point" in odd else set()):
        raise DataError(f"Only some of the sequences have {sorted(missing)}.")
    if len({columns["observation"].shape[1] for columns in sequences}) > 1:
        raise DataError("The sequences differ in `frame_stack`. Give them all the same one.")
    firsts = {name: column for name, column in sequences[0].items() if name not in odd}
    size = len(lengths) * int(lengths.max()) * sum(column[0].nbytes for column in firsts.values())
    check_batch_bytes(size, "Use fewer or shorter sequences.")
    padded = {}
    for name, first in firsts.items():
        padded[name] = np.zeros((len(lengths), lengths.max(), *first.shape[1:]), first.dtype)
        for row, columns in zip(padded[name], sequences, strict=True):
            row[: len(columns[name])] = columns[name]
    ended = (any(c[f][-1] for f in END_FLAGS if f in c) for c in sequences)
    if "reward" in padded and all(ended):
        padded["return_to_go"] = padded["reward"][:, ::-1].cumsum(axis=1)[:, ::-1].copy()
    frames = torch.from_numpy(padded.pop("observation"))
    labelled = padded.pop("labelled", np.arange(lengths.max()) < lengths[:, None])
    return assemble(frames, padded, lengths, labelled)


def read_rows(rows: Rows) -> dict[str, np.ndarray]:
    """The columns of `rows` that batches have, each as `[steps, ...]`, with frames as stacks."""
    rows = _by_column(rows)
    for name in ("observation", "action"):
        if name not in rows:
            raise DataError(f"The rows have no {name!r} column; they have {list(rows)}.")
    if to_numbers("action", rows["action"]).ndim == 0:
        raise DataError("Got one row where several belong. Give `collate_steps` a list of rows.")
    check_not_empty(rows["action"], "A sequence")
    columns = {"observation": _stacks(rows["observation"])}
    columns |= {name: to_column(name, rows[name]) for name in BATCHED[1:] if name in rows}
    if "search_path" in columns:
        columns["search_path"] = columns["search_path"][:, :SEARCH_PATH_STEPS]
    lengths = {name: len(column) for name, column in columns.items()}
    if len({*lengths.values()}) > 1:
        raise DataError(f"The columns differ in length: {lengths}.")
    return columns


def _stacks(values: Any) -> np.ndarray:
    """`[steps, frame_stack, 96, 96, 3]`, from a frame for each step or from an array of stacks."""
    if getattr(values, "ndim", None) != 5:
        return to_column("observation", values)[:, None]
    frames = to_column("observation", values.reshape(-1, *values.shape[2:]))
    return frames.reshape(len(values), -1, *FRAME_SHAPE)


def _by_column(rows: Any) -> Mapping[str, Any]:
    """A dict of columns, from a list of rows or from a slice of a dataset in any format."""
    rows = rows if isinstance(rows, _SLICES) else [_as_row(row) for row in rows]
    check_not_empty(rows, "A sequence")
    if isinstance(rows, Mapping):
        return rows
    if isinstance(rows, pa.Table):
        return {n: from_arrow(n, rows[n]) if n in BATCHED else rows[n] for n in rows.column_names}
    if isinstance(rows, pd.DataFrame):
        return {name: list(rows[name]) for name in rows.columns}
    for row in rows:
        if odd := row.keys() ^ rows[0].keys():
            raise DataError(f"Only some of the rows have the columns {sorted(odd)}.")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _as_row(row: Any) -> Mapping[str, Any]:
    """A dict of values. In the formats `arrow` and `pandas`, a row is a table of one row."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, _SLICES) and len(row) == 1:
        return {name: cells[0] for name, cells in _by_column(row).items()}
    raise DataError(
        f"A row must be a dict of columns, got {type(row).__name__}. "
        "Use `collate_sequences` for sequences and `collate_records` for records."
    )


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
        columns, skipped = _by_column(rows), max(before - self.burn_in, 0)
        if "step" in columns:
            check_one_game({"step": to_column("step", columns["step"])}, "A window")
        window = {name: values[skipped:] for name, values in columns.items()}
        steps = np.arange(skipped, len(columns["observation"]))
        if self.burn_in:
            window[_BURN_IN] = steps < before
        if self.frame_stack > 1:
            check_batch_bytes(len(steps) * step_bytes(self.frame_stack), "Use a smaller window.")
            frames = to_column("observation", columns["observation"])
            window["observation"] = frames[stack_rows(steps, steps, self.frame_stack)]
        return window


class _Windows(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: datasets.Dataset, cut: _Cut) -> None:
        check_has_games(dataset.column_names)
        ids = LoadedRows(dataset.select_columns("episode_id").with_format(None))
        lengths = [game.length for game in games_in([ids], split="train")]
        self._dataset, self._cut, self._starts = dataset, cut, np.cumsum([0, *lengths])
        self._index, self._store = WindowIndex(lengths, cut.length, cut.length), None
        self._points: dict[tuple[int, bool], np.ndarray | None] = {}
        self._hidden_states = "hidden_state" in dataset.column_names
        if _shows_stored_values(dataset):
            # Rows that the store refuses may still make windows, or are refused in their batch.
            with suppress(PongError, OSError):
                self._store = FrameStore(open_games(dataset), self._hidden_states)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Any:
        game, first, end = map(int, self._index.locate(range(len(self))[number]))
        place = int(self._starts[game]), first, end
        if self._store is None or not _shows_stored_values(self._dataset):
            return self.read(*place)
        window = _StoredWindow.__new__(_StoredWindow)  # `UserDict.__init__` would set its `data`.
        window.windows, window.place = self, place
        return window

    def size(self, first: int, end: int) -> int:
        """The bytes of a window's frames and hidden states."""
        steps = end - max(first - self._cut.burn_in, 0)
        return steps * step_bytes(self._cut.frame_stack, self._hidden_states)

    def read(self, start: int, first: int, end: int) -> Any:
        """The window from step `first` to before `end`, of the game at row `start`."""
        before = min(first, self._cut.context)
        with _naming_nulls(self._dataset):
            return self._cut.window(self._dataset[start + first - before : start + end], before)

    def from_store(self, start: int, first: int, end: int, stop_at_points: bool) -> Chunk:
        """What `_read_sequence` would make of that window."""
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


class _StoredWindow(UserDict[str, Any]):
    """A dict of columns whose rows are in a frame store too.

    The dict is filled when it is first looked at. Until then nobody can have changed it, so
    `collate_sequences` may read the store, and spare decoding the frames.
    """

    windows: _Windows
    place: tuple[int, int, int]

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self.windows.read(*self.place))

    def __copy__(self) -> Any:
        return dict(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


def _is_unread(rows: object) -> TypeGuard[_StoredWindow]:
    return isinstance(rows, _StoredWindow) and "data" not in vars(rows)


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
            row = _as_row(row)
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
