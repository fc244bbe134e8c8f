"""A task's rows. What it withholds is never read, so no batch and no store can show it."""

from collections.abc import Sequence
from functools import partial

from pong_mcts.batching.sources import CONFIG, OpenRows, Sources, parquet_tables
from pong_mcts.batching.tables import ChosenTables, JoinedTables, LoggedGames
from pong_mcts.dataset.source import refuse_revision
from pong_mcts.dataset.task_parts import open_task_parts
from pong_mcts.dataset.tasks import find_task, refuse_config
from pong_mcts.errors import UsageError


def open_task(
    name: str,
    source: Sources,
    config: str,
    split: str,
    columns: Sequence[str],
    revision: str | None,
    episodes: Sequence[int] | None,
    workers: int | None,
) -> OpenRows:
    """The rows of the task `name`, with the extra `columns`, from the release or a copy of it."""
    task = find_task(name, columns, "The loader")
    refuse_config(None if config is CONFIG else config)
    logs = [log for games in task.logs_of(split).values() for log in games]
    ids = [log.plan.episode_id for log in logs]
    if unknown := sorted(set(episodes or ()) - set(ids)):
        raise UsageError(f"Unknown episode ids {unknown[:10]}. The task's {split} games are {ids}.")
    hidden_states = "hidden_state" in columns
    from_files = partial(_from_files, name, split, source, revision, workers, hidden_states)
    if source is not None or hidden_states:
        return from_files()
    refuse_revision(revision, "the bundled release")
    games = LoggedGames(task, logs, workers)
    return OpenRows(games, [games], from_files=from_files)


def _from_files(
    name: str,
    split: str,
    source: Sources,
    revision: str | None,
    workers: int | None,
    hidden_states: bool,
) -> OpenRows:
    parts = open_task_parts(name, split, source, revision, workers, hidden_states=hidden_states)
    tables = [ChosenTables(parquet_tables(p.source, p.config, p.split), p.lengths) for p in parts]
    return OpenRows(JoinedTables(tables, find_task(name)), [p.source for p in parts], ids_apart=0)
