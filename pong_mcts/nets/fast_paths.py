"""Moved."""

from pong_mcts.kernels.fast_paths import layer_types  # noqa: F401  # moved
