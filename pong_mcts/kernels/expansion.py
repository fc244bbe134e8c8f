"""One simulation's step through a world model, compiled: dynamics, value prefix and prediction.

A search of a few games spends nine tenths of its time between torch's calls, not in them.
"""

import math
from typing import NamedTuple

import numpy as np

from pong_mcts.kernels.compiled import compiled_loosely
from pong_mcts.kernels.sparse import spread
from pong_mcts.spec import NUM_ACTIONS

# Below this probability that the rally is still on, dividing by it would only magnify noise.
MIN_ALIVE = 0.05
_NORM_EPSILON = 1e-5


class Weights(NamedTuple):
    """A model's weights. A linear layer is `[in + 1, out]`, padded, with its bias last."""

    embedding: np.ndarray
    transition: np.ndarray
    inner: np.ndarray
    folded: np.ndarray
    second: np.ndarray
    norms: np.ndarray  # [2, 2, width]: each layer norm's scale and shift
    gates: np.ndarray  # from the features and the LSTM's output, side by side
    heads: np.ndarray  # from the same: the policy's logits, the value, the prefix's logits
    discount: float
    prefix_horizon: int


@compiled_loosely
def _linear(inputs: np.ndarray, rows: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """Of the first columns of `inputs[rows]`."""
    out, last = np.empty((len(rows), layer.shape[1]), np.float32), len(layer) - 1
    for b in range(len(rows)):
        for j in range(out.shape[1]):
            out[b, j] = layer[last, j]
    weights = layer[:last].reshape(1, last, -1)
    spread(rows, np.arange(len(rows)), np.arange(2) * len(rows), inputs, weights, out)
    return out


@compiled_loosely
def _normalise(inputs: np.ndarray, norm: np.ndarray, out: np.ndarray) -> None:
    """A layer norm, and a ReLU."""
    width = norm.shape[1]
    for b in range(len(inputs)):
        mean = variance = np.float32(0)
        for j in range(width):
            mean += inputs[b, j]
        mean /= np.float32(width)
        for j in range(width):
            variance += (inputs[b, j] - mean) * (inputs[b, j] - mean)
        scale = np.float32(1 / math.sqrt(variance / width + _NORM_EPSILON))
        for j in range(width):
            out[b, j] = max((inputs[b, j] - mean) * scale * norm[0, j] + norm[1, j], np.float32(0))


@compiled_loosely
def _sigmoid(x: float) -> np.float32:
    return np.float32(1) / (np.float32(1) + math.exp(-np.float32(x)))


@compiled_loosely
def _softmax(logits: np.ndarray, b: int, first: int, count: int) -> None:
    """In place, on `count` columns of row `b`."""
    top, total = logits[b, first], np.float32(0)
    for j in range(first, first + count):
        top = max(top, logits[b, j])
    for j in range(first, first + count):
        logits[b, j] = math.exp(logits[b, j] - top)
        total += logits[b, j]
    for j in range(first, first + count):
        logits[b, j] /= total


@compiled_loosely
def expand(
    w: Weights,
    cells: np.ndarray,
    features: np.ndarray,
    rest: np.ndarray,
    sums: np.ndarray,
    parents: np.ndarray,
    actions: np.ndarray,
    leaf: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Fill node `leaf` of the states, and return its rewards, discounts, priors and values."""
    (nodes, count, width), size, zero = cells.shape, rest.shape[2] - 4, np.float32(0)
    rows, new, state = np.arange(count), features[leaf], rest[leaf]
    x = _linear(features.reshape(nodes * count, -1), parents * count + rows, w.transition)
    for b in range(count):
        for j in range(width):
            x[b, j] = max(x[b, j] + w.embedding[actions[b], j], zero)
    x = _linear(x, rows, w.inner)
    for b in range(count):
        for j in range(width):
            x[b, j] = max(x[b, j], zero)
            sums[leaf, b, j] = sums[parents[b], b, j] + x[b, j]
        sums[leaf, b, width] = sums[parents[b], b, width] + 1
    x = _linear(x, rows, w.folded)
    for b in range(count):
        for j in range(width):
            cells[leaf, b, j] = cells[parents[b], b, j] + x[b, j]
        for j in range(width, width + size):
            new[b, j] = features[parents[b], b, j]
    _normalise(cells[leaf], w.norms[0], x)
    _normalise(_linear(x, rows, w.second), w.norms[1], new)

    x = _linear(new, rows, w.gates)
    for b in range(count):
        for j in range(size):  # tanh(x) is 2 * sigmoid(2 * x) - 1.
            written = _sigmoid(x[b, j]) * (2 * _sigmoid(2 * x[b, 2 * size + j]) - 1)
            state[b, j] = _sigmoid(x[b, size + j]) * rest[parents[b], b, j] + written
            new[b, width + j] = _sigmoid(x[b, 3 * size + j]) * (2 * _sigmoid(2 * state[b, j]) - 1)

    x = _linear(new, rows, w.heads)
    rewards, discounts, prefix = np.empty(count), np.empty(count), NUM_ACTIONS + 1
    for b in range(count):
        _softmax(x, b, 0, NUM_ACTIONS)
        _softmax(x, b, prefix, 3)
        before = rest[parents[b], b, size:]
        alive, gained = max(before[1], MIN_ALIVE), x[b, prefix + 2] - x[b, prefix]
        rewards[b] = min(max((gained - before[2] + before[0]) / alive, -1), 1)
        discounts[b] = w.discount * min(x[b, prefix + 1] / alive, 1)
        state[b, size + 3] = (before[3] + 1) % w.prefix_horizon
        reset = state[b, size + 3] == 0
        for j in range(3):
            state[b, size + j] = j == 1 if reset else x[b, prefix + j]
        for j in range(size if reset else 0):
            state[b, j] = new[b, width + j] = 0
    return rewards, discounts, x[:, :NUM_ACTIONS], x[:, NUM_ACTIONS]
