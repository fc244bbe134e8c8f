"""Finding a dataset: a folder, a Hub repo, or the bundled release."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import MANIFEST_FILE, Manifest, read_manifest
from pong_mcts.errors import DataError, check_choice, summary
from pong_mcts.runtime.files import StrPath, unfinished_folder
from pong_mcts.spec import SPLITS

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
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
        check_choice("config", config, CONFIGS)
        check_choice("split", split, SPLITS)
        source = _release().cached_release(config)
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
        return _release().describe_release()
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


def _release() -> ModuleType:
    """Imported late: only the bundled release needs the emulator and the networks to be read."""
    from pong_mcts.dataset.write import release

    return release
