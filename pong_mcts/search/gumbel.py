"""Batched Gumbel search (Danihelka et al., ICLR 2022, as arXiv 2403.00564 uses it).

The root spends its simulations by sequential halving. Below it, each node takes the action that
brings its visits closest to its improved policy, `softmax(log prior + sigma(completed Q))`.
No Gumbel noise is added, so the search uses no randomness.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from pong_mcts.kernels.compiled import compiled
from pong_mcts.search.mcts import (
    UNVISITED,
    Model,
    SearchSettings,
    Tree,
    grow,
    normalised,
    root_visits,
)

MAX_CONSIDERED = 16  # Halving starts from this many of a root's most probable actions.
_TINY = 1e-30  # A prior of zero has no logarithm.


@dataclass(frozen=True)
class GumbelSettings(SearchSettings):
    """The size and the constants of a Gumbel search. `c_init` and `c_base` are not used.

    Attributes:
        c_visit, c_scale: The paper's sigma. A node's Q-values are divided by their range, or
            by `min_value_range` if that is larger, then multiplied by
            `(c_visit + the largest visit count) * c_scale`.
    """

    simulations: int = 16
    c_visit: float = 50.0
    c_scale: float = 0.1

    def grow(self, priors: np.ndarray, values: np.ndarray, model: Model) -> tuple[Tree, np.ndarray]:
        """The trees, and the action at each root that wins the sequential halving."""
        considered = np.count_nonzero(priors, axis=1).clip(1, MAX_CONSIDERED)
        counts, kinds = np.unique(considered, return_inverse=True)
        schedules = [halving_schedule(count, self.simulations) for count in counts.tolist()]
        schedule = np.array(schedules, np.int64).T.take(kinds, axis=1)  # [simulations, B]

        def choose(tree: Tree, leaf: int) -> tuple[np.ndarray, np.ndarray]:
            return _select(tree, leaf, schedule[leaf - 1], *self._constants)

        tree = grow(priors, values, model, self.simulations, choose)
        counts, (_, sigma_q) = root_visits(tree), self.completed(tree)
        scores = np.log(np.maximum(priors, _TINY)) + sigma_q
        return tree, np.where(counts == counts.max(1, keepdims=True), scores, -np.inf).argmax(1)

    def completed(self, tree: Tree) -> tuple[np.ndarray, np.ndarray]:
        """`[B, A]` each: the roots' completed Q-values, and sigma(Q), which adds to the logits."""
        return _complete_roots(tree, *self._constants)

    @property
    def _constants(self) -> tuple[float, float, float]:
        return float(self.c_visit), float(self.c_scale), float(self.min_value_range)


@cache
def halving_schedule(actions: int, simulations: int) -> tuple[int, ...]:
    """For each simulation, the visit count of the root actions that are still considered.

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
    tree: Tree, b: int, node: int, c_visit: float, c_scale: float, min_range: float, out: np.ndarray
) -> None:
    """Fill `out` `[3, A]` with a node's visit counts, completed Q-values and sigma(Q).

    An unvisited action gets the paper's mixed value, which interpolates between the node's own
    value and the prior-weighted mean Q-value of the visited actions.
    """
    children, priors, _, rewards, discounts, visits, values, value_sums, _ = tree
    actions, total, max_visits = out.shape[1], 0.0, 0.0
    visited_prior, weighted_q = _TINY, 0.0
    for a in range(actions):
        child, out[0, a] = children[b, node, a], 0
        if child != UNVISITED:
            out[0, a] = visits[b, child]
            out[1, a] = rewards[b, child] + discounts[b, child] * value_sums[b, child] / out[0, a]
            total, max_visits = total + out[0, a], max(max_visits, out[0, a])
            visited_prior += priors[b, node, a]
            weighted_q += priors[b, node, a] * out[1, a]
    low, high = math.inf, -math.inf
    for a in range(actions):
        if out[0, a] == 0:
            out[1, a] = (values[b, node] + total * weighted_q / visited_prior) / (1 + total)
        low, high = min(low, out[1, a]), max(high, out[1, a])
    scale = (c_visit + max_visits) * c_scale
    for a in range(actions):
        out[2, a] = normalised(scale * (out[1, a] - high), low, high, min_range)


@compiled
def _complete_roots(
    tree: Tree, c_visit: float, c_scale: float, min_range: float
) -> tuple[np.ndarray, np.ndarray]:
    stats = np.empty((len(tree.priors), 3, tree.priors.shape[2]))
    for b in range(len(stats)):
        _complete(tree, b, 0, c_visit, c_scale, min_range, stats[b])
    return stats[:, 1], stats[:, 2]


@compiled
def _select(
    tree: Tree,
    leaf: int,
    considered_visits: np.ndarray,
    c_visit: float,
    c_scale: float,
    min_range: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Descend to an unvisited action and attach `leaf` there. Returns parents and actions."""
    children, priors, parents = tree.children, tree.priors, tree.parents
    rows, _, num_actions = children.shape
    actions, stats = np.zeros(rows, np.int64), np.empty((3, num_actions))
    for b in range(rows):
        node = 0
        while node != UNVISITED:
            _complete(tree, b, node, c_visit, c_scale, min_range, stats)
            best, top, total = -math.inf, -math.inf, 0.0
            for a in range(num_actions if node else 0):
                if priors[b, node, a] > 0:
                    top = max(top, stats[2, a])
            for a in range(num_actions if node else 0):
                if priors[b, node, a] > 0:
                    stats[1, a] = max(priors[b, node, a], _TINY) * math.exp(stats[2, a] - top)
                    total += stats[1, a]
            for a in range(num_actions):
                if priors[b, node, a] == 0:
                    continue
                if node:  # A node's visit count is 1 + the sum of its actions' counts.
                    score = stats[1, a] / total - stats[0, a] / tree.visits[b, node]
                elif stats[0, a] == considered_visits[b]:
                    score = math.log(max(priors[b, 0, a], _TINY)) + stats[2, a]
                else:
                    continue
                if score > best:
                    best, actions[b] = score, a
            parents[b, leaf] = node
            node = children[b, node, actions[b]]
        children[b, parents[b, leaf], actions[b]] = leaf
    return parents[:, leaf].copy(), actions
