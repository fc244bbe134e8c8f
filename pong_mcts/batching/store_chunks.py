"""The arrays of a frame store, made a chunk of rows at a time. Every value is checked here."""

import json
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from pong_mcts.batching import frame_codec
from pong_mcts.batching.batch import COLUMNS
from pong_mcts.batching.rows import from_arrow, to_column, to_frame, to_numbers
from pong_mcts.batching.tables import LoggedGames, Tables
from pong_mcts.errors import DataError
from pong_mcts.game.points import read_scoreboards as scoreboard_hashes
from pong_mcts.ops.png import decode_pngs
from pong_mcts.runtime.progress import PATIENCE, progress_bar

Chunk = dict[str, np.ndarray]


def frame_chunks(source: Tables | LoggedGames, columns: list[str]) -> Iterator[Chunk]:
    """The background, the encoded frames, each one's scoreboard, and `columns`."""
    if isinstance(source, LoggedGames):
        title, chunks = "Replaying the task's games", _replayed(source, columns)
    else:
        title, chunks = "Frame store", _decoded(source, columns)
    total = 0
    with progress_bar(title, source.rows, "frame") as bar:
        for chunk in chunks:
            if "counts" in chunk:
                chunk["ends"] = ends = total + chunk.pop("counts").cumsum(dtype=np.int64)
                total = ends[-1]
                bar.update(len(ends))
            yield chunk


def _decoded(tables: Tables, columns: list[str]) -> Iterator[Chunk]:
    # Frames from far enough apart that the score has changed between them.
    sample = [_frames(table.slice(0, 1)) for table in islice(tables.read(["observation"]), 65)]
    background = frame_codec.background_of(np.concatenate(sample))
    yield {"background": background}
    for table in tables.read(["observation", *columns]):
        frames = _frames(table)
        counts, places, words = frame_codec.encode(frames, background)
        yield {"counts": counts, "places": places, "words": words}
        yield {"scoreboards": scoreboard_hashes(frames)}
        yield {name: _values(table, name) for name in columns}


def _replayed(games: LoggedGames, columns: list[str]) -> Iterator[Chunk]:
    # Imported late: reading a finished folder does not need the emulator.
    from pong_mcts.batching.replayed import background_before_replay, replay_games
    from pong_mcts.dataset.write.rows import logged_columns

    logs = games.logs()
    background = background_before_replay(logs)
    yield {"background": background}
    for log, arrays in zip(logs, replay_games(logs, background, games.workers), strict=True):
        outcomes = {name: arrays.pop(name) for name in ("reward", "terminated", "truncated")}
        table = pa.table(logged_columns(log) | outcomes)
        yield arrays | {name: _values(table, name) for name in columns}


def hidden_state_chunks(tables: Tables) -> Iterator[Chunk]:
    with progress_bar("Storing hidden states", tables.rows, "row") as bar:
        for table in tables.read(["hidden_state"]):
            yield {"hidden_state": _values(table, "hidden_state")}
            bar.update(len(table))


def extra_column_chunks(tables: Tables, name: str) -> Iterator[Chunk]:
    """One column of any type and shape: `form`, which records those, and its `values`."""
    form = None
    with progress_bar(f"Storing {name}", tables.rows, "row", delay=PATIENCE) as bar:
        for table in tables.read([name]):
            values = _values(table, name)
            found = json.dumps([values.dtype.str, values.shape[1:]])
            if form is None:
                yield {"form": np.frombuffer((form := found).encode(), np.uint8)}
            if found != form:
                raise DataError(f"{name!r} must hold numbers, of one type and shape in every row.")
            yield {"values": values}
            bar.update(len(table))


def _values(table: pa.Table, name: str) -> np.ndarray:
    values = from_arrow(name, table[name])
    return to_column(name, values) if name in COLUMNS else to_numbers(name, values)


def _frames(table: pa.Table) -> np.ndarray:
    values = from_arrow("observation", table["observation"])
    if all(isinstance(value, dict) and value.get("bytes") for value in values):
        return decode_pngs([value["bytes"] for value in values])
    return np.ascontiguousarray(np.stack([to_frame(value) for value in values]))
