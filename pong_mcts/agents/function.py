"""Moved."""

from pong_mcts.agents.own import FunctionAgent


def keeps_state(policy: object) -> bool:
    """Replaced by `Agent.observes`."""
    return FunctionAgent(policy, None, False).observes  # type: ignore
