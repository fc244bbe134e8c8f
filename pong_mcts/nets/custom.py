"""Moved."""

from pong_mcts.nets.policy import (
    CustomPolicy,  # noqa: F401  # moved
    new_policy,  # noqa: F401  # moved
    outputs_of,  # noqa: F401  # moved
    trial_outputs,  # noqa: F401  # moved
)
