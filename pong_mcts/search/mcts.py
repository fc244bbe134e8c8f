"""Batched search trees, and pUCT (MuZero, arXiv 1911.08265, appendix B). The model is a callback.

`B` trees hold `N` nodes each. Node 0 is the root and simulation `i` adds node `i`. The compiled
loops handle one tree at a time, so trees cannot affect each other. They check no bounds.

An action whose prior is 0 is never taken. A discount of 0 ends the episode: simulations still add
nodes below the end, but nothing that the model says of those counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pong_mcts.errors import UsageError, check_count
from pong_mcts.kernels.compiled import compiled

UNVISITED = -1
MAX_SIMULATIONS = 10_000
_DIGITS = 9  # Without a floor on their range, Q-values are compared to this many digits.


class Tree(NamedTuple):
    """`B` trees of `N` nodes, over `A` actions."""

    children: np.ndarray  # [B, N, A] int64, a node or UNVISITED
    priors: np.ndarray  # [B, N, A]
    parents: np.ndarray  # [B, N] int64
    rewards: np.ndarray  # [B, N], on the edge into the node
    discounts: np.ndarray  # [B, N], on the edge into the node
    visits: np.ndarray  # [B, N] int64, the node's own evaluation included
    values: np.ndarray  # [B, N], the model's value of the node
    value_sums: np.ndarray  # [B, N]
    bounds: np.ndarray  # [B, 2], the lowest and highest Q-value seen, for min-max normalisation


class Expansion(NamedTuple):
    """What a model predicts for one new node in each tree."""

    reward: np.ndarray  # [B], for the action that leads there
    discount: np.ndarray  # [B], zero if that action ends the episode
    prior: np.ndarray  # [B, A] probabilities
    value: np.ndarray  # [B]


# `model(parents [B], actions [B], leaf)` takes an action from node `parents[b]` of each tree,
# and remembers the state it reaches as node `leaf`. The root is node 0.
Model = Callable[[np.ndarray, np.ndarray, int], Expansion]
# `choose(tree, leaf)` attaches node `leaf` to each tree, and returns its parents and actions.
Selection = Callable[[Tree, int], tuple[np.ndarray, np.ndarray]]


class SearchResult(NamedTuple):
    """The result of `B` searches over `A` actions.

    Attributes:
        actions: int64 `[B]`, the chosen actions. With no simulations, the most probable ones.
        visit_counts: int64 `[B, A]`. Each row sums to the number of simulations.
        root_values: `[B]`, the mean of the root's own value and every backed-up return.
        lines: The principal variations: the chosen action, then the most visited at each depth,
            up to the episode's end.
        prior: `[B, A]`, the roots' priors.
        action_values: `[B, A]`, the roots' Q-values. An unvisited action has the root's value.
    """

    actions: np.ndarray
    visit_counts: np.ndarray
    root_values: np.ndarray
    lines: list[list[int]]
    prior: np.ndarray | None = None
    action_values: np.ndarray | None = None


@dataclass(frozen=True)
class SearchSettings:
    """The size and the constants of a search.

    Attributes:
        simulations: Nodes added to each tree.
        c_init, c_base: pUCT's exploration constants, the paper's c1 and c2.
        min_value_range: Q-values are divided by their range in the tree, or by this if it is
            larger, so that a model's noise between equally good actions is not amplified. With 0,
            the search does not depend on the unit of the rewards.
    """

    simulations: int = 50
    c_init: float = 1.25
    c_base: float = 19652.0
    min_value_range: float = 0.0

    def __post_init__(self) -> None:
        check_count("simulations", self.simulations, 0, MAX_SIMULATIONS)

    def grow(self, priors: np.ndarray, values: np.ndarray, model: Model) -> tuple[Tree, np.ndarray]:
        """The trees, and each root's most visited action. The higher prior wins a tie."""
        constants = float(self.c_init), float(self.c_base), float(self.min_value_range)
        tree = grow(priors, values, model, self.simulations, lambda t, n: _select(t, n, *constants))
        counts = root_visits(tree)
        return tree, np.where(counts == counts.max(1, keepdims=True), priors, -1).argmax(1)


def search(
    priors: np.ndarray, values: np.ndarray, model: Model, settings: SearchSettings
) -> SearchResult:
    """Search from roots with `priors` `[B, A]` and `values` `[B]`. Uses no randomness."""
    return result_of(*settings.grow(priors, values, model))


def grow(
    priors: np.ndarray, values: np.ndarray, model: Model, simulations: int, choose: Selection
) -> Tree:
    """Run the simulations. Each selects a leaf with `choose`, expands it and backs up its value."""
    (rows, actions), nodes = priors.shape, simulations + 1
    tree = Tree(
        children=np.full((rows, nodes, actions), UNVISITED, np.int64),
        priors=np.zeros((rows, nodes, actions)),
        parents=np.zeros((rows, nodes), np.int64),
        rewards=np.zeros((rows, nodes)),
        discounts=np.zeros((rows, nodes)),
        visits=np.zeros((rows, nodes), np.int64),
        values=np.zeros((rows, nodes)),
        value_sums=np.zeros((rows, nodes)),
        bounds=np.stack([values, values], axis=1).astype(np.float64),
    )
    tree.priors[:, 0] = priors
    tree.visits[:, 0] = 1
    tree.values[:, 0] = tree.value_sums[:, 0] = values
    for leaf in range(1, nodes):
        _back_up(tree, leaf, *model(*choose(tree, leaf), leaf))
    if not (np.isfinite(tree.value_sums[:, 0]).all() and np.isfinite(tree.priors).all()):
        raise UsageError("The model returned a value or a prior that is not finite.")
    return tree


def result_of(tree: Tree, actions: np.ndarray) -> SearchResult:
    """Summarise finished trees, given the `actions` `[B]` that were chosen at their roots."""
    paths = _principal_variations(tree, actions)
    return SearchResult(
        actions=actions,
        visit_counts=root_visits(tree),
        root_values=tree.value_sums[:, 0] / tree.visits[:, 0],
        lines=[path[: path.index(UNVISITED)] for path in paths.tolist()],
        prior=tree.priors[:, 0].copy(),
        action_values=root_action_values(tree),
    )


def root_visits(tree: Tree) -> np.ndarray:
    """`[B, A]`: the visit count of each action at the roots."""
    first = tree.children[:, 0]
    return np.where(first == UNVISITED, 0, np.take_along_axis(tree.visits, first, axis=1))


def root_action_values(tree: Tree) -> np.ndarray:
    """`[B, A]` Q-values. As in pUCT, an unvisited action gets the root's mean value."""
    means, first = tree.value_sums / tree.visits, tree.children[:, 0]
    tried = np.take_along_axis(tree.rewards + tree.discounts * means, first, axis=1)
    return np.where(first == UNVISITED, means[:, :1], tried)


def edges(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    """`[B, N]` each: every node's parent, and the action that leads to it; -1 at the root."""
    found = np.full((2, *tree.parents.shape), -1)
    rows, *edge = np.nonzero(tree.children != UNVISITED)
    found[:, rows, tree.children[rows, *edge]] = edge
    return found[0], found[1]


@compiled
def normalised(difference: float, low: float, high: float, min_range: float) -> float:
    """A `difference` between Q-values, as a share of their range from `low` to `high`."""
    if min_range > 0:
        return difference / max(high - low, min_range)
    # Rounding errors depend on the unit, so they must neither make a range nor break a tie.
    if high - low <= max(abs(low), abs(high)) / 10**_DIGITS:
        return 0.0
    return np.rint(difference / (high - low) * 10**_DIGITS) / 10**_DIGITS


@compiled
def _is_end(discounts: np.ndarray, b: int, node: int) -> bool:
    """Whether the episode has ended at `node` of tree `b`."""
    return node != 0 and discounts[b, node] == 0


@compiled
def _select(
    tree: Tree, leaf: int, c_init: float, c_base: float, min_value_range: float
) -> tuple[np.ndarray, np.ndarray]:
    """Follow pUCT to an unvisited action and attach `leaf` there. Returns parents and actions."""
    children, priors, parents, rewards, discounts, visits, _, value_sums, bounds = tree
    rows, _, num_actions = children.shape
    actions = np.zeros(rows, np.int64)
    for b in range(rows):
        low, high = bounds[b, 0], bounds[b, 1]
        node = 0
        while node != UNVISITED:
            count = visits[b, node]
            mean = value_sums[b, node] / count
            exploration = math.sqrt(count) * (c_init + math.log((count + c_base + 1) / c_base))
            best = -math.inf
            for a in range(num_actions):
                child = children[b, node, a]
                # The Q-value of an unvisited action is its parent's mean value.
                score = exploration * priors[b, node, a]
                if child != UNVISITED:
                    n = visits[b, child]
                    q = rewards[b, child] + discounts[b, child] * value_sums[b, child] / n
                    score = score / (1 + n) + normalised(q - mean, low, high, min_value_range)
                if score > best and priors[b, node, a] > 0:
                    best, actions[b] = score, a
            parents[b, leaf] = node
            node = children[b, node, actions[b]]
        children[b, parents[b, leaf], actions[b]] = leaf
    return parents[:, leaf].copy(), actions


@compiled
def _back_up(
    tree: Tree,
    leaf: int,
    reward: np.ndarray,
    discount: np.ndarray,
    prior: np.ndarray,
    value: np.ndarray,
) -> None:
    """Fill in `leaf` and add its discounted value to every node above it."""
    _, priors, parents, rewards, discounts, visits, values, value_sums, bounds = tree
    for b in range(len(value)):
        rewards[b, leaf], discounts[b, leaf], values[b, leaf] = reward[b], discount[b], value[b]
        if _is_end(discounts, b, parents[b, leaf]):
            rewards[b, leaf] = discounts[b, leaf] = 0
        for a in range(prior.shape[1]):
            priors[b, leaf, a] = prior[b, a]
        node, total = leaf, np.float64(value[b])
        while True:
            visits[b, node] += 1
            value_sums[b, node] += total
            if node == 0:
                break
            if not _is_end(discounts, b, parents[b, node]):
                q = rewards[b, node] + discounts[b, node] * value_sums[b, node] / visits[b, node]
                bounds[b, 0], bounds[b, 1] = min(bounds[b, 0], q), max(bounds[b, 1], q)
            total = rewards[b, node] + discounts[b, node] * total
            node = parents[b, node]


@compiled
def _principal_variations(tree: Tree, first: np.ndarray) -> np.ndarray:
    """`[B, N]` actions: `first`, then the most visited one at each depth, padded with UNVISITED.

    The higher prior wins a tie. A path stops where the episode ends.
    """
    children, priors, _, _, discounts, visits, _, _, _ = tree
    rows, nodes, num_actions = children.shape
    paths = np.full((rows, nodes), UNVISITED, np.int64)
    for b in range(rows):
        node, depth = 0, 0
        while visits[b, node] > 1 and not _is_end(discounts, b, node):
            best = (0, 0.0)
            for a in range(num_actions):
                child = children[b, node, a]
                if child != UNVISITED and (visits[b, child], priors[b, node, a]) > best:
                    best, paths[b, depth] = (visits[b, child], priors[b, node, a]), a
            if depth == 0:
                paths[b, 0] = first[b]
            node = children[b, node, paths[b, depth]]
            depth += 1
    return paths
