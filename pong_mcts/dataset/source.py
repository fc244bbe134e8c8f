"""Finding a dataset: a folder, a Hub repo, or the bundled release."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import (
    LOGS_FILE,
    MANIFEST_FILE,
    Manifest,
    read_manifest,
    weights_files,
)
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.files import StrPath, unfinished_folder
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.spec import SPLITS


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

    def logs(self) -> list[GameLog]:
        """Every game's log. Imported data has none."""
        return list(self._logs.values())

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


def open_source(
    source: StrPath | None,
    config: str,
    split: str | None = None,
    revision: str | None = None,
    episodes: Collection[int] | None = None,
    workers: int | None = None,
) -> Source:
    """Find `source`. If it is `None`, build `config` of the release into the cache, once.

    Args:
        episodes: If the release has to be built, these games are enough.
        workers: The processes that build it.
    """
    if source is None:
        refuse_revision(revision, "the bundled release")
        check_choice("config", config, CONFIGS)
        check_choice("split", "train" if split is None else split, SPLITS)
        source = _release().cached_release(config, split, episodes, workers)
    return find_source(source, revision)


def check_build_workers(workers: int | None) -> None:
    if workers is not None:
        check_count("build_workers", workers, 1, MAX_WORKERS)


def refuse_revision(revision: str | None, what: object) -> None:
    if revision is not None:
        raise UsageError(
            f"Only a Hub id has revisions, and {what} is not one. Leave out `revision`."
        )


def find_source(source: StrPath, revision: str | None = None) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"Expected a dataset folder or a Hub id, got {type(source).__name__}.")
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
        raise DataError(f"{folder} {problem}. `pong-mcts build` and `collect` make a dataset.")
    if not (folder / MANIFEST_FILE).is_file():
        inner = next(folder.glob(f"[!.]*/{MANIFEST_FILE}"), None)  # Archives add a folder.
        raise DataError(
            f"{folder} is not a pong-mcts dataset: it has no {MANIFEST_FILE}. "
            + (f"Did you mean {inner.parent}?" if inner else "`pong-mcts build` makes one.")
        )
    refuse_revision(revision, folder)
    return Source(str(folder.resolve()), read_manifest(folder / MANIFEST_FILE))


def info(source: StrPath | None = None) -> Manifest:
    """What a dataset holds. The release is described from its logs, without being built."""
    if source is None:
        return _release().describe_release()
    return find_source(source).manifest


def _release() -> ModuleType:
    """Imported late: only the bundled release needs the emulator and the networks to be read."""
    from pong_mcts.dataset.write import release

    return release
