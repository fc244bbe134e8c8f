"""The priors and search trees of the game page, which the rows do not store."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pong_mcts.agents.expert import Expert
from pong_mcts.dataset.source import Source
from pong_mcts.dataset.write.trees import searcher_of
from pong_mcts.errors import DataError
from pong_mcts.game.log import GameLog
from pong_mcts.nets.frames import stacks_at
from pong_mcts.search.tree import edges

MAX_NODES = 150_000  # In all of a page's trees. They take a few seconds to search.
_NODE_BYTES = 24  # At most, as JSON.
_STEPS_AT_ONCE = 128


def search_contents(
    source: Source, log: GameLog | None, cropped: np.ndarray, has_columns: bool, room: int
) -> dict[str, Any]:
    """The page's search data for a game's cropped frames, with at most `room` bytes of trees."""
    if not has_columns:
        if log is None:
            return {"note": "This data was imported, and has no search results."}
        if log.search is None:
            return {"note": "This game had no search: its player chose each action directly."}
        return {"note": "This config leaves out the search. `default` and `light` have it."}
    try:
        assert log is not None
        agent = searcher_of(source, log)
    except DataError as error:
        return {"note": str(error)}
    nodes = len(cropped) * (agent.settings.simulations + 1)
    stride = math.ceil(nodes / max(1, min(MAX_NODES, room // _NODE_BYTES)))
    which = (
        "Every step carries" if stride == 1 else f"Steps 0, {stride}, {2 * stride} and so on carry"
    )
    return {
        "favourite": [a for part in _batches(cropped, 1) for a in _prior_argmax(agent, part)],
        "trees": [tree for part in _batches(cropped, stride) for tree in _trees(agent, part)],
        "treeStride": stride,
        "note": f"{which} a tree.",
    }


def _batches(cropped: np.ndarray, stride: int) -> Iterator[torch.Tensor]:
    steps = np.arange(0, len(cropped), stride)
    for first in range(0, len(steps), _STEPS_AT_ONCE):
        yield stacks_at(cropped, steps[first : first + _STEPS_AT_ONCE])


@torch.no_grad()
def _prior_argmax(agent: Expert, stacks: torch.Tensor) -> list[int]:
    return agent.model.predict(agent.model.represent(stacks))[0].argmax(1).tolist()


def _trees(agent: Expert, stacks: torch.Tensor) -> list[list[list[int]]]:
    """Each node's parent, action and visits, and that action's Q-value in thousandths."""
    tree, _ = agent.grow(stacks)
    values = tree.value_sums / tree.visits
    values[:, 1:] = (tree.rewards + tree.discounts * values)[:, 1:]
    return np.stack([*edges(tree), tree.visits, np.rint(1000 * values)], 2).astype(int).tolist()
