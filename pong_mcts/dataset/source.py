"""A dataset in a folder or on the Hub, and its `manifest.json`.

A manifest says what a dataset holds and what made it, and has the hash of every file.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from pong_mcts.dataset.configs import CONFIGS, games_of
from pong_mcts.errors import DataError, UsageError, check_format_version, summary
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.files import unfinished_folder
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.spec import SPLITS

MANIFEST_FILE = "manifest.json"
LOGS_FILE = "logs/games.parquet"
EXPERT_FILE = "expert.safetensors"
MAX_BYTES = 64 * 2**20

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
