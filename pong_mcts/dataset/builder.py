"""The `datasets` builder: game logs or a file in upstream's layout in, rows out."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets

from pong_mcts.dataset import schema
from pong_mcts.dataset.bundled import bundled_players, held_games, logs_files, say_what_is_left_out
from pong_mcts.dataset.configs import CONFIGS, EPISODES, games_of
from pong_mcts.dataset.upstream.games import RecordedGames
from pong_mcts.dataset.upstream.recording import open_recording
from pong_mcts.dataset.write.rows import episodes_table, game_chunks, load_encoder
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import EXPERT_WEIGHTS, FORMAT_VERSIONS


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
    def logs_path(self) -> Path:
        return Path(self.logs or logs_files([self.name])[0])

    def create_config_id(self, config_kwargs: dict[str, Any], custom_features: Any = None) -> str:
        # By content: with paths alone, new logs in an old place would be served stale rows.
        path = Path(self.file or self.logs_path)
        if not path.is_file():
            raise DataError(f"There is no file {path}.")
        identity = {"source": sha256_file(path), "episodes": self.episodes or 0}
        return super().create_config_id(identity, custom_features)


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
    def _logs(self) -> list[GameLog]:
        config = self.config
        logs = held_games(read_logs(config.logs_path), [config.name])
        if config.episodes is not None:
            check_count("episodes", config.episodes, 1, len(logs))
            if config.logs is None:
                say_what_is_left_out([config.name], logs[: config.episodes])
        return logs[: config.episodes]

    @cached_property
    def _recorded(self) -> RecordedGames:
        if self.config.logs or self.config.expert or self.config.episodes:
            raise UsageError("`file` cannot be combined with `logs`, `expert` or `episodes`.")
        with open_recording(Path(str(self.config.file))) as recording:
            recorded = RecordedGames(recording)
        check_choice("config", self.config.name, recorded.features)
        return recorded

    def _info(self) -> datasets.DatasetInfo:
        if self.config.file:
            return datasets.DatasetInfo(features=self._recorded.features[self.config.name])
        return datasets.DatasetInfo(
            description="Atari Pong played by an EfficientZero-style search expert.",
            features=schema.features(self.config.name, self._logs),
            license="apache-2.0",
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        # `datasets` shares out the items of a list among its workers: here, whole games.
        splits: dict[str, list[Any]]
        if not self.config.file:
            splits = games_of(self.config.name, self._logs)
        elif self.config.name == EPISODES:
            splits = {"train": list(range(len(self._recorded.games)))}
        else:
            splits = self._recorded.splits()
        return [datasets.SplitGenerator(split, {"games": games}) for split, games in splits.items()]

    def _generate_examples(self, games: list[Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        rows_of = self._imported_rows if self.config.file else self._replayed_rows
        for index, game in enumerate(games):
            for step, row in enumerate(rows_of(game)):
                yield datasets.builder.Key(index, step), row

    def _replayed_rows(self, log: GameLog) -> Iterator[dict[str, Any]]:
        features, encoder = self.info.features, None
        if self.config.name == EPISODES:
            yield from episodes_table([log], features).to_pylist()
            return
        if any(name in features for name in schema.OF_NETWORKS):
            ours = bundled_players().get(log.agent, EXPERT_WEIGHTS)
            encoder = load_encoder(Path(self.config.expert or ours), [log])
        for chunk in game_chunks(log, encoder, features):
            yield from chunk.rows(features)

    def _imported_rows(self, index: int) -> Iterator[dict[str, Any]]:
        if self.config.name == EPISODES:
            yield from self._recorded.episodes().slice(index, 1).to_pylist()
            return
        with open_recording(Path(str(self.config.file))) as recording:
            for chunk in self._recorded.chunks(recording, index):
                yield from chunk.rows(self.info.features)
