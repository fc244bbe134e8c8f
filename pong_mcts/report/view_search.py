"""What the game page shows of a search beyond the rows: its priors, and its trees."""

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
    source: Source, log: GameLog | None, courts: np.ndarray, has_columns: bool, room: int
) -> dict[str, Any]:
    """The page's data for a game that showed `courts`, with at most `room` bytes of trees."""
    if not has_columns:
        if log is None:
            return {"note": "This data was imported, and holds nothing of a search."}
        if log.search is None:
            return {"note": "This game had no search: its player chose each action directly."}
        return {"note": "This config leaves out the search. `default` and `light` have it."}
    try:
        assert log is not None
        agent = searcher_of(source, log)
    except DataError as error:
        return {"note": str(error)}
    nodes = len(courts) * (agent.settings.simulations + 1)
    stride = math.ceil(nodes / max(1, min(MAX_NODES, room // _NODE_BYTES)))
    which = (
        "Every step carries" if stride == 1 else f"Steps 0, {stride}, {2 * stride} and so on carry"
    )
    return {
        "favourite": [a for part in _parts(courts, 1) for a in _favourites(agent, part)],
        "trees": [tree for part in _parts(courts, stride) for tree in _trees(agent, part)],
        "treeStride": stride,
        "note": f"{which} a tree.",
    }


def _parts(courts: np.ndarray, stride: int) -> Iterator[torch.Tensor]:
    steps = np.arange(0, len(courts), stride)
    for first in range(0, len(steps), _STEPS_AT_ONCE):
        yield stacks_at(courts, steps[first : first + _STEPS_AT_ONCE])


@torch.no_grad()
def _favourites(agent: Expert, stacks: torch.Tensor) -> list[int]:
    return agent.model.predict(agent.model.represent(stacks))[0].argmax(1).tolist()


def _trees(agent: Expert, stacks: torch.Tensor) -> list[list[list[int]]]:
    """Each node's parent, action and visits, and that action's value in thousandths."""
    tree, _ = agent.grow(stacks)
    values = tree.value_sums / tree.visits
    values[:, 1:] = (tree.rewards + tree.discounts * values)[:, 1:]
    return np.stack([*edges(tree), tree.visits, np.rint(1000 * values)], 2).astype(int).tolist()
