"""The `datasets` builder: game logs or a file in upstream's layout in, rows out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from pong_mcts.dataset.configs import CONFIGS, EPISODES, held_games, logs_files
from pong_mcts.dataset.game import Game
from pong_mcts.dataset.games import Games, replayed_games
from pong_mcts.dataset.schema import to_numpy
from pong_mcts.dataset.upstream import imported_configs, imported_games, open_recording
from pong_mcts.dataset.write.build import say_what_is_left_out
from pong_mcts.dataset.write.shards import (
    episodes_table,
    features_for,
    path_width_of,
    step_tables,
)
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.game.log import read_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import FORMAT_VERSIONS


@dataclass
class PongConfig(datasets.BuilderConfig):
    """The builder's options.

    Attributes:
        logs: A file of game logs; the bundled release if left out.
        expert: The weights that played them, for hidden states; the bundled ones if left out.
        episodes: Use only the config's first games.
        file: A file in upstream's layout, to read in place of logs.
    """

    version: Any = f"{FORMAT_VERSIONS['dataset']}.0.0"
    logs: str | None = None
    expert: str | None = None
    episodes: int | None = None
    file: str | None = None

    @property
    def path(self) -> Path:
        """The file that the games come from."""
        path = Path(self.file or self.logs or logs_files([self.name])[0])
        if not path.is_file():
            raise DataError(f"There is no file {path}.")
        return path

    def create_config_id(self, config_kwargs: dict[str, Any], custom_features: Any = None) -> str:
        # By content: with paths alone, new logs in an old place would be served stale rows.
        identity = {"source": sha256_file(self.path), "episodes": self.episodes or 0}
        return super().create_config_id(identity, custom_features)

    def read_games(self) -> Games:
        """The games that these options name."""
        if self.file:
            if self.logs or self.expert or self.episodes:
                raise UsageError("`file` cannot be combined with `logs`, `expert` or `episodes`.")
            games = imported_games(partial(open_recording, self.path), sha256_file(self.path))
            check_choice("config", self.name, imported_configs(games))
            return games
        logs = held_games(read_logs(self.path), [self.name])
        if self.episodes is not None:
            check_count("episodes", self.episodes, 1, len(logs))
            logs = logs[: self.episodes]
            if self.logs is None:
                say_what_is_left_out([self.name], logs)
        weights = Path(self.expert) if self.expert else None
        return replayed_games(logs, weights_file=weights)


class PongMCTS(datasets.GeneratorBasedBuilder):
    """Pong played by a search expert, replayed from game logs."""

    BUILDER_CONFIG_CLASS = PongConfig
    BUILDER_CONFIGS = [PongConfig(name=name) for name in CONFIGS]  # noqa: RUF012
    DEFAULT_CONFIG_NAME = "default"
    DEFAULT_WRITER_BATCH_SIZE = 100

    config: PongConfig

    def __init__(self, *args: Any, **options: Any) -> None:
        if len(args) < 3:  # The third is the config's name.
            name = options.get("config_name") or options.pop("name", self.DEFAULT_CONFIG_NAME)
            check_choice("config", name, CONFIGS)
            options["config_name"] = name
        super().__init__(*args, **options)

    @cached_property
    def _games(self) -> Games:
        return self.config.read_games()

    @cached_property
    def _path_width(self) -> int:
        return path_width_of(self._games)

    def _info(self) -> datasets.DatasetInfo:
        info = datasets.DatasetInfo(features=features_for(self.config.name, self._games))
        if not self.config.file:
            info.description = "Atari Pong played by an EfficientZero-style search expert."
            info.license = "apache-2.0"
        return info

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        # `datasets` shares out the items of a list among its workers: here, whole games.
        splits = self._games.splits(self.config.name).items()
        return [datasets.SplitGenerator(split, {"games": [*games]}) for split, games in splits]

    def _generate_examples(self, games: list[Game]) -> Iterator[tuple[Any, dict[str, Any]]]:
        for index, game in enumerate(games):
            for step, row in enumerate(self._rows(game)):
                yield datasets.builder.Key(index, step), row

    def _rows(self, game: Game) -> Iterator[dict[str, Any]]:
        features = self.info.features
        if self.config.name == EPISODES:
            yield from episodes_table([game], features).to_pylist()
            return
        for _, (table,) in step_tables(game, [features], self._path_width):
            columns = [  # Arrays stay in NumPy, because nested lists are far slower.
                to_numpy(column)
                if isinstance(column.type, pa.ExtensionType)
                else column.to_pylist()
                for column in table.columns
            ]
            yield from (dict(zip(features, row, strict=True)) for row in zip(*columns, strict=True))
