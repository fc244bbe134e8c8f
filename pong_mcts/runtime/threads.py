"""Moved."""

from pong_mcts.runtime.torch_state import (
    at_most_threads,  # noqa: F401  # moved
    threads_for,  # noqa: F401  # moved
)
