"""Moved."""

from pong_mcts.agents.own import ModuleAgent  # noqa: F401  # moved
