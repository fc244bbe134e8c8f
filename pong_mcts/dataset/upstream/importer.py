"""`import`: the games in a file of upstream's layout. What the file cannot tell has no column."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pong_mcts.dataset.configs import EPISODES, split_of
from pong_mcts.dataset.game import Chunk, Game, digest
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.source import Manifest
from pong_mcts.dataset.upstream.recording import Recording, open_recording
from pong_mcts.dataset.write.build import fill
from pong_mcts.dataset.write.draft import open_draft
from pong_mcts.game.points import FoundGame, UnreadableError, find_games
from pong_mcts.runtime.files import StrPath, sha256_file
from pong_mcts.runtime.hub import could_be_hub_id, download
from pong_mcts.runtime.progress import progress_bar, say

HUB_FILE = "pong-v4-expert.safetensors"
_SUFFIXES = ".npz", ".safetensors"
_FROM_SCOREBOARD = ("reward", "terminated", "truncated", "episode_id", "step")
_SLICE_ROWS = 256

Opener = Callable[[], AbstractContextManager[Recording]]


def import_file(file: StrPath, out: StrPath) -> Manifest:
    """Convert a file in OpenDILab's layout into a dataset, in the new or empty folder `out`.

    Args:
        file: A safetensors or `.npz` file, or the id of a Hub dataset that has such a file.
    """
    path, out = Path(file).expanduser(), Path(out).expanduser()
    settings = {"command": "import", "file": str(path.absolute())}
    with open_draft(out, settings, resumable=False) as draft:
        if manifest := draft.sealed():
            return draft.deliver(manifest)
        if not path.exists() and could_be_hub_id(file) and path.suffix not in _SUFFIXES:
            path = download(str(file), HUB_FILE)
        with open_recording(path) as recording:  # It stays open, because a zip seeks slowly.
            sha256 = sha256_file(path)
            games = imported_games(lambda: nullcontext(recording), sha256)
            manifest = fill(draft, games, imported_configs(games), 1, imported_sha256=sha256)
        return draft.deliver(manifest)


@dataclass(frozen=True, eq=False, kw_only=True)
class ImportedGame(Game):
    """A stretch of a file's rows, with the points that were read from its scoreboard."""

    found: FoundGame
    open_file: Opener
    file_sha256: str

    @property
    def score(self) -> float:
        return sum(self.found.points.values()) if "reward" in self.columns else math.nan

    def _content(self) -> str:
        return digest(self.file_sha256, self.found)

    def _chunks(self, columns: Sequence[str], size: int) -> Iterator[Chunk]:
        found = self.found
        with self.open_file() as recording:
            stored = [name for name in recording.columns if name in columns]
            for first in range(found.first, found.end, size):
                rows = range(first, min(first + size, found.end))
                is_last = np.array(rows) == found.end - 1
                yield {name: recording.read(name, first, rows.stop) for name in stored} | {
                    "reward": np.array([found.points.get(row, 0) for row in rows], np.float32),
                    "terminated": is_last & found.terminated,
                    "truncated": is_last & (not found.terminated),
                }


def imported_games(open_file: Opener, sha256: str) -> Games:
    """A file's games, found in a pass that also checks every value. Their order gives their ids.

    If the scoreboard cannot be read, all rows count as one game, which has no rewards.
    """
    with open_file() as recording:
        columns, rows = list(recording.columns), recording.rows
        if recording.is_bgr:
            say("The court is blue, so these frames are BGR. Importing them as RGB.")
        with progress_bar("Checking", rows * len(columns), "value") as bar:

            def slices(name: str) -> Iterator[np.ndarray]:
                for first in range(0, rows, _SLICE_ROWS):
                    yield (values := recording.read(name, first, min(first + _SLICE_ROWS, rows)))
                    bar.update(len(values))

            for name in columns[1:]:
                sum(map(len, slices(name)))
            try:
                stretches = find_games(slices("observation"))
                columns += _FROM_SCOREBOARD
            except UnreadableError as error:
                stretches = [FoundGame(0, rows)]
                say(f"The scoreboard cannot be read: {error}. Importing without rewards or games.")
    return Games(
        ImportedGame(
            id=index,
            split=split_of(index),
            length=len(found),
            columns=tuple(columns),
            config="default",
            found=found,
            open_file=open_file,
            file_sha256=sha256,
        )
        for index, found in enumerate(stretches)
    )


def imported_configs(games: Games) -> tuple[str, ...]:
    """The configs that imported games can be written as."""
    return ("default", "light", EPISODES) if "reward" in games.columns else ("default", "light")
