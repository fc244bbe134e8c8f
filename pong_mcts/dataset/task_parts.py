"""Finding a task's games in a dataset's files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from pong_mcts.dataset.configs import games_of, without_hidden_states
from pong_mcts.dataset.source import Source, open_source
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import GameLog


@dataclass(frozen=True)
class TaskPart:
    """Those of a task's games that lie in one split of one config, perhaps among others."""

    source: Source
    config: str
    logs: Sequence[GameLog]

    @property
    def split(self) -> str:
        return self.logs[0].plan.split

    @property
    def lengths(self) -> dict[int, int]:
        """Each game's steps, by its episode id."""
        return {log.plan.episode_id: len(log) for log in self.logs}

    @property
    def columns(self) -> list[str]:
        return list(self.source.manifest["configs"][self.config]["columns"])


def open_task_parts(
    name: str,
    split: str,
    source: object,
    revision: str | None = None,
    workers: int | None = None,
    *,
    hidden_states: bool,
) -> list[TaskPart]:
    """The games of one split of the task `name`, checked against their logs.

    Args:
        source: A folder or a Hub id. If it is `None`, these games are built into the cache, once.
        hidden_states: Whether to prefer the config that has them to the one that does not.
    """
    games = find_task(name).logs_of(split)
    if not (source is None or isinstance(source, str | os.PathLike)):
        raise UsageError(
            "A task's games are checked against their logs, so its source must be one dataset "
            "folder or Hub id, or else left out."
        )
    parts = []
    for whole, logs in games.items():
        choices = [whole, without_hidden_states(whole)][:: 1 if hidden_states else -1]
        ids = [log.plan.episode_id for log in logs]
        found = open_source(source, choices[0], logs[0].plan.split, revision, ids, workers)
        config = next((c for c in choices if c in found.manifest["configs"]), "")
        if not config or not _holds(found, config, logs):
            raise DataError(
                f"{found.name} does not hold the games of the task {name}: {len(logs)} {split} "
                f"game(s) of the release's `{choices[0]}`. Leave out the source, or use "
                "a folder from `pong-mcts build --config all`."
            )
        parts.append(TaskPart(found, config, logs))
    return parts


def open_whole_task(
    name: str, split: str, source: object, revision: str | None = None, workers: int | None = None
) -> tuple[list[TaskPart], list[str]]:
    """As `open_task_parts`, with every column of the task that `source` has; and their names."""
    offered = find_task(name).columns
    hidden_states = "hidden_state" in offered
    parts = open_task_parts(name, split, source, revision, workers, hidden_states=hidden_states)
    return parts, [column for column in offered if all(column in p.columns for p in parts)]


def _holds(source: Source, config: str, logs: Sequence[GameLog]) -> bool:
    there = games_of(config, source.logs()).get(logs[0].plan.split, [])
    known = {(log.plan.episode_id, log.checksum) for log in there}
    return all((log.plan.episode_id, log.checksum) in known for log in logs)
