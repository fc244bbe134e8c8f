"""Moved."""

from typing import Any


def search_row(search: Any, row: int) -> Any:
    return search.visit_counts[row], search.root_values[row], search.lines[row]
