"""Moved."""

from typing import Any

from pong_mcts.game.play import Recorder, sample_action  # noqa: F401  # moved


def search_row(search: Any, row: int) -> Any:
    return search.visit_counts[row], search.root_values[row], search.lines[row]
