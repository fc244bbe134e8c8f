"""Moved."""

from pong_mcts.agents.own import FunctionAgent  # noqa: F401  # moved
