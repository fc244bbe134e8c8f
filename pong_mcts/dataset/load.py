"""Loading a split as a `datasets` dataset."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.exceptions import DatasetGenerationError

from pong_mcts.dataset.games import CHECK_GAMES, Games, Part, find_parts
from pong_mcts.dataset.schema import DETAILED
from pong_mcts.dataset.source import (
    LoadedRows,
    Manifest,
    Source,
    StoredGame,
    damaged,
    find_source,
    is_imported,
)
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import DataError, check_count
from pong_mcts.runtime.cache import remembered_sha256, writable
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.hub import open_stream
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.runtime.progress import PATIENCE, progress_bar

_HUB = "hf://"


@dataclass
class _Files(datasets.BuilderConfig):
    """One split's shards, and a hash of what is read from them.

    Attributes:
        columns, episodes: Read only these columns and games; all of them if left out.
    """

    split: str = "train"
    shards: tuple[str, ...] = ()
    digest: str = ""
    columns: list[str] | None = None
    episodes: list[int] | None = None

    def create_config_id(self, config_kwargs: dict[str, Any], custom_features: Any = None) -> str:
        return f"{self.name}-{self.split}-{self.digest[:32]}"


class _Shards(datasets.ArrowBasedBuilder):
    """A builder that is cached by content, and reads in the caller's thread.

    The stock one is cached by names, and its scanner's threads can hang an interpreter that ends
    in the middle of a stream.
    """

    BUILDER_CONFIG_CLASS = _Files
    config: _Files

    def _info(self) -> datasets.DatasetInfo:
        first = self.config.shards[0]
        try:
            with _open(first) as stream:
                schema = pq.read_schema(stream)
        except pa.ArrowException as error:
            raise damaged(Path(first), error) from None
        features = datasets.Features.from_arrow_schema(schema)
        kept = {name: features[name] for name in self.config.columns or features}
        return datasets.DatasetInfo(features=datasets.Features(kept))

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(self.config.split, {"shards": list(self.config.shards)})]

    def _generate_tables(self, shards: list[str]) -> Iterator[tuple[Any, pa.Table]]:
        for number, shard in enumerate(shards):
            try:
                with _open(shard) as stream, pq.ParquetFile(stream, pre_buffer=False) as file:
                    for index, group in enumerate(self._groups(file)):
                        table = file.read_row_group(group, self.config.columns, use_threads=False)
                        yield datasets.builder.Key(number, index), table
            except pa.ArrowException as error:
                raise damaged(Path(shard), error) from None

    def _groups(self, file: pq.ParquetFile) -> Iterator[int]:
        """The row groups of the games that are wanted. No row group holds two games."""
        for group in range(file.num_row_groups):
            if self.config.episodes is None:
                yield group
                continue
            ids = file.read_row_group(group, ["episode_id"], use_threads=False)["episode_id"]
            if ids[0].as_py() in self.config.episodes:
                yield group


def _open(shard: str) -> IO[bytes]:
    return open_stream(shard) if shard.startswith(_HUB) else pa.OSFile(shard)


def _shards(source: Source, config: str, split: str, streaming: bool = False) -> list[str]:
    names = source.file_names(config, split)
    if streaming and source.revision is not None:
        return [f"{_HUB}datasets/{source.name}@{source.revision}/{name}" for name in names]
    return [str(source.path(name)) for name in names]


def load(
    source: StrPath | None = None,
    config: str | None = None,
    split: str = "train",
    streaming: bool = False,
    *,
    revision: str | None = None,
    task: str | None = None,
    build_workers: int | None = None,
) -> datasets.Dataset | datasets.IterableDataset:
    """Load rows as `datasets.load_dataset` does, after checking the format version and files.

    Args:
        source: A dataset folder or a Hub id. If left out, the bundled release: `config` is
            built into the cache on first use.
        config: If left out, the dataset's default config, which is its first that has frames.
        revision: A branch, tag or commit of a Hub id.
        task: A benchmark task's name, in place of `config`: its games, with only the columns that
            it offers. Its splits are `train` and `validation`.
        build_workers: Processes that build the release; one for each core, up to four, if left out.
    """
    check_build_workers(build_workers)
    asked = None if task is not None and config == "default" else config
    parts, shards = find_parts(source, asked, split, task, revision), []
    if check := CHECK_GAMES.get():
        check(Games(game for part in parts for game in part.games()))
    columns = None if task is None else list(TASKS[task].columns)
    for part in parts:
        name = part.config_to_read("hidden_state" in columns) if columns else part.config
        found = _on_disk(part, name, workers=build_workers)
        stored = found.manifest["configs"][name]["columns"]
        columns = columns and [column for column in columns if column in stored]
        shards += _shards(found, name, part.split, streaming)
    config = parts[0].config if task is None else f"task-{task}"
    episodes = [log.plan.episode_id for part in parts for log in part.logs] or None
    files = progress_bar("Hashing the data", None, "file", iterable=shards, delay=PATIENCE)
    hashes = [file if file.startswith(_HUB) else remembered_sha256(Path(file)) for file in files]
    hashes += [] if task is None else [repr((columns, episodes))]
    try:
        builder = _Shards(
            cache_dir=str(writable(Path(datasets.config.HF_DATASETS_CACHE), "HF_HOME")),
            dataset_name="pong_mcts",
            config_name=config,
            split=split,
            shards=tuple(shards),
            digest=hashlib.sha256("".join(hashes).encode()).hexdigest(),
            columns=columns,
            episodes=episodes,
        )
        if streaming:
            return builder.as_streaming_dataset(split)
        builder.download_and_prepare()
    except (DataError, DatasetGenerationError) as error:
        if isinstance(error.__cause__, OSError) and error.__cause__.errno:  # Such as a full disk.
            raise error.__cause__ from None
        raise DataError(
            f"The Parquet files of {config}/{split} could not be read. {error.__cause__ or error}"
        ) from None
    return builder.as_dataset(split)


def _on_disk(part: Part, config: str, episodes: list[int] | None = None, **options: Any) -> Source:
    """A dataset with `part` as `config`. For the bundled release, it is built into the cache."""
    if part.source is not None:
        return part.source
    # Imported late: reading a finished folder needs neither the emulator nor the networks.
    from pong_mcts.dataset.write.build import cached_release

    episodes = [log.plan.episode_id for log in part.logs] or episodes
    return find_source(cached_release(config, part.split, episodes, **options))


def info(source: StrPath | None = None) -> Manifest:
    """What a dataset holds. The release is described from its logs, without being built."""
    if source is not None:
        return find_source(source).manifest
    from pong_mcts.dataset.write.build import describe_release

    return describe_release()


def check_build_workers(workers: int | None) -> None:
    if workers is not None:
        check_count("build_workers", workers, 1, MAX_WORKERS)


def describe_files(games: Games, columns: Collection[str]) -> list[dict[str, Any]]:
    """What states of 0.4.0 and earlier hashed, for `migrations`: each source's files and games.

    They were in dataset format 1, so the bundled release is built in that format if necessary.
    """
    hidden_states, described = "hidden_state" in columns, list[dict[str, Any]]()
    parts = [list(same) for _, same in groupby(games.whole, attrgetter("offset", "config"))]
    is_choice = len(parts) == 1 and len(games) < len(games.whole)
    for first, *others in parts:
        if isinstance(first, StoredGame) and isinstance(rows := first.places[0][0], LoadedRows):
            described.append({"rows": rows.sha256(games.columns, _without_padding)})
            continue
        logs = [game.log for game in (first, *others) if game.task and game.log]
        part = Part(first.source, str(first.config), first.split, first.task, logs)
        config = part.config if part.source and not logs else part.config_to_read(hidden_states)
        found = _on_disk(part, config, games.ids if is_choice else None, version=1)
        stored = found.manifest["configs"][config]["columns"]
        logs = logs or found.logs_of(config, part.split)
        described.append(
            {
                "files": [remembered_sha256(Path(s)) for s in _shards(found, config, part.split)],
                "lengths": {log.plan.episode_id: len(log) for log in logs},
                "numbered": "episode_id" not in stored and not is_imported(found.manifest),
                "details": any(name in DETAILED for name in columns),
            }
        )
    return described


def _without_padding(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The rows as format 1 had them. A slice keeps its neighbours, whose bytes were hashed too."""
    index = batch.schema.get_field_index("search_path")
    if index < 0 or not pa.types.is_list((paths := batch[index]).type):
        return batch
    is_action = paths.values.to_numpy(zero_copy_only=False) >= 0
    ends = np.append(0, is_action.cumsum()).astype(np.int32)[paths.offsets.to_numpy()]
    ragged = pa.ListArray.from_arrays(ends, paths.values.filter(is_action), paths.type)
    return batch.set_column(index, batch.field(index), ragged)
