"""Batched Gumbel search (Danihelka et al., ICLR 2022, as arXiv 2403.00564 uses it).

The root spends its simulations by sequential halving. Below it, each node takes the action that
brings its visits closest to its improved policy, `softmax(log prior + scale * action values)`.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from pong_mcts.runtime.compiled import compiled
from pong_mcts.search.mcts import Model, SearchSettings, grow
from pong_mcts.search.tree import UNVISITED, Tree, root_visits

_TINY = 1e-30  # A prior of zero has no logarithm.


@dataclass(frozen=True)
class GumbelSettings(SearchSettings):
    """Gumbel search's size and constants. pUCT's two play no part.

    Attributes:
        c_visit, c_scale: A node's action values are divided by their range, or by
            `min_value_range` if that is larger, then multiplied by
            `(c_visit + the most visits of an action) * c_scale`.
    """

    simulations: int = 16
    c_visit: float = 50.0
    c_scale: float = 0.1

    def grow(
        self, priors: np.ndarray, values: np.ndarray, model: Model, noise: np.ndarray | None = None
    ) -> tuple[Tree, np.ndarray]:
        """The trees, and each root's action that outlasts the halving.

        Args:
            noise: `[B, A]` Gumbel draws. With them the action is a sample from a policy that is no
                worse than the prior; without, the search uses no randomness.
        """
        noise = np.zeros(priors.shape) if noise is None else np.asarray(noise, np.float64)
        noise = np.ascontiguousarray(np.broadcast_to(noise, priors.shape))
        schedule = halving_schedule(priors.shape[-1], self.simulations)

        def choose(tree: Tree, leaf: int) -> tuple[np.ndarray, np.ndarray]:
            return _select(tree, leaf, schedule[leaf - 1], noise, *self._constants)

        tree = grow(priors, values, model, self.simulations, choose)
        counts, (_, gains) = root_visits(tree), self.completed(tree)
        scores = noise + np.log(np.maximum(priors, _TINY)) + gains
        return tree, np.where(counts == counts.max(1, keepdims=True), scores, -np.inf).argmax(1)

    def completed(self, tree: Tree) -> tuple[np.ndarray, np.ndarray]:
        """`[B, A]` each: the roots' action values, and what they add to the log of the prior."""
        return _complete_roots(tree, *self._constants)

    @property
    def _constants(self) -> tuple[float, float, float]:
        return float(self.c_visit), float(self.c_scale), float(self.min_value_range)


@cache
def halving_schedule(actions: int, simulations: int) -> tuple[int, ...]:
    """For each simulation, the visits that an action must have had to be in the running.

    Each phase gets an equal share of the simulations, and keeps half of the actions, down to two.
    """
    phases, visits, schedule = max(math.ceil(math.log2(actions)), 1), 0, list[int]()
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * actions))):
            schedule += [visits] * actions
            visits += 1
        actions = min(actions, max(2, actions // 2))
    return tuple(schedule[:simulations])


@compiled
def _complete(
    tree: Tree, b: int, node: int, c_visit: float, c_scale: float, floor: float, out: np.ndarray
) -> None:
    """Fill `out` `[3, A]` with a node's visits, action values and scaled action values.

    An untried action is worth a mean of the node's own value and the tried ones' values.
    """
    children, priors, _, rewards, discounts, visits, values, value_sums, _ = tree
    actions, total, most, mass, tried = out.shape[1], 0.0, 0.0, _TINY, 0.0
    for a in range(actions):
        child, out[0, a] = children[b, node, a], 0
        if child != UNVISITED:
            out[0, a] = visits[b, child]
            out[1, a] = rewards[b, child] + discounts[b, child] * value_sums[b, child] / out[0, a]
            total, most = total + out[0, a], max(most, out[0, a])
            mass, tried = mass + priors[b, node, a], tried + priors[b, node, a] * out[1, a]
    low, high = math.inf, -math.inf
    for a in range(actions):
        if out[0, a] == 0:
            out[1, a] = (values[b, node] + total * tried / mass) / (1 + total)
        low, high = min(low, out[1, a]), max(high, out[1, a])
    for a in range(actions):
        out[2, a] = (c_visit + most) * c_scale * (out[1, a] - high) / max(high - low, floor, _TINY)


@compiled
def _complete_roots(
    tree: Tree, c_visit: float, c_scale: float, floor: float
) -> tuple[np.ndarray, np.ndarray]:
    found = np.empty((len(tree.priors), 3, tree.priors.shape[2]))
    for b in range(len(found)):
        _complete(tree, b, 0, c_visit, c_scale, floor, found[b])
    return found[:, 1], found[:, 2]


@compiled
def _select(
    tree: Tree,
    leaf: int,
    running: int,
    noise: np.ndarray,
    c_visit: float,
    c_scale: float,
    floor: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Go down to an untried action and attach `leaf` there. Returns parents and actions."""
    children, priors, parents = tree.children, tree.priors, tree.parents
    rows, _, num_actions = children.shape
    actions, found = np.zeros(rows, np.int64), np.empty((3, num_actions))
    for b in range(rows):
        node = 0
        while node != UNVISITED:
            _complete(tree, b, node, c_visit, c_scale, floor, found)
            best, total = -math.inf, 0.0
            for a in range(num_actions if node else 0):
                found[1, a] = max(priors[b, node, a], _TINY) * math.exp(found[2, a])
                total += found[1, a]
            for a in range(num_actions):
                if node:  # A node's visits are one more than its actions'.
                    score = found[1, a] / total - found[0, a] / tree.visits[b, node]
                elif found[0, a] == running:
                    score = noise[b, a] + math.log(max(priors[b, 0, a], _TINY)) + found[2, a]
                else:
                    continue
                if score > best:
                    best, actions[b] = score, a
            parents[b, leaf] = node
            node = children[b, node, actions[b]]
        children[b, parents[b, leaf], actions[b]] = leaf
    return parents[:, leaf].copy(), actions
