"""Finding the game logs behind a dataset's rows, without building or reading the rows."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from pong_mcts.dataset.bundled import bundled_games
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import LOGS_FILE, is_imported
from pong_mcts.dataset.source import Source, find_source
from pong_mcts.errors import DataError, UsageError, check_count
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.files import StrPath

Integers: TypeAlias = int | Sequence[int] | np.ndarray


class Row(NamedTuple):
    """One step of a logged game."""

    log: GameLog
    step: int


def check_replayable(source: Source) -> None:
    if is_imported(source.manifest):
        raise DataError(
            f"{source.name} is imported data, which has no game logs and so cannot be replayed. "
            "Use a dataset from `pong-mcts build` or `collect`."
        )


class LoggedGames:
    """The logs of a dataset folder or a Hub id, or those of the bundled release for `None`.

    Attributes:
        source: The dataset that was found; `None` for the bundled release.
    """

    def __init__(self, source: StrPath | None) -> None:
        self.source = None if source is None else find_source(source)
        if self.source is None:
            self._name, logs = "The bundled release", bundled_games(list(CONFIGS))
        else:
            check_replayable(self.source)
            self._name, logs = self.source.name, self.source.logs()
        self._logs = {log.plan.episode_id: log for log in logs}

    def row(self, episode_id: int, step: int) -> Row:
        """Refuses a row that does not exist."""
        check_count("episode_id", episode_id, 0)
        if (log := self._logs.get(episode_id)) is None:
            raise UsageError(
                f"{self._name} has no logged game {episode_id}. "
                f"Its episode ids are {_as_ranges(sorted(self._logs))}."
            )
        check_count(f"A step of game {episode_id}", step, 0, len(log) - 1)
        return Row(log, step)

    def rows(self, episode_id: Integers, step: Integers) -> tuple[list[Row], tuple[int, ...]]:
        """The rows of ids and steps that broadcast together, flattened, and their shape."""
        try:
            ids, steps = np.broadcast_arrays(episode_id, step)
        except ValueError:
            raise UsageError(
                "episode_id and step must be numbers, or lists of one length."
            ) from None
        if ids.size and {ids.dtype.kind, steps.dtype.kind} - {"i", "u"}:
            raise UsageError(
                "episode_id and step must be whole numbers or lists of them, "
                f"got {episode_id!r:.60} and {step!r:.60}."
            )
        return list(map(self.row, ids.ravel().tolist(), steps.ravel().tolist())), ids.shape


def _as_ranges(ids: list[int]) -> str:
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if ids else []
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:10]) + (" and more" if len(texts) > 10 else "") or "none"


def find_row(source: StrPath | None, episode_id: int, step: int) -> Row:
    """For repeated calls: a folder's logs are read again only if they change, a Hub id's never."""
    if source is not None and not isinstance(source, str | os.PathLike):
        return LoggedGames(source).row(episode_id, step)  # It refuses such a source.
    source = Path(source) if isinstance(source, os.PathLike) else source  # A Path is hashable.
    version = None
    if source is not None and (file := Path(source).expanduser() / LOGS_FILE).is_file():
        stat = file.stat()
        version = file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns
    return _cached_games(source, version).row(episode_id, step)


@lru_cache(maxsize=8)
def _cached_games(source: str | Path | None, version: object) -> LoggedGames:
    return LoggedGames(source)
