"""Moved."""

from pong_mcts.kernels.compiled import compiled  # noqa: F401  # moved
