"""Games whose rows are stored: in a dataset's folder or Hub repo, or in a `datasets.Dataset`.

A dataset's manifest says what it holds and what made it, and has the hash of every file.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AfterValidator, BaseModel, Field

from pong_mcts.dataset.configs import CONFIGS, DETAILED_CONFIGS, DETAILS, games_of
from pong_mcts.dataset.game import Chunk, Game, digest
from pong_mcts.dataset.schema import DETAILED, SAME_ID, to_column
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import DataError, UsageError, check_format_version, summary
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.cache import remembered_sha256
from pong_mcts.runtime.files import unfinished_folder
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.runtime.progress import PATIENCE, progress_bar
from pong_mcts.spec import SPLITS

if TYPE_CHECKING:  # It is slow to import, and a wrong path should be refused at once.
    import datasets

MANIFEST_FILE = "manifest.json"
LOGS_FILE = "logs/games.parquet"
EXPERT_FILE = "expert.safetensors"
MAX_BYTES = 64 * 2**20
_HASHED_ROWS = 256  # A `Dataset`'s hash depends on it.

Slicer = Callable[[int, int], pa.Table]  # Gives the rows from a first one to before an end.
Manifest = dict[str, Any]


def weights_files(logs: Sequence[GameLog]) -> dict[str, str]:
    """Where a dataset keeps each of its players' weights, by their SHA-256."""
    digests = dict.fromkeys(log.agent for log in logs if log.agent)
    return {
        digest: f"player-{i + 1}.safetensors" if i else EXPERT_FILE
        for i, digest in enumerate(digests)
    }


def is_imported(manifest: Manifest) -> bool:
    """Imported data has no logs, so it cannot be replayed, and may lack any column."""
    return "imported_sha256" in manifest


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name!r} is outside the dataset's folder")
    return name


_File = Annotated[str, AfterValidator(_inside)]


class _Split(BaseModel):
    rows: int
    games: int | None
    mean_return: float | None
    files: list[_File]


class _Config(BaseModel):
    columns: list[str]
    splits: dict[str, _Split]


class _Manifest(BaseModel):
    """The parts of a manifest that readers rely on."""

    configs: dict[str, _Config] = Field(min_length=1)
    files: dict[_File, dict[str, int | str]]


def read_manifest(path: Path) -> Manifest:
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is larger than the 64 MiB limit for a manifest.")
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        check_format_version("dataset", manifest.get("format_version"), path)
        _Manifest.model_validate(manifest, strict=True)
    except DataError:
        raise
    except (AttributeError, RecursionError, ValueError) as error:
        raise damaged(path, summary(error)) from None
    # The order decides the default config, and an editor may have sorted the keys.
    manifest["configs"] = _in_order(manifest["configs"], list(CONFIGS))
    for config in manifest["configs"].values():
        config["splits"] = _in_order(config["splits"], SPLITS)
    return manifest


def _in_order(entries: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: entries[name] for name in names if name in entries} | entries


def damaged(path: Path, error: Exception | str) -> DataError:
    with suppress(OSError), open(path, "rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return DataError(f"{path} is damaged ({error}). Build or copy the dataset again.")


@dataclass(frozen=True, eq=False)
class Source:
    """A dataset that was found, here or on the Hub.

    Attributes:
        name: A folder's path or a Hub id, as `load_dataset` takes it.
        revision: The Hub commit that `manifest` came from; `None` for a folder.
    """

    name: str
    manifest: Manifest
    revision: str | None = None

    def file_names(self, config: str, split: str) -> list[str]:
        return list(self.manifest["configs"][config]["splits"][split]["files"])

    def shards(self, config: str, split: str) -> list["ParquetRows"]:
        shards = [ParquetRows(self.path(name)) for name in self.file_names(config, split)]
        for shard in shards:
            if shard.columns != shards[0].columns:
                raise damaged(shard.path, f"its columns are not those of {shards[0].path.name}")
        return shards

    def logs(self) -> list[GameLog]:
        """Every game's log. Imported data has none."""
        return list(self._logs.values())

    def logs_of(self, config: str, split: str) -> list[GameLog]:
        """The logs of one split's games, in the order of its rows."""
        return games_of(config, self.logs()).get(split, []) if config in CONFIGS else []

    def log(self, episode_id: int) -> GameLog | None:
        return self._logs.get(episode_id)

    @cached_property
    def _logs(self) -> dict[int, GameLog]:
        logs = read_logs(self.path(LOGS_FILE)) if LOGS_FILE in self.manifest["files"] else []
        return {log.plan.episode_id: log for log in logs}

    def weights(self, agent: str) -> Path | None:
        """The weights with the SHA-256 `agent`, which played some of its games."""
        name = weights_files(self.logs()).get(agent)
        return None if name is None else self.path(name)

    def folder(self) -> Path:
        """The whole dataset, downloaded if necessary."""
        if self.revision is None:
            return Path(self.name)
        folder = download(self.name, None, self.revision)
        # If the Hub refuses or is offline, that is only what was cached. These calls say why.
        for name in self.manifest["files"]:
            self.path(name)
        return folder

    def path(self, name: str) -> Path:
        """One of the dataset's files, downloaded if necessary."""
        if self.revision is not None:
            return download(self.name, name, self.revision)
        path = Path(self.name, name)
        if not path.is_file():
            raise DataError(f"{path} is missing. Build or copy the dataset again.")
        return path


def find_source(source: object, revision: str | None = None) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            f"Expected a dataset folder or a Hub id, got {type(source).__name__}. The loaders "
            "also take one unstreamed split, or a list of sources."
        )
    folder = Path(source).expanduser()
    if not (folder / MANIFEST_FILE).is_file() and unfinished_folder(folder).exists():
        raise DataError(
            f"{folder} is unfinished. If its `build` or `collect` has stopped, run it again."
        )
    if not folder.exists() and could_be_hub_id(source):
        path = download(str(source), MANIFEST_FILE, revision)
        return Source(str(source), read_manifest(path), revision=path.parent.name)
    if not folder.is_dir():
        problem = "is a file, not a dataset folder" if folder.exists() else "does not exist"
        raise DataError(f"{folder} {problem}. The commands build and collect make a dataset.")
    if not (folder / MANIFEST_FILE).is_file():
        inner = next(folder.glob(f"[!.]*/{MANIFEST_FILE}"), None)  # Archives add a folder.
        raise DataError(
            f"{folder} is not a pong-mcts dataset: it has no {MANIFEST_FILE}. "
            + (f"Did you mean {inner.parent}?" if inner else "The command build makes one.")
        )
    refuse_revision(revision, folder)
    return Source(str(folder.resolve()), read_manifest(folder / MANIFEST_FILE))


def refuse_revision(revision: str | None, what: object) -> None:
    if revision is not None:
        raise UsageError(
            f"Only a Hub id has revisions, and {what} is not one. Leave out `revision`."
        )


class ParquetRows:
    """The rows of one Parquet file."""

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

    def key(self, columns: Sequence[str]) -> str:
        return self.sha256

    @cached_property
    def sha256(self) -> str:
        return remembered_sha256(self.path)


class LoadedRows:
    """A `datasets.Dataset`, with whatever selection the user made of it."""

    def __init__(self, dataset: "datasets.Dataset") -> None:
        if dataset.format["type"] == "custom":
            raise UsageError(
                "This dataset has a transform, which cannot be applied here: its rows are read "
                "once. Apply it with `dataset.map`, or to the batches, or use `pong_mcts.windows`."
            )
        self.dataset, self.columns, self.rows = dataset, dataset.column_names, len(dataset)
        self._selections: dict[tuple[str, ...], datasets.Dataset] = {}
        self._keys: dict[tuple[str, ...], str] = {}

    def _select(self, columns: Sequence[str]) -> "datasets.Dataset":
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


Rows: TypeAlias = ParquetRows | LoadedRows
Place: TypeAlias = tuple[Rows, int]  # A table, and a game's first row there.


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredGame(Game):
    """A game that is a stretch of a table's rows.

    Attributes:
        places: One in each table that has columns of it.
    """

    places: tuple[Place, ...] = field(repr=False)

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

    def _places_in(self, source: Source, config: str) -> tuple[Place, ...]:
        has_split = self.split in source.manifest["configs"][config]["splits"]
        games = stored_games(source, config, self.split) if has_split else {}
        if (same := games.get(self.id - self.offset)) is None or same.length != self.length:
            raise DataError(f"The configs of {source.name} hold different games. Run `verify`.")
        return same.places

    def _holders(self, columns: Sequence[str]) -> Iterator[tuple[Rows, int, list[str]]]:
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
    shards = source.shards(config, split)
    needs_logs = shards and "episode_id" not in shards[0].columns
    logs = source.logs_of(config, split) if needs_logs else []
    return {g.id: g for g in games_in(shards, logs, split=split, config=config, source=source)}


def games_in(
    tables: Sequence[Rows], logs: Sequence[GameLog] = (), **fields: Any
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
