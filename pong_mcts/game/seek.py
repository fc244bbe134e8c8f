"""Moved."""

from pong_mcts.game.replay import Trajectory  # noqa: F401  # moved
