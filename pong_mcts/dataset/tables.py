"""Games whose rows are stored: in a dataset's Parquet files, or in a `datasets.Dataset`."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeAlias

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pong_mcts.dataset.configs import DETAILED_CONFIGS, DETAILS
from pong_mcts.dataset.game import Chunk, Game, digest
from pong_mcts.dataset.schema import DETAILED, to_column
from pong_mcts.dataset.source import Source, damaged
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.cache import remembered_sha256
from pong_mcts.runtime.progress import PATIENCE, progress_bar

SAME_ID = "Two games may have the same id: to join datasets, give `make_loader` a list of them."
_HASHED_ROWS = 256  # A `Dataset`'s hash depends on it.

Slicer = Callable[[int, int], pa.Table]  # Gives the rows from a first one to before an end.


class Shard:
    """One Parquet file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metadata: pq.FileMetaData = None
        with self._file() as file:
            self._metadata, self.columns = file.metadata, file.schema_arrow.names
        sizes = [self._metadata.row_group(i).num_rows for i in range(self._metadata.num_row_groups)]
        self.rows, self._edges = sum(sizes), np.cumsum([0, *sizes])

    @contextmanager
    def _file(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self.path, metadata=self._metadata) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise damaged(self.path, error) from None

    def episode_ids(self) -> np.ndarray:
        """Each row's. Where the statistics show one game in each row group, no page is read."""
        metadata = self._metadata
        column = [leaf.path for leaf in metadata.schema].index("episode_id")
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        known = [group.column(column).statistics for group in groups]
        if all(s and s.has_min_max and s.null_count == 0 and s.min_raw == s.max_raw for s in known):
            return np.repeat(
                to_column("episode_id", [s.min_raw for s in known]), np.diff(self._edges)
            )
        with self._file() as file:
            return to_column("episode_id", file.read(["episode_id"], use_threads=False)[0])

    @contextmanager
    def open(self, columns: Sequence[str]) -> Iterator[Slicer]:
        with self._file() as file:
            edges = self._edges
            read = lru_cache(1)(lambda i: file.read_row_group(i, columns, use_threads=False))

            def rows(first: int, end: int) -> pa.Table:
                groups = range(edges.searchsorted(first, "right") - 1, edges.searchsorted(end))
                table = pa.concat_tables(map(read, groups))
                return table.slice(first - edges[groups[0]], end - first)

            yield rows

    @cached_property
    def sha256(self) -> str:
        return remembered_sha256(self.path)

    def key(self, columns: Sequence[str]) -> str:
        return self.sha256


class LoadedRows:
    """A `datasets.Dataset`, with whatever selection the user made of it."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        if dataset.format["type"] == "custom":
            raise UsageError(
                "This dataset has a transform, which cannot be applied here: its rows are read "
                "once. Apply it with `dataset.map`, or to the batches, or use `pong_mcts.windows`."
            )
        self.dataset, self.columns, self.rows = dataset, dataset.column_names, len(dataset)
        self._selections: dict[tuple[str, ...], datasets.Dataset] = {}
        self._keys: dict[tuple[str, ...], str] = {}

    def _select(self, columns: Sequence[str]) -> datasets.Dataset:
        if (names := tuple(columns)) not in self._selections:
            self._selections[names] = self.dataset.select_columns([*names]).with_format("arrow")
        return self._selections[names]

    def episode_ids(self) -> np.ndarray:
        return to_column("episode_id", self._select(["episode_id"])[:][0])

    def open(self, columns: Sequence[str]) -> AbstractContextManager[Slicer]:
        return nullcontext(lambda first, end: self._select(columns)[first:end])

    def sha256(self, columns: Sequence[str], change: Callable[[Any], Any] | None = None) -> str:
        """A hash of the bytes of `columns`, after a `change` to each record batch."""
        total = hashlib.sha256(repr([*columns]).encode())
        with progress_bar("Hashing the data", self.rows, "row", delay=PATIENCE) as bar:
            for table in self._select(columns).iter(_HASHED_ROWS):
                for batch in table.to_batches():
                    total.update((change(batch) if change else batch).serialize())
                bar.update(len(table))
        return total.hexdigest()

    def key(self, columns: Sequence[str]) -> str:
        if (names := tuple(columns)) not in self._keys:
            types = self._select(names).data.schema.types
            self._keys[names] = digest(self.sha256(names), str(types))
        return self._keys[names]


Table: TypeAlias = Shard | LoadedRows


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredGame(Game):
    """A game that is a stretch of a table's rows.

    Attributes:
        places: Each table that has columns of it, and its first row there.
    """

    places: tuple[tuple[Table, int], ...] = field(repr=False)

    @property
    def log(self) -> GameLog | None:
        log = self.source.log(self.id - self.offset) if self.source else None
        return TASKS[self.task].offered(log) if self.task and log else log

    def with_columns(self, names: Sequence[str]) -> Self:
        source, places = self.source, self.places
        if source and self.config:
            held = source.manifest["configs"]
            # A task's frames are read from the smallest config that has them.
            if "hidden_state" in names and self.task and self.config in held:
                places += self._places_in(source, self.config)
            if self.config in DETAILED_CONFIGS and (wanted := [n for n in names if n in DETAILED]):
                if DETAILS not in held:
                    raise DataError(
                        f"{wanted[0]} is a column of the config `details`, which {source.name} "
                        "lacks. Build the release with `--config light --config details`."
                    )
                places += self._places_in(source, DETAILS)
        found = [name for name in names if any(name in table.columns for table, _ in places)]
        return replace(self, columns=(*self.columns, *found), places=places)

    def _places_in(self, source: Source, config: str) -> tuple[tuple[Table, int], ...]:
        has_split = self.split in source.manifest["configs"][config]["splits"]
        games = stored_games(source, config, self.split) if has_split else {}
        if (same := games.get(self.id - self.offset)) is None or same.length != self.length:
            raise DataError(f"The configs of {source.name} hold different games. Run `verify`.")
        return same.places

    def _holders(self, columns: Sequence[str]) -> Iterator[tuple[Table, int, list[str]]]:
        """The places to read, each with the columns that no earlier one has."""
        for table, first in self.places:
            if held := [name for name in columns if name in table.columns]:
                yield table, first, held
            columns = [name for name in columns if name not in held]

    def _content(self) -> str:
        return repr([(table.key(held), row) for table, row, held in self._holders(self.columns)])

    def _take(self, columns: Sequence[str], size: int, groups: list[np.ndarray]) -> Iterator[Chunk]:
        with ExitStack() as stack:
            holders = self._holders([name for name in columns if name != "episode_id"])
            opened = [(stack.enter_context(table.open(held)), row) for table, row, held in holders]
            for steps in groups:
                chunk = Chunk()
                for rows, first in opened:
                    table = rows(first + int(steps[0]), first + int(steps[-1]) + 1)
                    if len(table) != len(steps):
                        table = table.take(steps - steps[0])
                    chunk |= {name: to_column(name, table[name]) for name in table.column_names}
                yield chunk


@lru_cache(maxsize=4)  # Each game that takes columns from another config asks for that config.
def stored_games(source: Source, config: str, split: str) -> dict[int, StoredGame]:
    """The games of one split, by id."""
    shards = [Shard(source.path(name)) for name in source.file_names(config, split)]
    for shard in shards:
        if shard.columns != shards[0].columns:
            raise damaged(shard.path, f"its columns are not those of {shards[0].path.name}")
    needs_logs = shards and "episode_id" not in shards[0].columns
    logs = source.logs_of(config, split) if needs_logs else []
    return {g.id: g for g in find_games(shards, logs, split=split, config=config, source=source)}


def find_games(
    tables: Sequence[Table], logs: Sequence[GameLog] = (), **fields: Any
) -> list[StoredGame]:
    """The games in `tables`, each with `fields`.

    Args:
        logs: For rows without ids, their games' logs. Without those, a table counts as one game.
    """
    sizes = [table.rows for table in tables]
    if not sum(sizes):
        raise DataError("The dataset is empty: it has no rows.")
    names = tuple(tables[0].columns)
    if "episode_id" in names:
        ids = [table.episode_ids() if table.rows else np.empty(0) for table in tables]
    elif not logs:
        ids = [np.full(size, number) for number, size in enumerate(sizes)]
    else:
        logged = np.repeat([log.plan.episode_id for log in logs], [len(log) for log in logs])
        if len(logged) != sum(sizes):
            raise DataError(
                f"The config has {sum(sizes):,} rows, but its games' logs have {len(logged):,} "
                "steps. Build or copy the dataset again."
            )
        ids, names = np.split(logged, np.cumsum(sizes)[:-1]), (*names, "episode_id", "step")
    game, found = partial(StoredGame, columns=names, **fields), {}
    for table, column in zip(tables, ids, strict=True):
        edges = [0, *(np.flatnonzero(np.diff(column)) + 1).tolist(), len(column)]
        for first, end in pairwise(edges if len(column) else ()):
            if (i := int(column[first])) in found:
                raise scattered(i)
            found[i] = game(id=i, length=end - first, places=((table, first),))
    return list(found.values())


def scattered(episode: int) -> DataError:
    return DataError(
        f"The episode id {episode} appears in more than one place. {SAME_ID} "
        "Or the rows are mixed up: make windows before any shuffling."
    )


def check_has_games(columns: Sequence[str] | Mapping[str, object]) -> None:
    if "episode_id" not in columns or "observation" not in columns:
        raise DataError(
            "Games need the columns 'observation' and 'episode_id', but this data has "
            f"{list(columns)}. Use a config with one row per step. For one without ids, give "
            "the dataset's folder and the config's name."
        )
