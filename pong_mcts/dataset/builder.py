"""The `datasets` builder: game logs in, rows out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets

from pong_mcts.dataset import schema
from pong_mcts.dataset.rows import episodes_table, game_chunks, load_encoder
from pong_mcts.errors import DataError, check_choice, check_count
from pong_mcts.files import sha256_file
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.spec import EXPERT_WEIGHTS, FORMAT_VERSIONS, RELEASE_LOGS


@dataclass
class PongConfig(datasets.BuilderConfig):
    """
    Attributes:
        logs: A file of game logs; the bundled release if left out.
        expert: The weights that played them, for hidden states; the bundled ones if left out.
        episodes: Use only the config's first games.
    """

    version: Any = f"{FORMAT_VERSIONS['dataset']}.0.0"
    logs: str | None = None
    expert: str | None = None
    episodes: int | None = None

    @property
    def logs_path(self) -> Path:
        return Path(self.logs or RELEASE_LOGS)

    def create_config_id(self, config_kwargs: dict[str, Any], custom_features: Any = None) -> str:
        # By content: with paths alone, new logs in an old place would be served stale rows.
        if not self.logs_path.is_file():
            raise DataError(f"There are no game logs at {self.logs_path}.")
        identity = {"logs": sha256_file(self.logs_path), "episodes": self.episodes or 0}
        return super().create_config_id(identity, custom_features)


def first_games(logs: list[GameLog], configs: tuple[str, ...], count: int | None) -> list[GameLog]:
    """The first `count` games that any of `configs` holds, or all of them."""
    held = {
        id(log) for c in configs for games in schema.games_of(c, logs).values() for log in games
    }
    logs = [log for log in logs if id(log) in held]
    if not logs:
        raise DataError(f"The logs hold no games for the config {' or '.join(configs)}.")
    if count is not None:
        check_count("episodes", count, 1, len(logs))
    return logs[:count]


class PongMCTS(datasets.GeneratorBasedBuilder):
    """Pong played by a search expert, replayed from game logs."""

    BUILDER_CONFIG_CLASS = PongConfig
    BUILDER_CONFIGS = [PongConfig(name=name) for name in schema.CONFIGS]  # noqa: RUF012
    DEFAULT_CONFIG_NAME = "default"
    DEFAULT_WRITER_BATCH_SIZE = 100

    config: PongConfig

    def _create_builder_config(self, config_name: str | None = None, **kwargs: Any) -> Any:
        name = config_name or kwargs.pop("name", None) or self.DEFAULT_CONFIG_NAME
        check_choice("config", name, schema.CONFIGS)
        return super()._create_builder_config(name, **kwargs)

    @cached_property
    def _logs(self) -> list[GameLog]:
        config = self.config
        return first_games(read_logs(config.logs_path), (config.name,), config.episodes)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            description="Atari Pong played by an EfficientZero-style search expert.",
            features=schema.features(self.config.name, schema.were_searched(self._logs)),
            license="apache-2.0",
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        # `datasets` shares out the items of a list among its workers: here, whole games.
        return [
            datasets.SplitGenerator(split, {"logs": logs})
            for split, logs in schema.games_of(self.config.name, self._logs).items()
        ]

    def _generate_examples(self, logs: list[GameLog]) -> Iterator[tuple[Any, dict[str, Any]]]:
        features, encoder = self.info.features, None
        if "hidden_state" in features:
            encoder = load_encoder(Path(self.config.expert or EXPERT_WEIGHTS), logs)
        for index, log in enumerate(logs):
            if self.config.name == schema.EPISODES:
                rows = iter(episodes_table([log], features).to_pylist())
            else:
                rows = (row for chunk in game_chunks(log, encoder) for row in chunk.rows(features))
            for step, row in enumerate(rows):
                yield datasets.builder.Key(index, step), row
