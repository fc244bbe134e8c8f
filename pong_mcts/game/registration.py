"""Moved."""

from pong_mcts.game.protocols import register_environments  # noqa: F401  # moved
