"""Compiled loops for matrices so small that torch's calls would cost as much as their arithmetic.

They are Muon's Newton-Schulz steps, and causal attention over a few tokens.
"""

import math

import numpy as np

from pong_mcts.kernels.compiled import LANES, add_product, add_to, compiled, dot, load, zeros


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
