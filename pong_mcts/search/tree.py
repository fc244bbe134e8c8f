"""A batch of search trees as arrays, with selection and backup compiled by Numba.

`B` trees hold `N` nodes each. Node 0 is the root and simulation `i` adds node `i`.
Every loop handles one tree at a time, so trees cannot affect each other.
"""

import math
from typing import NamedTuple

import numpy as np

from pong_mcts.kernels.compiled import compiled

UNVISITED = -1


class Tree(NamedTuple):
    children: np.ndarray  # [B, N, A] int64, a node or UNVISITED
    priors: np.ndarray  # [B, N, A]
    parents: np.ndarray  # [B, N] int64
    rewards: np.ndarray  # [B, N], on the edge into the node
    discounts: np.ndarray  # [B, N], on the edge into the node
    visits: np.ndarray  # [B, N] int64, the node's own evaluation included
    values: np.ndarray  # [B, N], the model's value of the node
    value_sums: np.ndarray  # [B, N]
    bounds: np.ndarray  # [B, 2], the lowest and highest Q-value seen, for min-max normalisation


def new_tree(priors: np.ndarray, values: np.ndarray, nodes: int) -> Tree:
    """Trees that hold only a root, from its priors `[B, A]` and values `[B]`."""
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


def root_visits(tree: Tree) -> np.ndarray:
    """`[B, A]`: the visit count of each action at the roots."""
    first = tree.children[:, 0]
    return np.where(first == UNVISITED, 0, np.take_along_axis(tree.visits, first, axis=1))


def root_action_values(tree: Tree) -> np.ndarray:
    """`[B, A]` Q-values. As in `select`, an unvisited action gets the root's mean value."""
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
def select(
    tree: Tree, leaf: int, c_init: float, c_base: float, min_value_range: float
) -> tuple[np.ndarray, np.ndarray]:
    """Follow pUCT to an unvisited action and attach `leaf` there. Returns parents and actions."""
    children, priors, parents, rewards, discounts, visits, _, value_sums, bounds = tree
    rows, _, num_actions = children.shape
    actions = np.zeros(rows, np.int64)
    for b in range(rows):
        value_range = max(bounds[b, 1] - bounds[b, 0], min_value_range)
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
                    score = score / (1 + n) + (q - mean) / value_range
                if score > best:
                    best, actions[b] = score, a
            parents[b, leaf] = node
            node = children[b, node, actions[b]]
        children[b, parents[b, leaf], actions[b]] = leaf
    return parents[:, leaf].copy(), actions


@compiled
def back_up(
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
        for a in range(prior.shape[1]):
            priors[b, leaf, a] = prior[b, a]
        node, total = leaf, np.float64(value[b])
        while True:
            visits[b, node] += 1
            value_sums[b, node] += total
            if node == 0:
                break
            q = rewards[b, node] + discounts[b, node] * value_sums[b, node] / visits[b, node]
            bounds[b, 0], bounds[b, 1] = min(bounds[b, 0], q), max(bounds[b, 1], q)
            total = rewards[b, node] + discounts[b, node] * total
            node = parents[b, node]


@compiled
def principal_variations(tree: Tree, first: np.ndarray) -> np.ndarray:
    """`[B, N]` actions: `first`, then the most visited one at each depth, padded with UNVISITED.

    The higher prior wins a tie.
    """
    children, priors, visits = tree.children, tree.priors, tree.visits
    rows, nodes, num_actions = children.shape
    paths = np.full((rows, nodes), UNVISITED, np.int64)
    for b in range(rows):
        node, depth = 0, 0
        while visits[b, node] > 1:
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
