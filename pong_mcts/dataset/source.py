"""Finding a dataset: a folder, a Hub repo, or the bundled release."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import hf_hub_download, snapshot_download

from pong_mcts.dataset import schema
from pong_mcts.dataset.build import build
from pong_mcts.dataset.manifest import MANIFEST_FILE, Manifest, describe, read_manifest
from pong_mcts.errors import DataError, check_choice, summary
from pong_mcts.files import StrPath, cache_dir, sha256_file, unfinished_folder
from pong_mcts.game.log import read_logs
from pong_mcts.progress import say
from pong_mcts.spec import FORMAT_VERSIONS, RELEASE_LOGS, SPLITS

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        name: A folder's path or a Hub id, as `load_dataset` takes it.
        revision: The Hub commit that `manifest` came from; `None` for a folder.
    """

    name: str
    manifest: Manifest
    revision: str | None = None

    def file_names(self, config: str, split: str) -> list[str]:
        check_choice("config", config, self.manifest["configs"])
        splits = self.manifest["configs"][config]["splits"]
        check_choice("split", split, splits)
        return list(splits[split]["files"])

    def folder(self) -> Path:
        """The whole dataset, downloaded if need be."""
        if self.revision is None:
            return Path(self.name)
        return download(snapshot_download, self.name, revision=self.revision)

    def path(self, name: str) -> Path:
        """One of the dataset's files, downloaded if need be."""
        if self.revision is not None:
            return download(hf_hub_download, self.name, name, revision=self.revision)
        path = Path(self.name, name)
        if not path.is_file():
            raise DataError(f"{path} is missing. Build or copy the dataset again.")
        return path


def open_source(source: StrPath | None, config: str, split: str = "train") -> Source:
    """Find `source`. If it is `None`, build `config` of the release into the cache, once."""
    if source is None:
        check_choice("config", config, schema.CONFIGS)
        check_choice("split", split, SPLITS)
        source = _cached_release(config)
    return find_source(source)


def find_source(source: StrPath) -> Source:
    folder = Path(source).expanduser()
    if not (folder / MANIFEST_FILE).is_file() and unfinished_folder(folder).exists():
        raise DataError(
            f"{folder} is unfinished. If its `build` or `collect` has stopped, run it again."
        )
    if not folder.exists() and could_be_hub_id(source):
        path = download(hf_hub_download, str(source), MANIFEST_FILE)
        return Source(str(source), read_manifest(path), revision=path.parent.name)
    if not folder.is_dir():
        problem = "is a file, not a dataset folder" if folder.exists() else "does not exist"
        raise DataError(f"{folder} {problem}. `pong-mcts build` and `collect` make a dataset.")
    if not (folder / MANIFEST_FILE).is_file():
        raise DataError(
            f"{folder} is not a pong-mcts dataset: it has no {MANIFEST_FILE}. "
            "`pong-mcts build` and `collect` make one."
        )
    return Source(str(folder.resolve()), read_manifest(folder / MANIFEST_FILE))


def info(source: StrPath | None = None) -> Manifest:
    """What a dataset holds. The release is described from its logs, without being built."""
    if source is None:
        return describe(read_logs(RELEASE_LOGS), schema.CONFIGS)
    return find_source(source).manifest


def could_be_hub_id(source: StrPath) -> bool:
    """`org/name`, unless `org` is a folder here: then it is a mistyped path."""
    return (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source) is not None
        and not os.path.isdir(source.split("/")[0])
    )


def download(fetch: Callable[..., Any], repo: str, *args: str, **options: Any) -> Path:
    try:
        return Path(fetch(repo, *args, repo_type="dataset", **options))
    except Exception as error:  # The client lets its HTTP library's own errors through.
        raise DataError(
            f"There is no folder {repo}, and {args[0] if args else 'its files'} could not be "
            f"fetched from a Hub dataset of that name ({summary(error)}). Check the path or the "
            "id, and for the Hub your network and `hf auth login`."
        ) from None


def _cached_release(config: str) -> Path:
    key = f"{FORMAT_VERSIONS['dataset']}-{sha256_file(RELEASE_LOGS)[:16]}"
    folder = cache_dir() / "release" / key / config
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / MANIFEST_FILE).exists():
            say(f"Building the release's {config!r} config into {folder}, once.")
            build(folder, configs=[config])
    return folder
