"""Moved."""

from pong_mcts.runtime.torch_state import (
    keeping_random_state,  # noqa: F401  # moved
    seed_everything,  # noqa: F401  # moved
    seeded,  # noqa: F401  # moved
)
