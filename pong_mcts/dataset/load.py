"""Loading a split as a `datasets` dataset."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.exceptions import DatasetGenerationError

from pong_mcts.dataset.games import CHECK_GAMES, config_to_read, find_parts, games_at, split_name
from pong_mcts.dataset.source import (
    Manifest,
    Source,
    damaged,
    find_source,
)
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.dataset.write.build import cached_release, describe_release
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

    A stream from this function may be left half read. In a dataset of format 1, `search_path` is
    not padded, so drop that column before you give the rows to a stock `DataLoader`.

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
    split, asked = split_name(split), None if task is not None and config == "default" else config
    parts = find_parts(source, asked, split, task, revision)
    if check := CHECK_GAMES.get():
        check(games_at(parts))
    columns, shards = None if task is None else list(TASKS[task].columns), []
    for part in parts:
        hidden_states = None if columns is None else "hidden_state" in columns
        found, name = on_disk(
            part.source,
            part.config,
            part.split,
            part.episodes,
            hidden_states,
            workers=build_workers,
        )
        if columns is not None:
            columns = [c for c in columns if c in found.manifest["configs"][name]["columns"]]
        for file in found.file_names(name, part.split):
            url = f"{_HUB}datasets/{found.name}@{found.revision}/{file}"
            shards.append(url if streaming and found.revision else str(found.path(file)))
    config = parts[0].config if task is None else f"task-{task}"
    episodes = [episode for part in parts for episode in part.episodes] or None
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


def on_disk(
    source: Source | None,
    config: str,
    split: str,
    episodes: list[int],
    hidden_states: bool | None,
    **options: Any,
) -> tuple[Source, str]:
    """A dataset with a split's rows, and their config there. The release is built into the cache.

    Args:
        episodes, options: As for `cached_release`.
        hidden_states: Whether they are needed. With `None`, the config stays as it is.
    """
    config = config if hidden_states is None else config_to_read(source, config, hidden_states)
    return source or find_source(cached_release(config, split, episodes, **options)), config


def info(source: StrPath | None = None) -> Manifest:
    """What a dataset holds. The release is described from its logs, without being built."""
    return describe_release() if source is None else find_source(source).manifest


def check_build_workers(workers: int | None) -> None:
    if workers is not None:
        check_count("build_workers", workers, 1, MAX_WORKERS)
