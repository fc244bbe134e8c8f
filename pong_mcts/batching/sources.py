"""Opening the rows of a loader's `source`, and choosing games from them."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.batching.tables import (
    IDS_APART,
    ChosenTables,
    DatasetTables,
    JoinedTables,
    LoggedGames,
    NumberedTables,
    ParquetTables,
    Tables,
    WidenedTables,
)
from pong_mcts.batching.windows import check_has_games
from pong_mcts.dataset.configs import CONFIGS, DETAILS, without_hidden_states
from pong_mcts.dataset.manifest import is_imported
from pong_mcts.dataset.source import Source, find_source, open_source
from pong_mcts.dataset.stored import logged_lengths
from pong_mcts.errors import DataError, UsageError
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say

One: TypeAlias = StrPath | datasets.Dataset | None
Sources: TypeAlias = One | Sequence[One | tuple[StrPath | None, str]]


class _Default(str):
    """An argument's default, which can be told apart from the same text passed explicitly."""


CONFIG: str = _Default("default")
SPLIT: str = _Default("train")


@dataclass(frozen=True)
class OpenRows:
    """Rows, and the dataset that each part of them came from; `None` for a loaded one.

    Attributes:
        ids_apart: How much each part's episode ids were raised over those of the part before.
        from_files: For `LoggedGames`, opens the same rows as Parquet files, building those.
    """

    tables: Tables | LoggedGames
    origins: list[Source | LoggedGames | None]
    ids_apart: int = IDS_APART
    from_files: "Callable[[], OpenRows] | None" = None


def is_pair(source: object) -> bool:
    """Whether it is `(source, config)`, and not two sources."""
    return (
        isinstance(source, tuple)
        and len(source) == 2
        and isinstance(source[1], str)
        and source[1] in CONFIGS
    )


def open_rows(
    source: Sources,
    config: str,
    split: str,
    columns: Sequence[str],
    revision: str | None = None,
    episodes: list[int] | None = None,
    workers: int | None = None,
) -> OpenRows:
    """The rows that a loader's arguments name. They may hold more games than `episodes`."""
    if is_pair(source) and config is CONFIG:
        source, config = cast(tuple[StrPath, str], source)
    if not isinstance(source, list | tuple):
        tables, origin = _open_one(source, config, split, columns, revision, episodes, workers)
        return OpenRows(tables, [origin])
    if not source:
        raise UsageError("The list of sources is empty.")
    parts = []
    for entry in source:
        item, named = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, config)
        parts.append(_open_one(item, named, split, columns, revision, None, workers))
    tables = JoinedTables([part for part, _ in parts])
    check_has_games(tables.columns)
    some = {name for part, _ in parts for name in part.columns}
    if dropped := sorted(some - {*tables.columns, "hidden_state"}):
        say(f"Only some of the sources have {', '.join(dropped)}, so the batches will not.")
    return OpenRows(tables, [origin for _, origin in parts])


def _open_one(
    source: Any,
    config: str,
    split: str,
    columns: Sequence[str],
    revision: str | None,
    episodes: list[int] | None,
    workers: int | None,
) -> tuple[Tables, Source | None]:
    if isinstance(source, datasets.Dataset):
        _check_agrees("config", config, source.info.config_name, CONFIG)
        _check_agrees("split", split, source.split and str(source.split), SPLIT)
        _check_agrees("revision", revision, None, None)
        check_has_games(source.column_names)
        return DatasetTables(source), None
    if not (source is None or isinstance(source, str | os.PathLike)):
        raise UsageError(
            "source must be a dataset folder, a Hub id, one unstreamed split or a list of those; "
            f"got {type(source).__name__}."
        )
    if config == DETAILS:  # Another config has the frames and actions of its rows.
        has_light = source is None or "light" in find_source(source, revision).manifest["configs"]
        config = "light" if has_light and "hidden_state" not in columns else "default"
    if source is None and "hidden_state" not in columns:  # Do not build what is never read.
        config = without_hidden_states(config)
    found = open_source(source, config, split, revision, episodes, workers)
    tables: Tables = parquet_tables(found, config, split)
    details = [c for c in CONFIGS[DETAILS].only or () if c in columns and c not in tables.columns]
    if details and config in ("default", "light"):
        beside = found
        if source is None:
            beside = open_source(None, DETAILS, split, None, episodes, workers)
        if DETAILS not in beside.manifest["configs"]:
            raise DataError(
                f"{details[0]} is a column of the config `details`, which {found.name} lacks. "
                "Build the release with `--config light --config details`."
            )
        # The cache may hold more of the release's games for one config than for the other.
        both = (
            logged_lengths(found, config, split).items()
            & logged_lengths(beside, DETAILS, split).items()
        )
        parts = tables, parquet_tables(beside, DETAILS, split)
        own, more = (ChosenTables(part, dict(sorted(both))) for part in parts)
        tables = WidenedTables(own, more, details)
    if "episode_id" in tables.columns:
        check_has_games(tables.columns)
    elif is_imported(found.manifest):
        say("This data's game boundaries are unknown, so windows and stacks may cross games.")
    else:
        tables = NumberedTables(tables, logged_lengths(found, config, split))
    return tables, found


def parquet_tables(source: Source, config: str, split: str) -> ParquetTables:
    return ParquetTables([source.path(name) for name in source.file_names(config, split)])


def _check_agrees(name: str, asked: str | None, own: str | None, default: str | None) -> None:
    if asked is not default and asked != (own or default):
        known = f", and this one's {name} is {own!r}" if own else ""
        raise UsageError(
            f"{name}={asked!r} cannot choose from a Dataset that is already loaded{known}. "
            "Leave it out, or give the dataset's folder."
        )


def as_ids(episodes: Any) -> list[int] | None:
    if episodes is None:
        return None
    listed = isinstance(episodes, Iterable) and not isinstance(episodes, str)
    ids = np.asarray(list(episodes) if listed else [""])
    if len(ids) == 0:
        raise UsageError("episodes is empty. Give some episode ids, or None for all.")
    if ids.ndim != 1 or ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise UsageError(f"episodes must be a list of episode ids, got {episodes!r:.80}.")
    return ids.astype(int).tolist()


def select_games(store: FrameStore, episodes: list[int] | None) -> tuple[list[int], np.ndarray]:
    """The chosen games' ids and bounds, in the dataset's order."""
    ids = store.episode_ids
    if unknown := [item for item in episodes or () if item not in ids]:
        raise UsageError(
            f"Unknown episode ids {unknown[:10]}. This split has {len(ids)} games: "
            f"{ids[:10].tolist()}{' and more' if len(ids) > 10 else ''}."
        )
    chosen = np.isin(ids, ids if episodes is None else episodes)
    return ids[chosen].tolist(), store.bounds[chosen]
