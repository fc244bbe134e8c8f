"""Compiled loops for matrices so small that torch's calls would cost more than their arithmetic.

They are a search's step through a world model, Muon's Newton-Schulz steps, and causal attention
over a few tokens.
"""

import math
from typing import NamedTuple

import numpy as np

from pong_mcts.kernels.compiled import (
    LANES,
    add_product,
    add_to,
    compiled,
    compiled_loosely,
    dot,
    load,
    zeros,
)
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


@compiled
def _symmetric_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, which must be symmetric: the blocks above the diagonal are mirrored."""
    size, out = len(left), np.zeros_like(left)
    for j in range(0, size, LANES):
        for i in range(j, size, 4):
            s0 = s1 = s2 = s3 = zeros(out)
            for k in range(size):
                r = load(right, k, j)
                s0, s1 = add_product(s0, left, i, k, r), add_product(s1, left, i + 1, k, r)
                s2, s3 = add_product(s2, left, i + 2, k, r), add_product(s3, left, i + 3, k, r)
            add_to(out, i, j, s0)
            add_to(out, i + 1, j, s1)
            add_to(out, i + 2, j, s2)
            add_to(out, i + 3, j, s3)
        for i in range(np.uint64(j + LANES), np.uint64(size)):
            for column in range(np.uint64(j), np.uint64(j + LANES)):
                out[column, i] = out[i, column]
    return out


@compiled
def inverse_square_root(given: np.ndarray, polynomials: np.ndarray, gain: float) -> np.ndarray:
    """As `optimiser._inverse_square_root`, for one Gram matrix and the steps' `[steps, 3]`."""
    count, number = len(given), given.dtype.type
    size, scale = count + -count % LANES, 1 / (math.sqrt(np.trace(given)) + 1e-12)
    total = factor = gram = np.zeros((size, size), given.dtype)
    for i in range(count):
        for j in range(count):
            gram[i, j] = given[i, j] * number(scale * scale)
    for step in range(len(polynomials)):
        a, b, c = polynomials[step]
        if step:
            gram = _symmetric_product(_symmetric_product(factor, gram), factor)
        factor = _symmetric_product(gram, gram)
        for i in range(size):
            for j in range(size):
                factor[i, j] = number(b) * gram[i, j] + number(c) * factor[i, j]
            factor[i, i] += number(a)
        total = _symmetric_product(factor, total) if step else factor
    return (total * number(scale * gain))[:count, :count]


@compiled
def attend(
    queries: np.ndarray, memory: np.ndarray, places: np.ndarray, shares: np.ndarray, out: np.ndarray
) -> None:
    """Causal attention with heads of `LANES` units. `out` must be zero.

    Args:
        queries, out: `[B, Q, width]`, of the tokens at `places` `[Q]`.
        memory: `[B, L, 2 * width]`, each token's key and then its value.
        shares: `[B, heads, Q, L]`. It is filled with the attention weights.
    """
    width, number = queries.shape[2], out.dtype.type
    scale = number(LANES**-0.5)
    for b in range(len(queries)):
        asked, tokens, found = queries[b], memory[b], out[b]
        for head in range(0, width, LANES):
            weights = shares[b, head // LANES]
            for q, place in enumerate(places):
                query, top, total = load(asked, q, head), number(-np.inf), number(0)
                for t in range(place + 1):
                    weights[q, t] = scale * dot(query, load(tokens, t, head))
                    top = max(top, weights[q, t])
                for t in range(place + 1):
                    weights[q, t] = math.exp(weights[q, t] - top)
                    total += weights[q, t]
                mixed = zeros(out)
                for t in range(place + 1):
                    weights[q, t] /= total
                    mixed = add_product(mixed, weights, q, t, load(tokens, t, width + head))
                add_to(found, q, head, mixed)


@compiled
def attend_backward(
    queries: np.ndarray,
    memory: np.ndarray,
    places: np.ndarray,
    shares: np.ndarray,
    grad_out: np.ndarray,
    grad_queries: np.ndarray,
    grad_memory: np.ndarray,
) -> None:
    """Add the gradients of `attend`'s queries and memory."""
    width, scale, none = queries.shape[2], shares.dtype.type(LANES**-0.5), zeros(shares)
    grad_scores = np.empty(shares.shape[2:], shares.dtype)
    for b in range(len(queries)):
        asked, tokens, grads = queries[b], memory[b], grad_out[b]
        grad_asked, grad_tokens = grad_queries[b], grad_memory[b]
        for head in range(0, width, LANES):
            weights = shares[b, head // LANES]
            for q, place in enumerate(places):
                query, grad, mean = load(asked, q, head), load(grads, q, head), shares.dtype.type(0)
                for t in range(place + 1):
                    grad_scores[q, t] = dot(grad, load(tokens, t, width + head))
                    mean += weights[q, t] * grad_scores[q, t]
                    add_to(grad_tokens, t, width + head, add_product(none, weights, q, t, grad))
                total = none
                for t in range(place + 1):
                    grad_scores[q, t] = scale * weights[q, t] * (grad_scores[q, t] - mean)
                    total = add_product(total, grad_scores, q, t, load(tokens, t, head))
                    add_to(grad_tokens, t, head, add_product(none, grad_scores, q, t, query))
                add_to(grad_asked, q, head, total)
