"""Writing Parquet shards. A shard holds whole games, and is one worker's job."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import numpy as np
import pyarrow.parquet as pq
from datasets import ClassLabel, Features, Value

from pong_mcts.dataset import schema
from pong_mcts.dataset.rows import CHUNK_ROWS, episodes_table, game_chunks, load_encoder
from pong_mcts.game.log import GameLog
from pong_mcts.nets.world_model import WorldModel

SHARD_ROWS = 8_000
EPISODES_FILE = f"{schema.EPISODES}/train-00000.parquet"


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
        searched = schema.were_searched(self.logs)
        return {config: schema.features(config, searched) for config in self.configs}

    def encoder(self, weights: Path | None) -> WorldModel | None:
        """The network in `weights`, if a config here has hidden states."""
        if weights and any("hidden_state" in features for features in self.features().values()):
            return load_encoder(weights, self.logs)
        return None


def plan_shards(logs: Sequence[GameLog], configs: Sequence[str]) -> Iterator[Shard]:
    """The shards of every config but `episodes`. `default` and `light` share their replays."""
    for family in (("default", "light"), ("mixed",), (schema.UPSTREAM,)):
        if not (wanted := tuple(config for config in family if config in configs)):
            continue
        for split, games in schema.games_of(wanted[0], logs).items():
            groups = group_games(games, len)
            yield from (Shard(wanted, split, number, g) for number, g in enumerate(groups))


def open_writer(path: Path, features: Features) -> pq.ParquetWriter:
    path.parent.mkdir(exist_ok=True)
    plain = [name for name, kind in features.items() if isinstance(kind, Value | ClassLabel)]
    return pq.ParquetWriter(
        path,
        features.arrow_schema,
        compression="zstd",
        use_dictionary=plain,
        write_statistics=plain,
        write_page_index=True,
    )


class ShardWriter:
    """Writes shards into `folder`, holding only one chunk of rows at a time."""

    def __init__(self, folder: Path, weights: Path | None) -> None:
        self._folder, self._weights = folder, weights

    def __call__(self, shard: Shard) -> tuple[Shard, np.ndarray]:
        """Write the shard's files. Returns it, with a 64-bit hash of each frame."""
        encoder, kinds = shard.encoder(self._weights), shard.features()
        hashes = bytearray()
        with ExitStack() as stack:
            writers = [
                stack.enter_context(open_writer(self._folder / shard.file(config), features))
                for config, features in kinds.items()
            ]
            for log in shard.logs:
                for chunk in game_chunks(log, encoder):
                    hashes += b"".join(hashlib.sha256(frame).digest()[:8] for frame in chunk.frames)
                    for writer, features in zip(writers, kinds.values(), strict=True):
                        writer.write_table(chunk.table(features))
        for config in kinds:  # A receipt must not reach the disk before its shard.
            with open(self._folder / shard.file(config), "r+b") as file:
                os.fsync(file.fileno())
        return shard, np.frombuffer(hashes, np.uint64)


class ShardSender:
    """A `ShardWriter` on another machine. It is given the weights' file, and sends its own back."""

    def __init__(self, weights: bytes | None) -> None:
        self._weights = weights

    def __call__(self, shard: Shard) -> tuple[Shard, np.ndarray, dict[str, bytes]]:
        with TemporaryDirectory(prefix="pong-mcts-") as scratch:
            weights = Path(scratch, "weights")
            weights.write_bytes(self._weights or b"")
            _, hashes = ShardWriter(Path(scratch), weights if self._weights else None)(shard)
            names = map(shard.file, shard.configs)
            return shard, hashes, {name: Path(scratch, name).read_bytes() for name in names}


def write_episodes(folder: Path, logs: Sequence[GameLog]) -> None:
    """Write the `episodes` config, which needs no replay."""
    features = schema.features(schema.EPISODES)
    with open_writer(folder / EPISODES_FILE, features) as writer:
        writer.write_table(episodes_table(logs, features), row_group_size=CHUNK_ROWS)
