"""Loading a split through `datasets`."""

import glob

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetGenerationError

from pong_mcts.dataset.source import open_source
from pong_mcts.errors import DataError
from pong_mcts.runtime.files import StrPath


def load(
    source: StrPath | None = None,
    config: str = "default",
    split: str = "train",
    streaming: bool = False,
) -> datasets.Dataset | datasets.IterableDataset:
    """`datasets.load_dataset`, after checking the format version, the names and the files.

    Args:
        source: A dataset folder or a Hub id. If left out, the bundled release: `config` is
            built into the cache on first use.
    """
    found = open_source(source, config, split)
    names = found.file_names(config, split)
    try:
        if found.revision is not None:
            return datasets.load_dataset(
                found.name, config, split=split, streaming=streaming, revision=found.revision
            )
        # By file, so that only this split is copied into the cache of `datasets`.
        files = {split: [glob.escape(str(found.path(name))) for name in names]}
        return datasets.load_dataset(
            found.name, config, data_files=files, split=split, streaming=streaming
        )
    except (DatasetGenerationError, pa.ArrowException) as error:
        raise DataError(
            f"{found.name}: the Parquet files of {config}/{split} could not be read "
            f"({error.__cause__ or error}). Build or copy the dataset again."
        ) from None
