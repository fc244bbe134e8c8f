"""A task's rows. What it withholds is never read, so no batch and no store can show it."""

import os
from collections.abc import Sequence

from pong_mcts.batching.sources import CONFIG, SPLIT, OpenRows, Sources, parquet_tables
from pong_mcts.batching.tables import ChosenTables, JoinedTables
from pong_mcts.dataset.configs import games_of, without_hidden_states
from pong_mcts.dataset.source import Source, open_source
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import GameLog


def open_task(
    name: str,
    source: Sources,
    config: str,
    split: str,
    columns: Sequence[str],
    revision: str | None,
) -> OpenRows:
    """The rows of the task `name`, with the further `columns`, from the release or a copy of it."""
    task = find_task(name, columns, "The loader")
    if config is not CONFIG or split != SPLIT:
        raise UsageError("A task names its own games. Leave out `config` and `split`.")
    if not (source is None or isinstance(source, str | os.PathLike)):
        raise UsageError(
            "A task's games are checked against their logs, so its source must be one dataset "
            "folder or Hub id, or else left out."
        )
    parts, origins = [], list[Source | None]()
    for whole, logs in task.logs.items():
        choices = [whole] if "hidden_state" in columns else [without_hidden_states(whole), whole]
        lengths = {log.plan.episode_id: len(log) for log in logs}
        found = open_source(source, choices[0], "train", revision, list(lengths))
        config = next((c for c in choices if c in found.manifest["configs"]), "")
        if not config or not _holds(found, config, logs):
            raise DataError(
                f"{found.name} does not hold the games of the task {name}: {len(logs)} "
                f"of the release's `{choices[0]}`. Leave out the source, or use "
                "a folder from `pong-mcts build --config all`."
            )
        parts.append(ChosenTables(parquet_tables(found, config, "train"), lengths))
        origins.append(found)
    return OpenRows(JoinedTables(parts, task), origins, ids_apart=0)


def _holds(source: Source, config: str, logs: Sequence[GameLog]) -> bool:
    there = games_of(config, source.logs()).get("train", [])
    known = {(log.plan.episode_id, log.checksum) for log in there}
    return all((log.plan.episode_id, log.checksum) in known for log in logs)
