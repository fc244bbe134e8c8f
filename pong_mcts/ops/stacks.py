"""Frame stacks: each step's last frames, oldest first. A game's first frame repeats before it."""

import numpy as np

from pong_mcts.spec import FRAME_STACK


def stack_rows(rows: np.ndarray, steps: np.ndarray, size: int = FRAME_STACK) -> np.ndarray:
    """`[..., size]`: the rows that make up the stack at each of `rows`, to index frames with.

    Args:
        rows: `[...]`, indices into frames that are stored in the order of play.
        steps: `[...]`, each row's step in its game.
    """
    return rows[..., None] - np.minimum(np.arange(size - 1, -1, -1), steps[..., None])
