"""A split as a stream of Arrow tables, with a key for its content."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from pong_mcts.dataset.manifest import damaged
from pong_mcts.runtime.files import remembered_sha256

_ROWS = 256


class Tables(Protocol):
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
        return hashlib.sha256("".join(map(remembered_sha256, self._paths)).encode()).hexdigest()


class DatasetTables:
    """A `datasets.Dataset`, with whatever selection the user made of it."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset, self.columns, self.rows = dataset, dataset.column_names, len(dataset)

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield from self._dataset.select_columns(list(columns)).with_format("arrow").iter(_ROWS)

    def key(self, columns: Sequence[str]) -> str:
        digest = hashlib.sha256(repr(list(columns)).encode())
        for table in self.read(columns):
            for batch in table.to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()
