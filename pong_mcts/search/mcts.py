"""Batched tree search, by pUCT or by Gumbel search. The model is a callback.

pUCT is MuZero's (arXiv 1911.08265, appendix B). Gumbel search is that of Danihelka et al. (ICLR
2022), as arXiv 2403.00564 uses it, but without the noise. Neither uses any randomness.

`B` trees hold `N` nodes each. Node 0 is the root and simulation `i` adds node `i`. The compiled
loops handle one tree at a time, so trees cannot affect each other. They check no bounds.

An action whose prior is 0 is never taken. A discount of 0 ends the episode: simulations still add
nodes below the end, but nothing that the model says of those counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from pong_mcts.errors import UsageError, check_count
from pong_mcts.kernels.compiled import compiled

UNVISITED = -1
MAX_SIMULATIONS = 10_000
MAX_CONSIDERED = 16  # Halving starts from this many of a root's most probable actions.
_TINY = 1e-30  # A prior of zero has no logarithm.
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
# `select(tree, leaf)` attaches node `leaf` to each tree, and returns its parents and actions.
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
    """The size and the constants of a pUCT search.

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
        """The trees from roots with `priors` `[B, A]` and `values` `[B]`, and each one's choice.

        Each simulation selects a leaf, expands it and backs up its value. The choice is the root's
        most visited action.
        """
        tree, select = _new_tree(priors, values, self.simulations + 1), self._selection(priors)
        for leaf in range(1, self.simulations + 1):
            _back_up(tree, leaf, *model(*select(tree, leaf), leaf))
        if not (np.isfinite(tree.value_sums[:, 0]).all() and np.isfinite(tree.priors).all()):
            raise UsageError("The model returned a value or a prior that is not finite.")
        counts, scores = root_visits(tree), self._tie_scores(tree, priors)
        return tree, np.where(counts == counts.max(1, keepdims=True), scores, -np.inf).argmax(1)

    def _selection(self, priors: np.ndarray) -> Selection:
        constants = float(self.c_init), float(self.c_base), float(self.min_value_range)
        return lambda tree, leaf: _select_puct(tree, leaf, *constants)

    def _tie_scores(self, tree: Tree, priors: np.ndarray) -> np.ndarray:
        """`[B, A]`. Of the root's most visited actions, the one with the highest is chosen."""
        return priors


@dataclass(frozen=True)
class GumbelSettings(SearchSettings):
    """The size and the constants of a Gumbel search. `c_init` and `c_base` are not used.

    The root spends its simulations by sequential halving. Below it, each node takes the action that
    brings its visits closest to its improved policy, `softmax(log prior + sigma(completed Q))`.

    Attributes:
        c_visit, c_scale: The paper's sigma. A node's Q-values are divided by their range, or
            by `min_value_range` if that is larger, then multiplied by
            `(c_visit + the largest visit count) * c_scale`.
    """

    simulations: int = 16
    c_visit: float = 50.0
    c_scale: float = 0.1

    def _selection(self, priors: np.ndarray) -> Selection:
        considered = np.count_nonzero(priors, axis=1).clip(1, MAX_CONSIDERED)
        counts, kinds = np.unique(considered, return_inverse=True)
        schedules = [halving_schedule(count, self.simulations) for count in counts.tolist()]
        schedule = np.array(schedules, np.int64).T.take(kinds, axis=1)  # [simulations, B]
        return lambda tree, leaf: _select_gumbel(tree, leaf, schedule[leaf - 1], *self._constants)

    def _tie_scores(self, tree: Tree, priors: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(priors, _TINY)) + self.completed(tree)[1]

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


def _new_tree(priors: np.ndarray, values: np.ndarray, nodes: int) -> Tree:
    rows, actions = priors.shape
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
    return tree


def search(
    priors: np.ndarray, values: np.ndarray, model: Model, settings: SearchSettings
) -> SearchResult:
    """`settings.grow`, for a caller who wants only the result."""
    return result_of(*settings.grow(priors, values, model))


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
def _select_puct(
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
def _select_gumbel(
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
