"""Writing Parquet shards. A shard holds whole games, and is one worker's job."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from datasets import ClassLabel, Features, Value

from pong_mcts.dataset import schema
from pong_mcts.dataset.bundled import Players
from pong_mcts.dataset.configs import CONFIGS, EPISODES, games_of
from pong_mcts.dataset.write.rows import CHUNK_ROWS, episodes_table, game_chunks, load_encoder
from pong_mcts.game.log import GameLog

if TYPE_CHECKING:
    from pong_mcts.dataset.write.encoder import Encoder

SHARD_ROWS = 8_000
EPISODES_FILE = f"{EPISODES}/train-00000.parquet"


Game = TypeVar("Game")


def shard_file(config: str, split: str, number: int) -> str:
    return f"{config}/{split}-{number:05d}.parquet"


def group_games(games: Sequence[Game], length: Callable[[Game], int]) -> list[list[Game]]:
    """Consecutive games, up to `SHARD_ROWS` rows in a group unless one game has more."""
    groups: list[list[Game]] = [[]]
    for game in games:
        if groups[-1] and sum(map(length, groups[-1])) + length(game) > SHARD_ROWS:
            groups.append([])
        groups[-1].append(game)
    return groups


@dataclass(frozen=True)
class Shard:
    """Games to replay once, and the file that each of `configs` keeps them in."""

    configs: tuple[str, ...]
    split: str
    number: int
    logs: Sequence[GameLog]

    @property
    def rows(self) -> int:
        return sum(map(len, self.logs))

    def file(self, config: str) -> str:
        return shard_file(config, self.split, self.number)

    def features(self) -> dict[str, Features]:
        return {config: schema.features(config, self.logs) for config in self.configs}

    @property
    def columns(self) -> set[str]:
        return {name for features in self.features().values() for name in features}

    @property
    def needs_network(self) -> bool:
        return not self.columns.isdisjoint(schema.OF_NETWORKS)

    @property
    def player(self) -> str:
        return self.logs[0].agent

    def encoder(self, players: Players) -> "Encoder | None":
        """The network that played, if a config here has columns that come from it."""
        return load_encoder(players[self.player], self.logs) if self.needs_network else None


def plan_shards(logs: Sequence[GameLog], configs: Sequence[str]) -> Iterator[Shard]:
    """The shards of every config but `episodes`. Configs of the same games share replays."""
    families: dict[object, tuple[str, ...]] = {}
    for name, config in CONFIGS.items():
        if name in configs and config.games:
            key = config.games, config.first
            families[key] = (*families.get(key, ()), name)
    for wanted in families.values():
        for split, games in games_of(wanted[0], logs).items():
            groups = group_games(games, len)
            yield from (Shard(wanted, split, number, g) for number, g in enumerate(groups))


def open_writer(path: Path | pa.NativeFile, features: Features) -> pq.ParquetWriter:
    if isinstance(path, Path):
        path.parent.mkdir(exist_ok=True)
    plain = [name for name, kind in features.items() if isinstance(kind, Value | ClassLabel)]
    # `datasets` 3 does not know `List`, and later versions read `Sequence` as it.
    described = features.arrow_schema.metadata[b"huggingface"]
    old_spelling = {b"huggingface": described.replace(b'"_type": "List"', b'"_type": "Sequence"')}
    return pq.ParquetWriter(
        path,
        features.arrow_schema.with_metadata(old_spelling),
        compression="zstd",
        use_dictionary=plain,
        write_statistics=plain,
        write_page_index=True,
    )


def _write_shard(
    shard: Shard, encoder: "Encoder | None", sinks: Sequence[Path | pa.NativeFile]
) -> np.ndarray:
    """Into a sink for each config, a chunk of rows at a time. Returns each frame's 64-bit hash."""
    kinds, hashes = list(shard.features().values()), bytearray()
    with ExitStack() as stack:
        writers = [stack.enter_context(writer) for writer in map(open_writer, sinks, kinds)]
        for log in shard.logs:
            for chunk in game_chunks(log, encoder, shard.columns):
                hashes += b"".join(map(xxhash.xxh3_64_digest, chunk.frames))
                for writer, features in zip(writers, kinds, strict=True):
                    writer.write_table(chunk.table(features))
    return np.frombuffer(hashes, np.uint64)


class ShardWriter:
    """Writes shards into `folder`."""

    def __init__(self, folder: Path, players: Players) -> None:
        self._folder, self._players = folder, players

    def __call__(self, shard: Shard) -> tuple[Shard, np.ndarray]:
        """Write the shard's files. Returns it, with its frames' hashes."""
        paths = [self._folder / shard.file(config) for config in shard.configs]
        hashes = _write_shard(shard, shard.encoder(self._players), paths)
        for path in paths:  # A receipt must not reach the disk before its shard.
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        return shard, hashes


class ShardSender:
    """A `ShardWriter` for another machine: it touches no disk, and also returns the files."""

    def __init__(self, encoders: dict[str, "Encoder | None"]) -> None:
        self._encoders = encoders

    def __call__(self, shard: Shard) -> tuple[Shard, np.ndarray, dict[str, bytes]]:
        sinks = {shard.file(config): pa.BufferOutputStream() for config in shard.configs}
        encoder = self._encoders[shard.player] if shard.needs_network else None
        hashes = _write_shard(shard, encoder, list(sinks.values()))
        return shard, hashes, {name: sink.getvalue().to_pybytes() for name, sink in sinks.items()}


def write_episodes(folder: Path, logs: Sequence[GameLog]) -> None:
    """Write the `episodes` config, which needs no replay."""
    features = schema.features(EPISODES)
    with open_writer(folder / EPISODES_FILE, features) as writer:
        writer.write_table(episodes_table(logs, features), row_group_size=CHUNK_ROWS)
