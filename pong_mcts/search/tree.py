"""Moved."""

from pong_mcts.search.mcts import (  # noqa: F401  # moved
    Tree,
    edges,
    root_action_values,  # moved
    root_visits,
)
