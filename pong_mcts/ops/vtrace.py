"""Moved."""

from pong_mcts.ops.returns import vtrace  # noqa: F401  # moved
