"""A split as a stream of Arrow tables, with a key for its content."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pong_mcts.batching.rows import episode_ids
from pong_mcts.dataset.manifest import damaged
from pong_mcts.dataset.tasks import Task
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.cache import remembered_sha256
from pong_mcts.runtime.progress import PATIENCE, progress_bar

IDS_APART = 1_000_000
_ROWS = 256


class Tables(Protocol):
    """Rows, game after game."""

    columns: list[str]
    rows: int

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]: ...

    def key(self, columns: Sequence[str]) -> str:
        """A hash that changes if any value in `columns` does."""
        ...


class ParquetTables:
    """The shards of a dataset folder."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self.rows = paths, 0
        self.columns: list[str] = []
        for path in paths:
            try:
                with pq.ParquetFile(path) as file:
                    if self.columns and self.columns != file.schema_arrow.names:
                        raise damaged(path, f"its columns are not those of {paths[0].name}")
                    self.columns = file.schema_arrow.names
                    self.rows += file.metadata.num_rows
            except (pa.ArrowException, OSError) as error:
                raise damaged(path, error) from None

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for path in self._paths:
            try:
                with pq.ParquetFile(path) as file:
                    for group in range(file.num_row_groups):
                        table = file.read_row_group(group, columns, use_threads=False)
                        yield from (table.slice(i, _ROWS) for i in range(0, len(table), _ROWS))
            except (pa.ArrowException, OSError) as error:
                raise damaged(path, error) from None

    def key(self, columns: Sequence[str]) -> str:
        paths = progress_bar("Hashing the data", None, "file", iterable=self._paths, delay=PATIENCE)
        return hashlib.sha256("".join(map(remembered_sha256, paths)).encode()).hexdigest()


class NumberedTables:
    """`tables` with the columns `episode_id` and `step`, made from the games' `lengths`."""

    def __init__(self, tables: Tables, lengths: Mapping[int, int]) -> None:
        if sum(lengths.values()) != tables.rows:
            raise DataError(
                f"The config has {tables.rows:,} rows, but its games' logs have "
                f"{sum(lengths.values()):,} steps. Build or copy the dataset again."
            )
        self._tables, self._lengths, self.rows = tables, lengths, tables.rows
        self._added = {
            "episode_id": np.repeat(list(lengths), list(lengths.values())),
            "step": np.concatenate([np.arange(length) for length in lengths.values()]),
        }
        self.columns = [*tables.columns, *self._added]

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        first = 0
        for table in self._tables.read([c for c in columns if c not in self._added] or ["action"]):
            for name, values in self._added.items():
                table = table.append_column(name, pa.array(values[first : first + len(table)]))
            first += len(table)
            yield table

    def key(self, columns: Sequence[str]) -> str:
        return digest([self._tables.key(columns), self._lengths])


class JoinedTables:
    """Several sources end to end, with the columns that all of them have.

    Args:
        task: The task whose games these are. Only its columns are offered, and episode ids stay
            as they are. Without one, the ids of source `n` are raised by `n * IDS_APART`.
    """

    def __init__(self, parts: Sequence[Tables], task: Task | None = None) -> None:
        self._parts, self.rows = parts, sum(part.rows for part in parts)
        self._task_hash = [task.hash] if task else []
        self._renumbers = task is None
        offered = task.columns if task else parts[0].columns
        self.columns = [c for c in offered if all(c in part.columns for part in parts)]

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for number, part in enumerate(self._parts):
            for table in part.read(columns):
                if self._renumbers and "episode_id" in columns:
                    ids = episode_ids(table)
                    if not ((ids >= 0) & (ids < IDS_APART)).all():
                        raise DataError(
                            f"To be joined, episode ids must be 0 to {IDS_APART - 1:,}."
                        )
                    table = table.drop_columns("episode_id")
                    table = table.append_column("episode_id", pa.array(ids + number * IDS_APART))
                yield table

    def key(self, columns: Sequence[str]) -> str:
        return digest([*self._task_hash, *(part.key(columns) for part in self._parts)])


class ChosenTables:
    """Some games of `tables`. `lengths` maps their episode ids to their lengths."""

    def __init__(self, tables: Tables, lengths: Mapping[int, int]) -> None:
        self._tables, self._ids = tables, list(lengths)
        self.columns, self.rows = tables.columns, sum(lengths.values())

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        left = self.rows
        for table in self._tables.read(list(dict.fromkeys([*columns, "episode_id"]))):
            if len(table := table.filter(np.isin(episode_ids(table), self._ids))):
                yield table.select(list(columns))
            if not (left := left - len(table)):
                return
        raise DataError("The data's rows do not match its game logs. Run `verify` on it.")

    def key(self, columns: Sequence[str]) -> str:
        return digest([self._tables.key(columns), self._ids])


class WidenedTables:
    """`tables`, with some `columns` of `more`, which has a row for each of its rows."""

    def __init__(self, tables: Tables, more: Tables, columns: Sequence[str]) -> None:
        self._tables, self._more, self._added, self.rows = tables, more, columns, tables.rows
        self.columns = [*tables.columns, *columns]

    def _holder(self, columns: Sequence[str]) -> Tables:
        """The tables that hold `columns`. The frame store reads each extra column alone."""
        return self._more if columns[0] in self._added else self._tables

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return self._holder(columns).read(columns)

    def key(self, columns: Sequence[str]) -> str:
        return self._holder(columns).key(columns)


class LoggedGames:
    """A task's games as logs alone. The frame store replays them on `workers` processes."""

    name = "The bundled release"

    def __init__(self, task: Task, logs: Sequence[GameLog], workers: int | None) -> None:
        self._logs, self.workers, self.rows = logs, workers, sum(map(len, logs))
        self.columns = [column for column in task.columns if column != "hidden_state"]

    def logs(self) -> list[GameLog]:
        return list(self._logs)

    def key(self, columns: Sequence[str]) -> str:
        return digest([list(columns), *((log.plan.episode_id, log.checksum) for log in self._logs)])


def digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class DatasetTables:
    """A `datasets.Dataset`, with whatever selection the user made of it."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        if dataset.format["type"] == "custom":
            raise UsageError(
                "This dataset has a transform, which a loader cannot apply: it stores the rows "
                "once. Apply it with `dataset.map`, or to the batches, or use `pong_mcts.windows`."
            )
        self._dataset, self.columns, self.rows = dataset, dataset.column_names, len(dataset)

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield from self._dataset.select_columns(list(columns)).with_format("arrow").iter(_ROWS)

    def key(self, columns: Sequence[str]) -> str:
        total = hashlib.sha256(repr(list(columns)).encode())
        with progress_bar("Hashing the data", self.rows, "row", delay=PATIENCE) as bar:
            for table in self.read(columns):
                for batch in table.to_batches():
                    total.update(batch.serialize())
                bar.update(len(table))
        return total.hexdigest()
