"""Collate functions for a stock `torch.utils.data.DataLoader`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pong_mcts.batching.batch import DISCOUNT, Batch, assemble
from pong_mcts.batching.points import points_or_rewards
from pong_mcts.batching.rows import Rows, is_columns, read_rows
from pong_mcts.errors import DataError, check_fraction
from pong_mcts.game.points import find_points, points_of_single_steps
from pong_mcts.game.points import read_scoreboards as scoreboard_hashes
from pong_mcts.ops.returns import returns_to_go

SAME_ID = "Two games may have the same id: to join datasets, give `make_loader` a list of them."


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
    if is_columns(sequences):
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
    found = find_points(rewards, scoreboard_hashes(frames), frames.__getitem__)
    if (points := points_or_rewards(found, rewards, stop_at_points)) is not None:
        columns["point"] = points


def check_not_empty(items: Any) -> None:
    if hasattr(items, "__len__") and len(items) == 0:
        raise DataError("The batch is empty: there is nothing to collate.")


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
    for flag in ("terminated", "truncated"):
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
    ended = (any(c[f][-1] for f in ("terminated", "truncated") if f in c) for c in sequences)
    if "reward" in padded and all(ended):
        padded["return_to_go"] = padded["reward"][:, ::-1].cumsum(axis=1)[:, ::-1].copy()
    frames = torch.from_numpy(padded.pop("observation"))
    labelled = padded.pop("labelled", np.arange(lengths.max()) < lengths[:, None])
    return assemble(frames[:, :, None], padded, lengths, labelled)
