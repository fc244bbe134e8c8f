"""The rows that a user asks about, checked before any memory is taken for them."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from pong_mcts.dataset.game import Game
from pong_mcts.dataset.games import Games, Integers
from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.agent import as_array


def count_rows(*numbers: Integers) -> int:
    """The number of rows that ids and steps broadcast to; 0 if they do not."""
    with suppress(ValueError):  # `Games.rows` says what is wrong with them.
        shapes = [(len(n),) if isinstance(n, range) else np.shape(n) for n in numbers]
        return math.prod(np.broadcast_shapes(*shapes))
    return 0


def row_indices(games: Games, rows: Sequence[int] | np.ndarray | None) -> np.ndarray:
    """`rows` as indices into all the games' steps; every index for `None`."""
    if rows is None:
        return np.arange(games.steps)
    ends = as_array([rows[0], rows[-1]] if isinstance(rows, range) and rows else rows)
    if ends.ndim != 1 or not ends.size or ends.dtype.kind not in "iu":
        raise UsageError(f"rows must be a list of one or more row indices, got {rows!r:.80}.")
    for index in ends.min(), ends.max():
        check_count("An index in `rows`", int(index), 0, games.steps - 1)
    return as_array(rows).astype(np.int64)


def steps_by_game(games: Games, indices: np.ndarray) -> tuple[dict[Game, np.ndarray], np.ndarray]:
    """Each game's distinct steps among `indices` in order, and each index's place among those."""
    distinct, places = np.unique(indices, return_inverse=True)
    firsts = np.cumsum([0, *(game.length for game in games[:-1])])
    parts = zip(games, firsts, np.split(distinct, distinct.searchsorted(firsts[1:])), strict=True)
    return {game: own - first for game, first, own in parts if len(own)}, places
