"""A summary of each task. The tasks are defined in `dataset`, where the loaders can read them."""

from statistics import fmean
from typing import Any

from pong_mcts.dataset.tasks import TASKS


def describe_tasks() -> dict[str, dict[str, Any]]:
    """Read the bundled game logs, without building any data."""
    described = {}
    for name, task in TASKS.items():
        logs = [log for part in task.logs.values() for log in part]
        described[name] = {
            "asks": task.asks,
            "games": len(logs),
            "steps": sum(map(len, logs)),
            "mean_return": fmean(log.score for log in logs),
            "best_return": max(log.score for log in logs),
            "columns": list(task.columns),
            "hash": task.hash,
        }
    return described
