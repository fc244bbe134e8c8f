"""Moved."""

from pong_mcts.nets.policy import ActorCritic  # noqa: F401  # moved
