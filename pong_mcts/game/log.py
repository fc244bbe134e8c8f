"""Game logs, which hold what is needed to replay a game and the search results of its steps."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pong_mcts.errors import DataError, check_choice, check_count, check_format_version
from pong_mcts.game.protocols import Start
from pong_mcts.runtime.files import write_atomically
from pong_mcts.spec import FORMAT_VERSIONS, MAX_STEPS, NUM_ACTIONS, SPLITS


@dataclass(frozen=True)
class Plan:
    """A game to be played, and its place in a dataset."""

    episode_id: int
    start: Start
    epsilon: float = 0.0
    config: str = "default"
    split: str = "train"

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLITS)


@dataclass(frozen=True, eq=False)
class SearchRecord:
    """The search results of a game's `T` steps, packed into a few bytes per step."""

    visit_counts: np.ndarray  # [T, A] uint16
    root_values: np.ndarray  # [T] float16
    path_lengths: np.ndarray  # [T] uint16
    path_actions: np.ndarray  # uint8: the principal variations of all steps, concatenated

    @property
    def simulations(self) -> int:
        return int(self.visit_counts[0].sum())


@dataclass(frozen=True, eq=False)
class GameLog:
    """The log of one game: all that is needed to replay it, and its player's search results."""

    plan: Plan
    actions: np.ndarray  # [T] uint8
    behaviour_logprobs: np.ndarray  # [T] float32; NaN where the player did not state one
    score: float
    checksum: str  # `Pong.checksum` at the end
    final_frame: bytes  # PNG of the observation after the last action
    agent: str  # SHA-256 of the player's weights, or empty
    search: SearchRecord | None
    created_at_steps: np.ndarray | None = None  # [T] int32: the learner's update count at each step

    def __post_init__(self) -> None:
        steps = len(self.actions)
        check_count("A game's length", steps, 1, MAX_STEPS)
        sizes = [len(self.behaviour_logprobs)]
        if self.created_at_steps is not None:
            sizes.append(len(self.created_at_steps))
        highest = self.actions.max()
        if search := self.search:
            sizes += [len(search.visit_counts), len(search.root_values), len(search.path_lengths)]
            highest = search.path_actions.max(initial=highest)
            if search.path_lengths.sum() != len(search.path_actions):
                raise DataError(f"Game {self.plan.episode_id}'s search paths are cut off.")
        if set(sizes) != {steps}:
            raise DataError(f"Game {self.plan.episode_id} has {steps} actions but {sizes} labels.")
        if highest >= NUM_ACTIONS:
            raise DataError(f"Game {self.plan.episode_id} holds the unknown action {highest}.")

    def __len__(self) -> int:
        return len(self.actions)


# Little-endian bytes compress to far less than Parquet's own lists do.
_ARRAYS = {
    "actions": "u1",
    "behaviour_logprobs": "<f4",
    "visit_counts": "<u2",
    "root_values": "<f2",
    "path_lengths": "<u2",
    "path_actions": "u1",
    "created_at_steps": "<i4",
}
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("episode_id", "seed", "noops"), pa.int64()),
        **dict.fromkeys(("config", "split", "protocol", "checksum", "agent"), pa.string()),
        **dict.fromkeys(("epsilon", "score"), pa.float64()),
        **dict.fromkeys(("final_frame", *_ARRAYS), pa.binary()),
    },
    metadata={"pong_mcts_game_log": str(FORMAT_VERSIONS["game log"])},
)


def write_logs(path: Path, logs: Iterable[GameLog], level: int = 15) -> None:
    """Write one Parquet file with one row per game. `level` is the Zstandard compression level."""
    table = pa.Table.from_pylist([*map(_to_row, logs)], _SCHEMA)
    if table["created_at_steps"].null_count == len(table):  # Only a learner's games have it.
        table = table.drop_columns("created_at_steps")
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, sink, compression="zstd", compression_level=level, **options)
    write_atomically(path, sink.getvalue().to_pybytes())


def read_logs(path: Path) -> list[GameLog]:
    if not path.is_file():
        raise DataError(f"There are no game logs at {path}.")
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            version = (file.schema_arrow.metadata or {}).get(b"pong_mcts_game_log")
            check_format_version("game log", version and int(version), path)
            logs = [_from_row(row) for row in file.read().to_pylist()]
    except DataError:
        raise
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged or is not a file of game logs ({error}).") from None
    for episode, count in Counter(log.plan.episode_id for log in logs).items():
        if count > 1:
            raise DataError(
                f"{path} has {count} games with the same id, {episode}. Give each its own id."
            )
    return logs


def _to_row(log: GameLog) -> dict[str, Any]:
    row = vars(log) | vars(log.plan) | vars(log.plan.start)
    row |= vars(log.search) if log.search else {}
    given = {name: dtype for name, dtype in _ARRAYS.items() if row.get(name) is not None}
    return row | {name: np.asarray(row[name], dtype).tobytes() for name, dtype in given.items()}


def _from_row(row: dict[str, Any]) -> GameLog:
    stored = {name: data for name in _ARRAYS if (data := row.pop(name, None)) is not None}
    row["created_at_steps"] = None
    row |= {name: np.frombuffer(data, _ARRAYS[name]) for name, data in stored.items()}

    def build(kind: Any, **parts: Any) -> Any:
        """A dataclass, with the row's column for each field that is not among `parts`."""
        return kind(**{name: row[name] for name in kind.__annotations__.keys() - parts}, **parts)

    search = None
    if "visit_counts" in row:
        search = build(SearchRecord, visit_counts=row["visit_counts"].reshape(-1, NUM_ACTIONS))
    return build(GameLog, plan=build(Plan, start=build(Start)), search=search)
