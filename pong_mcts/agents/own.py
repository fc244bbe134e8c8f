"""Moved."""

from pong_mcts.agents.policy import AnyPolicy, ObjectAgent, as_agent  # noqa: F401  # moved
