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
from huggingface_hub import HfFileSystem

from pong_mcts.dataset.manifest import damaged
from pong_mcts.dataset.source import open_source
from pong_mcts.errors import DataError
from pong_mcts.runtime.cache import remembered_sha256, writable
from pong_mcts.runtime.files import StrPath

_HUB = "hf://"


@dataclass
class _Files(datasets.BuilderConfig):
    """One split's shards, and a hash of their contents."""

    split: str = "train"
    shards: tuple[str, ...] = ()
    digest: str = ""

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
        return datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(schema))

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(self.config.split, {"shards": list(self.config.shards)})]

    def _generate_tables(self, shards: list[str]) -> Iterator[tuple[Any, pa.Table]]:
        for number, shard in enumerate(shards):
            try:
                with _open(shard) as stream, pq.ParquetFile(stream, pre_buffer=False) as file:
                    for group in range(file.num_row_groups):
                        table = file.read_row_group(group, use_threads=False)
                        yield datasets.builder.Key(number, group), table
            except pa.ArrowException as error:
                raise damaged(Path(shard), error) from None


def _open(shard: str) -> IO[bytes]:
    return HfFileSystem().open(shard) if shard.startswith(_HUB) else pa.OSFile(shard)


def load(
    source: StrPath | None = None,
    config: str = "default",
    split: str = "train",
    streaming: bool = False,
    *,
    revision: str | None = None,
) -> datasets.Dataset | datasets.IterableDataset:
    """What `datasets.load_dataset` gives, after checking the format version, names and files.

    Args:
        source: A dataset folder or a Hub id. If left out, the bundled release: `config` is
            built into the cache on first use.
        revision: A branch, tag or commit of a Hub id.
    """
    found = open_source(source, config, split, revision)
    names = found.file_names(config, split)
    if streaming and found.revision is not None:
        shards = hashes = [f"{_HUB}datasets/{found.name}@{found.revision}/{n}" for n in names]
    else:
        shards = [str(found.path(name)) for name in names]
        hashes = [remembered_sha256(Path(shard)) for shard in shards]
    try:
        builder = _Shards(
            cache_dir=str(writable(Path(datasets.config.HF_DATASETS_CACHE), "HF_HOME")),
            dataset_name="pong_mcts",
            config_name=config,
            split=split,
            shards=tuple(shards),
            digest=hashlib.sha256("".join(hashes).encode()).hexdigest(),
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
