"""Moved."""

from pong_mcts.agents.expert import ModelRollout  # noqa: F401  # moved
