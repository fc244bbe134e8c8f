"""Reading a dataset's games back one at a time, whichever split and shard each is in."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pong_mcts.dataset.configs import CONFIGS, DETAILS, EPISODES, games_of
from pong_mcts.dataset.manifest import damaged
from pong_mcts.dataset.missing import only_finite, refuse_nulls
from pong_mcts.dataset.schema import to_numpy
from pong_mcts.dataset.source import Source, open_source
from pong_mcts.errors import DataError, UsageError, check_choice
from pong_mcts.ops.png import decode_pngs
from pong_mcts.runtime.files import StrPath
from pong_mcts.spec import SEARCH_PATH_STEPS

_FRAMELESS = EPISODES, DETAILS


@dataclass
class StoredGame:
    """Where one game's rows are in a dataset's files.

    Attributes:
        groups: The row groups of `path` that hold it. No row group holds two games.
    """

    path: Path
    split: str
    groups: list[int] = field(default_factory=list)
    rows: int = 0

    def chunks(
        self, columns: Sequence[str], pad_paths: bool = True
    ) -> Iterator[dict[str, np.ndarray]]:
        """Consecutive rows, each column as `[rows, ...]`."""
        try:
            with pq.ParquetFile(self.path) as file:
                for group in self.groups:
                    table = file.read_row_group(group, columns, use_threads=False)
                    yield {name: _to_array(name, table[name], pad_paths) for name in columns}
        except pa.ArrowException as error:
            raise damaged(self.path, error) from None


def open_steps(
    source: StrPath | None,
    config: str | None,
    episodes: Collection[int] | None = None,
    split: str | None = None,
) -> tuple[Source, str]:
    """A dataset and a config that has frames. Other configs are refused before any building."""
    if source is None:
        check_choice("config", config or "default", [c for c in CONFIGS if c not in _FRAMELESS])
    found = open_source(source, config or "default", split, episodes=episodes)
    return found, config_of_steps(found, config)


def config_of_steps(source: Source, config: str | None) -> str:
    """`config`, or else the dataset's first that has frames."""
    choices = [name for name in source.manifest["configs"] if name not in _FRAMELESS]
    if not choices:
        raise UsageError(f"{source.name} has no config that holds frames and steps.")
    check_choice("config", config or choices[0], choices)
    return config or choices[0]


def logged_lengths(source: Source, config: str, split: str) -> dict[int, int]:
    """Each game's steps by its id, for a config whose rows have no ids; empty without logs."""
    logs = games_of(config, source.logs()).get(split, []) if config in CONFIGS else []
    return {log.plan.episode_id: len(log) for log in logs}


def stored_games(source: Source, config: str) -> dict[int, StoredGame]:
    """In order of episode id. If neither rows nor logs have ids, a shard counts as one game."""
    games: dict[int, StoredGame] = {}
    for split in source.manifest["configs"][config]["splits"]:
        lengths = {}
        if "episode_id" not in source.manifest["configs"][config]["columns"]:
            lengths = logged_lengths(source, config, split)
        logged, row = np.repeat(list(lengths), list(lengths.values())), 0
        for path in map(source.path, source.file_names(config, split)):
            for group, (episode, rows) in enumerate(_row_groups(path, unknown_id=len(games))):
                episode, row = int(logged[row]) if row < len(logged) else episode, row + rows
                game = games.setdefault(episode, StoredGame(path, split))
                if game.path != path or game.groups[-1:] not in ([], [group - 1]):
                    raise DataError(
                        f"Two games have the same id, {episode}: see {game.path} and {path}."
                    )
                game.groups.append(group)
                game.rows += rows
    return dict(sorted(games.items()))


def _row_groups(path: Path, unknown_id: int) -> Iterator[tuple[int, int]]:
    try:
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                ids = [unknown_id]
                if "episode_id" in file.schema_arrow.names:
                    column = file.read_row_group(group, ["episode_id"])[0]
                    refuse_nulls("episode_id", column)
                    ids = column.unique().to_pylist()
                if len(ids) != 1:
                    raise damaged(path, "a row group holds several games")
                yield ids[0], file.metadata.row_group(group).num_rows
    except pa.ArrowException as error:
        raise damaged(path, error) from None


def _to_array(name: str, column: pa.ChunkedArray, pad_paths: bool) -> np.ndarray:
    refuse_nulls(name, column)
    if pa.types.is_struct(column.type):
        return decode_pngs([image["bytes"] or b"" for image in column.to_pylist()])
    values = to_numpy(column)
    if pa.types.is_list(column.type):  # `search_path`, cut or padded as it is in a batch.
        if not pad_paths:
            return values
        paths = np.full((len(values), SEARCH_PATH_STEPS), -1, np.int8)
        for row, path in zip(paths, values, strict=True):
            row[: len(path)] = path[:SEARCH_PATH_STEPS]
        return paths
    values = np.stack(list(values)) if pa.types.is_fixed_size_list(column.type) else values
    return only_finite(name, values)
