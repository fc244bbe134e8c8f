"""From games to Parquet shards. A shard holds whole games, and is one worker's job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from datasets import ClassLabel, Features, Value

from pong_mcts.dataset.configs import CONFIGS, EPISODES
from pong_mcts.dataset.game import CHUNK_ROWS, Game, ReplayedGame
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.schema import OF_NETWORKS, path_width, to_arrow
from pong_mcts.errors import DataError
from pong_mcts.spec import FORMAT_VERSIONS

SHARD_ROWS = 8_000
EPISODES_FILE = f"{EPISODES}/train-00000.parquet"


def features_for(config: str, games: Games) -> Features:
    """Those of a config's columns that all of its games can give, with their types."""
    if config == EPISODES:
        return CONFIGS[config].features(_episode_row(games[0]))
    held = Games(chain.from_iterable(games.splits(config).values()))
    if len({log.search is None for log in held.logs}) > 1:
        raise DataError("The logs mix games with and without search. Build them apart.")
    return CONFIGS[config].features(held.columns)


def episodes_table(games: Sequence[Game], features: Features) -> pa.Table:
    """The rows of the `episodes` config, which need no replay."""
    return pa.Table.from_pylist(list(map(_episode_row, games)), features.arrow_schema)


def _episode_row(game: Game) -> dict[str, Any]:
    row: dict[str, Any] = {"episode_id": game.id, "config": game.config, "split": game.split}
    row |= {"length": game.length, "return": game.score}
    if (log := game.log) is not None:
        row |= vars(log.plan) | vars(log.plan.start) | {"checksum": log.checksum}
        row["final_frame"] = {"bytes": log.final_frame, "path": None}
    return row


def path_width_of(games: Games) -> int:
    """The length of every search path in a dataset of `games`."""
    lengths = (int(log.search.path_lengths.max()) for log in games.logs if log.search)
    return path_width(max(lengths, default=0))


def step_tables(
    game: Game, kinds: Sequence[Features], width: int | None
) -> Iterator[tuple[np.ndarray, list[pa.Table]]]:
    """For each chunk of a game: its frames, and its rows as a table of each of `kinds`.

    Args:
        kinds: They agree on the type of each column that they share.
        width: From `path_width_of`.
    """
    schemas = [features.arrow_schema for features in kinds]
    fields = {field.name: field for schema in schemas for field in schema}
    for chunk in game.chunks({"observation": None} | fields):
        arrays = {name: to_arrow(chunk[name], field, width) for name, field in fields.items()}
        tables = [pa.table([arrays[name] for name in s.names], schema=s) for s in schemas]
        yield chunk["observation"], tables


@dataclass(frozen=True)
class Shard:
    """Games to read once, and the features of each config that keeps them in a file."""

    features: dict[str, Features]
    split: str
    number: int
    games: Sequence[Game]
    path_width: int | None

    @property
    def name(self) -> str:
        """It has the width, so that a job never goes on from shards of another format."""
        return f"{self.path_width}-{next(iter(self.features))}-{self.split}-{self.number}"

    @property
    def rows(self) -> int:
        return sum(game.length for game in self.games)

    @property
    def files(self) -> dict[str, str]:
        """By config."""
        return {c: f"{c}/{self.split}-{self.number:05d}.parquet" for c in self.features}

    def with_networks(self) -> "Shard":
        """The same, carrying any network that it needs, for a machine without the weights."""
        if not any(name in kind for kind in self.features.values() for name in OF_NETWORKS):
            return self
        games = [
            replace(game, model=game.load_model()) if isinstance(game, ReplayedGame) else game
            for game in self.games
        ]
        return replace(self, games=games)


def plan_shards(
    games: Games, configs: Sequence[str], version: int = FORMAT_VERSIONS["dataset"]
) -> Iterator[Shard]:
    """The shards of every config but `episodes`. Configs of the same games share them."""
    families: dict[object, dict[str, Features]] = {}
    for name, config in CONFIGS.items():
        if name in configs and config.games:
            families.setdefault((config.games, config.first), {})[name] = features_for(name, games)
    width = None if version == 1 else path_width_of(games)  # Format 1 did not pad its paths.
    for features in families.values():
        for split, held in games.splits(next(iter(features))).items():
            for number, group in enumerate(_groups(held)):
                yield Shard(features, split, number, group, width)


def _groups(games: Sequence[Game]) -> list[list[Game]]:
    """Consecutive games, up to `SHARD_ROWS` rows in a group unless one game has more."""
    groups: list[list[Game]] = [[]]
    for game in games:
        if groups[-1] and sum(each.length for each in groups[-1]) + game.length > SHARD_ROWS:
            groups.append([])
        groups[-1].append(game)
    return groups


def write_shard(folder: Path | None, shard: Shard) -> tuple[str, bytes, dict[str, bytes]]:
    """Write a shard's files into `folder`; with `None`, touch no disk.

    Returns the shard's name, a 64-bit hash of each frame, and any files that are left to write.
    """
    names, kinds = list(shard.files.values()), list(shard.features.values())
    sinks: list[Any] = [folder / name if folder else pa.BufferOutputStream() for name in names]
    hashes = bytearray()
    with ExitStack() as stack:
        writers = [stack.enter_context(writer) for writer in map(_open_writer, sinks, kinds)]
        for game in shard.games:
            for frames, tables in step_tables(game, kinds, shard.path_width):
                hashes += b"".join(map(xxhash.xxh3_64_digest, frames))
                for writer, table in zip(writers, tables, strict=True):
                    writer.write_table(table)
    if folder is None:
        files = {
            name: sink.getvalue().to_pybytes() for name, sink in zip(names, sinks, strict=True)
        }
        return shard.name, bytes(hashes), files
    for path in sinks:  # A receipt must not reach the disk before its shard.
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
    return shard.name, bytes(hashes), {}


def write_episodes(folder: Path, games: Games) -> None:
    features = features_for(EPISODES, games)
    with _open_writer(folder / EPISODES_FILE, features) as writer:
        writer.write_table(episodes_table(games, features), row_group_size=CHUNK_ROWS)


def _open_writer(sink: Path | pa.NativeFile, features: Features) -> pq.ParquetWriter:
    if isinstance(sink, Path):
        sink.parent.mkdir(exist_ok=True)
    plain = [name for name, kind in features.items() if isinstance(kind, Value | ClassLabel)]
    # `datasets` 3 does not know `List`, and later versions read `Sequence` as it.
    described = features.arrow_schema.metadata[b"huggingface"]
    old_spelling = {b"huggingface": described.replace(b'"_type": "List"', b'"_type": "Sequence"')}
    return pq.ParquetWriter(
        sink,
        features.arrow_schema.with_metadata(old_spelling),
        compression="zstd",
        use_dictionary=plain,
        write_statistics=plain,
        write_page_index=True,
    )
