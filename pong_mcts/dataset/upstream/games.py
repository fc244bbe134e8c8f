"""A recording as the dataset's configs, splits and rows. What it cannot know has no column."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from datasets import Features

from pong_mcts.dataset import schema
from pong_mcts.dataset.configs import EPISODES, split_of
from pong_mcts.dataset.upstream.recording import Recording
from pong_mcts.dataset.write.rows import CHUNK_ROWS, Chunk
from pong_mcts.game.points import FoundGame as Game
from pong_mcts.game.points import UnreadableError, find_games
from pong_mcts.runtime.progress import progress_bar, say

_FROM_SCOREBOARD = ("reward", "terminated", "truncated", "episode_id", "step")
_OF_EPISODES = ("episode_id", "config", "split", "length", "return")


class RecordedGames:
    """A recording's games, found in a pass that also checks every value.

    Attributes:
        games: In the file's order, which gives their ids. If the scoreboard cannot be read, one
            stretch of all rows.
        features: Of each config that can be made.
    """

    def __init__(self, recording: Recording) -> None:
        names = list(recording.columns)
        if recording.is_bgr:
            say("The court is blue, so these frames are BGR. Importing them as RGB.")
        with progress_bar("Checking", recording.rows * len(names), "value") as bar:

            def slices(name: str) -> Iterator[np.ndarray]:
                for values in recording.slices(name):
                    bar.update(len(values))
                    yield values

            for name in names[1:]:
                sum(map(len, slices(name)))
            try:
                self.games, self.has_games = find_games(slices("observation")), True
            except UnreadableError as error:
                self.games, self.has_games = [Game(0, recording.rows)], False
                say(f"The scoreboard cannot be read: {error}. Importing without rewards or games.")

        known = [*names, *(_FROM_SCOREBOARD if self.has_games else ())]
        self.features = {config: schema.only(config, known) for config in ("default", "light")}
        if self.has_games:
            self.features[EPISODES] = schema.only(EPISODES, _OF_EPISODES)

    def splits(self) -> dict[str, list[int]]:
        """The ids of each split's games."""
        found: dict[str, list[int]] = {}
        for index in range(len(self.games)):
            found.setdefault(split_of(index), []).append(index)
        return found

    def episodes(self) -> pa.Table:
        rows = [
            {"episode_id": index, "config": "default", "split": split_of(index)}
            | {"length": len(game), "return": sum(game.points.values())}
            for index, game in enumerate(self.games)
        ]
        features: Features = self.features[EPISODES]
        return pa.Table.from_pylist(rows, features.arrow_schema)

    def chunks(self, recording: Recording, index: int) -> Iterator[Chunk]:
        game = self.games[index]
        for first in range(game.first, game.end, CHUNK_ROWS):
            end = min(first + CHUNK_ROWS, game.end)
            stored = {name: recording.read(name, first, end) for name in recording.columns}
            rows = np.arange(first, end)
            columns = {
                "action": stored["action"],
                "reward": [float(game.points.get(row, 0)) for row in rows.tolist()],
                "terminated": (rows == game.end - 1) & game.terminated,
                "truncated": (rows == game.end - 1) & (not game.terminated),
                "episode_id": np.full(len(rows), index),
                "step": rows - game.first,
            }
            arrays = {name: pa.array(values) for name, values in columns.items()}
            yield Chunk(stored["observation"], stored.get("hidden_state"), arrays)
