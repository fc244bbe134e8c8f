"""`manifest.json`: what a dataset holds, what made it, and the hash of every file."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.errors import DataError, check_format_version, summary
from pong_mcts.game.log import GameLog
from pong_mcts.spec import SPLITS

MANIFEST_FILE = "manifest.json"
LOGS_FILE = "logs/games.parquet"
EXPERT_FILE = "expert.safetensors"
# Releases that wrote the same rows as other bytes.
BEFORE_FAST_FILES = "0.1.0", "0.2.0"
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
