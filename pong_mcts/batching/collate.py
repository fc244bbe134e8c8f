"""Collate functions for a stock `DataLoader`. They take rows in any format of `datasets`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from pong_mcts.batching.batch import DISCOUNT, Batch, assemble
from pong_mcts.dataset.schema import BATCHED, from_arrow, to_column, to_numbers
from pong_mcts.dataset.tables import SAME_ID
from pong_mcts.errors import DataError, check_fraction
from pong_mcts.game.points import find_points, is_unshaped, points_of_single_steps, read_scoreboards
from pong_mcts.ops.returns import returns_to_go
from pong_mcts.spec import SEARCH_PATH_STEPS

END_FLAGS = "terminated", "truncated"
_SLICES = Mapping, pa.Table, pd.DataFrame  # What a slice of a dataset is, in any format.

# A list of rows, a slice of a dataset (a dict or a table of columns), or a small dataset.
Rows = Iterable[Mapping[str, Any]] | Mapping[str, Any]


def collate_steps(rows: Rows) -> Batch:
    """Collate single rows from any games into a batch with `T = 1`. `scores` are the rewards."""
    check_not_empty(rows)
    columns = {name: column[:, None].copy() for name, column in read_rows(rows).items()}
    frames = torch.from_numpy(columns.pop("observation"))
    if "reward" in columns:
        rewards = columns["score"] = columns["reward"]
        found = points_of_single_steps(rewards[:, 0], frames[:, 0].numpy())
        if (points := points_or_rewards(found, rewards[:, 0])) is not None:
            columns["point"] = points[:, None]
    count = len(frames)
    return assemble(
        frames[:, :, None], columns, np.ones(count, np.int64), np.ones((count, 1), bool)
    )


def collate_sequences(
    sequences: Sequence[Rows], *, discount: float = DISCOUNT, stop_at_points: bool = False
) -> Batch:
    """Pad sequences of consecutive rows, each from one game, to the longest.

    Args:
        sequences: Each is a list of rows or a dict of columns, such as `dataset[10:42]`.
        discount, stop_at_points: As for `make_loader`, but returns end with the sequence.
    """
    check_not_empty(sequences)
    check_fraction("discount", discount)
    if isinstance(sequences, _SLICES):
        raise DataError("Got one sequence where a list of them belongs. Pass `[sequence]`.")
    read = [read_rows(sequence) for sequence in sequences]
    for index, columns in enumerate(read):
        check_one_game(columns, f"Sequence {index}")
        if "reward" in columns:
            add_points(columns, stop_at_points)
            stops = columns["point"] if stop_at_points else None
            columns["score"] = returns_to_go(columns["reward"], discount, stops)
    return pad_and_assemble(read)


def add_points(columns: dict[str, np.ndarray], stop_at_points: bool = False) -> None:
    """Add the column `point` to one sequence that has rewards, if its points can be found."""
    frames, rewards = columns["observation"], columns["reward"]
    found = find_points(rewards, read_scoreboards(frames), frames.__getitem__)
    if (points := points_or_rewards(found, rewards, stop_at_points)) is not None:
        columns["point"] = points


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


def check_not_empty(items: Any, what: str = "The batch") -> None:
    if hasattr(items, "__len__") and len(items) == 0:
        raise DataError(f"{what} is empty: there is nothing to collate.")


def check_one_game(columns: Mapping[str, np.ndarray], what: str) -> None:
    """Refuse rows that are not consecutive steps of one game, as far as their columns can tell."""
    if "episode_id" in columns and len(games := np.unique(columns["episode_id"])) > 1:
        raise DataError(
            f"{what} mixes the games (episode ids) {games[:5].tolist()}. "
            "`pong_mcts.windows` cuts a dataset into sequences that stay inside a game."
        )
    if "step" in columns and len(gaps := np.flatnonzero(np.diff(columns["step"]) != 1)):
        before, after = columns["step"][gaps[0] : gaps[0] + 2]
        if after == 0:
            raise DataError(f"{what} starts again after step {before}. {SAME_ID}")
        raise DataError(f"{what} jumps from step {before} to {after}; steps must be consecutive.")
    for flag in END_FLAGS:
        if flag in columns and columns[flag][:-1].any():
            raise DataError(f"{what} mixes games: it goes on after a row that is {flag}.")


def pad_and_assemble(sequences: Sequence[Mapping[str, np.ndarray]]) -> Batch:
    """A batch from each sequence's columns. A `labelled` column marks what is not burn-in."""
    lengths = np.array([len(columns["action"]) for columns in sequences], np.int64)
    padded = {}
    if not all("point" in columns for columns in sequences):
        sequences = [{k: v for k, v in columns.items() if k != "point"} for columns in sequences]
    for columns in sequences:
        if odd := columns.keys() ^ sequences[0].keys():
            raise DataError(f"Only some of the sequences have {sorted(odd)}.")
    for name, first in sequences[0].items():
        padded[name] = np.zeros((len(lengths), lengths.max(), *first.shape[1:]), first.dtype)
        for row, columns in zip(padded[name], sequences, strict=True):
            row[: len(columns[name])] = columns[name]
    ended = (any(c[f][-1] for f in END_FLAGS if f in c) for c in sequences)
    if "reward" in padded and all(ended):
        padded["return_to_go"] = padded["reward"][:, ::-1].cumsum(axis=1)[:, ::-1].copy()
    frames = torch.from_numpy(padded.pop("observation"))
    labelled = padded.pop("labelled", np.arange(lengths.max()) < lengths[:, None])
    return assemble(frames[:, :, None], padded, lengths, labelled)


def read_rows(rows: Rows) -> dict[str, np.ndarray]:
    """The columns of `rows` that batches have, each as `[steps, ...]`."""
    rows = by_column(rows)
    for name in ("observation", "action"):
        if name not in rows:
            raise DataError(f"The rows have no {name!r} column; they have {list(rows)}.")
    if to_numbers("action", rows["action"]).ndim == 0:
        raise DataError("Got one row where a sequence of rows belongs. Use `collate_steps`.")
    check_not_empty(rows["action"], "A sequence")
    columns = {name: to_column(name, rows[name]) for name in BATCHED if name in rows}
    if "search_path" in columns:
        columns["search_path"] = columns["search_path"][:, :SEARCH_PATH_STEPS]
    lengths = {name: len(column) for name, column in columns.items()}
    if len({*lengths.values()}) > 1:
        raise DataError(f"The columns differ in length: {lengths}.")
    return columns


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
