"""Moved."""

from pong_mcts.run.load import evaluate  # noqa: F401  # moved
