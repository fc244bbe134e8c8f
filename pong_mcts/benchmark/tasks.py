"""What each task holds. The table itself is in `dataset`, where the loaders can read it."""

from statistics import fmean
from typing import Any

from pong_mcts.dataset.tasks import TASKS


def describe_tasks() -> dict[str, dict[str, Any]]:
    """From the bundled logs, so nothing is built."""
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
