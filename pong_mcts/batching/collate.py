"""Collate functions for a stock `DataLoader`. They take rows in any format of `datasets`."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import length_hint
from typing import Any, Self, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from pong_mcts.batching.batch import Batch, check_batch_bytes, step_bytes
from pong_mcts.batching.labels import (
    DISCOUNT,
    END_FLAGS,
    Returns,
    assemble,
    check_one_game,
    points_or_rewards,
)
from pong_mcts.dataset.schema import BATCHED, from_arrow, to_column, to_numbers
from pong_mcts.errors import DataError
from pong_mcts.game.points import find_points, points_of_single_steps, read_scoreboards
from pong_mcts.spec import FRAME_SHAPE, SEARCH_PATH_STEPS

BURN_IN = "is_burn_in"  # The column in which `windows` marks the steps that get no labels.
_SLICES = Mapping, pa.Table, pd.DataFrame  # What a slice of a dataset is, in any format.

# A list of rows, a slice of a dataset (a dict or a table of columns), or a small dataset.
Rows = Iterable[Mapping[str, Any]] | Mapping[str, Any]


class StoredRows(UserDict[str, Any]):
    """A dict of columns whose rows are in a frame store too.

    The dict is filled when it is first looked at. Until then nobody can have changed it, so
    `collate_sequences` may read the store, and spare decoding the frames.
    """

    _read: Callable[[], Mapping[str, Any]]
    from_store: Callable[[bool], dict[str, np.ndarray]]  # Takes `stop_at_points`.
    size: int

    @classmethod
    def of(cls, read: Any, from_store: Any, size: int) -> Self:
        """`read` gives the dict, and `from_store` the `size` bytes of `_read_sequence` of it."""
        rows = cls.__new__(cls)
        rows._read, rows.from_store, rows.size = read, from_store, size
        return rows

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return dict(self._read())

    def __copy__(self) -> Any:
        return dict(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


def _is_unread(rows: object) -> TypeGuard[StoredRows]:
    return isinstance(rows, StoredRows) and "data" not in vars(rows)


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
        sequences: Each is a list of rows or a dict of columns, such as `dataset[10:42]`.
        discount, stop_at_points, root_discount: As for `make_loader`, but `scores` end with the
            sequence.
    """
    check_not_empty(sequences)
    returns = Returns(discount, stop_at_points, root_discount)
    if isinstance(sequences, _SLICES):
        raise DataError("Got one sequence where a list of them belongs. Pass `[sequence]`.")
    _check_size(sequences := list(sequences), "Use fewer or shorter sequences.")
    read = [_read_sequence(rows, index, stop_at_points) for index, rows in enumerate(sequences)]
    return pad_and_assemble([c | returns.of(c) if "reward" in c else c for c in read])


def _read_sequence(rows: Rows, index: int, stop_at_points: bool) -> dict[str, np.ndarray]:
    if _is_unread(rows):
        return rows.from_store(stop_at_points)
    columns = read_rows(rows)
    check_one_game(columns, f"Sequence {index}")
    if "reward" in columns:
        add_points(columns, stop_at_points)
    if isinstance(rows, Mapping) and BURN_IN in rows:
        columns["labelled"] = np.logical_not(to_numbers(BURN_IN, rows[BURN_IN]))
    return columns


def _check_size(sequences: Sequence[Any], way_out: str) -> None:
    """Refuse too large a batch before any frame is decoded, as far as the lengths are known."""

    def size(rows: Any) -> int:
        if _is_unread(rows):
            return rows.size
        actions = rows.get("action") if isinstance(rows, Mapping) else rows
        return length_hint(actions) * step_bytes(1) if getattr(actions, "ndim", 1) else 0

    check_batch_bytes(len(sequences) * max(map(size, sequences)), way_out)


def add_points(columns: dict[str, np.ndarray], stop_at_points: bool = False) -> None:
    """Add the column `point` to one sequence that has rewards, if its points can be found."""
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
    rows = by_column(rows)
    for name in ("observation", "action"):
        if name not in rows:
            raise DataError(f"The rows have no {name!r} column; they have {list(rows)}.")
    if to_numbers("action", rows["action"]).ndim == 0:
        raise DataError("Got one row where a sequence of rows belongs. Use `collate_steps`.")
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


def by_column(rows: Any) -> Mapping[str, Any]:
    """A dict of columns, from a list of rows or from a slice of a dataset in any format."""
    rows = rows if isinstance(rows, _SLICES) else [as_row(row) for row in rows]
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


def as_row(row: Any) -> Mapping[str, Any]:
    """A dict of values. In the formats `arrow` and `pandas`, a row is a table of one row."""
    if isinstance(row, Mapping):
        return row
    if isinstance(row, _SLICES) and len(row) == 1:
        return {name: cells[0] for name, cells in by_column(row).items()}
    raise DataError(
        f"A row must be a dict of columns, got {type(row).__name__}. "
        "Use `collate_sequences` for sequences and `collate_records` for records."
    )
