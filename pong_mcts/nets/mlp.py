"""Small networks on object positions: their inputs' encoding, their training, and sampling."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.kernels.compiled import LANES, add_product, add_to, compiled_loosely, load, zeros
from pong_mcts.nets.optimiser import Muon, descend, learning_rate
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import NUM_ACTIONS

BATCH, LEARNING_RATE = 512, 1e-2
TYPICAL_MOVE = 4.0  # In pixels a step. It scales the networks' inputs.

_MOST_EPOCHS = 32
_NORM_EPSILON = 1e-5
_TOGETHER = 4  # The outputs that `_linear` sums at once.


def waves(numbers: np.ndarray) -> np.ndarray:
    """`[B, 7 * n]`: `n` numbers of about -1 to 1, with Fourier features to learn sharp edges."""
    rows = np.ascontiguousarray(numbers.reshape(len(numbers), -1).T)
    sines, cosines = [np.sin(np.pi * rows)], [np.cos(np.pi * rows)]
    for _ in range(2):  # Each doubles the angle, which is cheaper than another sine.
        cosines.append(1 - 2 * sines[-1] * sines[-1])
        sines.append(2 * sines[-1] * cosines[-2])
    return np.concatenate([2 * rows, *sines, *cosines]).T


def joined(*parts: np.ndarray) -> np.ndarray:
    """float32 `[B, D]`, from parts `[B, ...]`. What is NaN, because it is unseen, becomes 0."""
    # Here and in `waves` the batch is last in memory, so that every operation is on long runs.
    rows = [part.reshape(len(part), -1).T for part in parts]
    out = np.empty((sum(map(len, rows)), len(parts[0])), np.float32)
    torch.from_numpy(np.concatenate(rows, out=out)).nan_to_num_()
    return out.T


def one_hot(actions: np.ndarray) -> np.ndarray:
    """bool `[B, n * A]`, from `[B, n]`."""
    return (actions.T[:, None] == np.arange(NUM_ACTIONS)[:, None]).reshape(-1, len(actions)).T


def mlp(inputs: int, *widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, width in zip((inputs, *widths), widths, strict=False):
        layers += nn.Linear(before, width), nn.LayerNorm(width), nn.ReLU()
    return nn.Sequential(*layers)


def train(
    network: nn.Module,
    loss: Callable[[Tensor], Tensor],
    weights: Tensor,
    title: str,
    updates: int,
    weight_decay: float,
    rate: float = LEARNING_RATE,
) -> None:
    """Minimise `loss(rows)`, on batches of rows that are drawn in proportion to `weights`."""
    updates = min(updates, math.ceil(_MOST_EPOCHS * len(weights) / BATCH))
    optimiser = Muon(network, weight_decay, newton_schulz_steps=3)
    batches = torch.multinomial(weights, updates * BATCH, replacement=True).view(updates, BATCH)
    with torch.enable_grad():
        for step, rows in enumerate(progress_bar(title, updates, "update", iterable=batches)):
            descend(optimiser, loss(rows), learning_rate(rate, step, updates))
    network.requires_grad_(False)


def draw(weights: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """An index for each row of `weights`, by inverting its distribution at uniform `noise`."""
    sums = weights.cumsum(1)
    return (sums[:, :-1] <= noise[:, None] * sums[:, -1:]).sum(1)


class Sampler:
    """Draws from a classifier: an `mlp` of one width, and a linear layer that gives logits.

    It is compiled, because torch spends longer on the norms and the softmax than on the layers.

    Args:
        outcomes: What each logit stands for.
        min_ratio: Outcomes below this fraction of the likeliest one's probability are never drawn.
    """

    def __init__(self, network: nn.Module, outcomes: np.ndarray, min_ratio: float) -> None:
        modules, self._outcomes, self._min_ratio = [*network.modules()], outcomes, min_ratio
        layers = [torch.column_stack([m.weight, m.bias]) for m in modules if type(m) is nn.Linear]
        norms = [torch.stack([m.weight, m.bias]) for m in modules if type(m) is nn.LayerNorm]
        self._layers = tuple(F.pad(x, (0, 0, 0, -len(x) % _TOGETHER)).numpy() for x in layers)
        self._norms = torch.stack(norms).numpy()

    def __call__(self, inputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """`[B]` outcomes, from float32 `inputs` `[B, D]` and uniform `noise` `[B]`."""
        columns, noise = np.ascontiguousarray(inputs.T), np.ascontiguousarray(noise)
        return self._outcomes[
            _sample(self._layers, self._norms, len(self._outcomes), self._min_ratio, columns, noise)
        ]


@compiled_loosely
def _sample(
    layers: tuple[np.ndarray, ...],
    norms: np.ndarray,
    classes: int,
    min_ratio: float,
    inputs: np.ndarray,
    noise: np.ndarray,
) -> np.ndarray:
    """A class for each column of `inputs` `[D, B]`. `LANES` columns pass the network together."""
    drawn, height = np.empty(len(noise), np.int64), max(len(inputs), len(layers[0]), classes)
    x, y = np.zeros((2, height + _TOGETHER, LANES), np.float32)
    for first in range(0, len(noise), LANES):
        count = min(LANES, len(noise) - first)
        for row in range(len(inputs)):
            source = inputs[row, first:]
            for b in range(count):
                x[row, b] = source[b]
        for depth in range(len(norms)):
            _linear(layers[depth], x, y)
            _normalise(norms[depth], y, x)
        _linear(layers[-1], x, y)
        _draw(y[:classes], min_ratio, noise[first : first + count], drawn[first:])
    return drawn


@compiled_loosely
def _linear(layer: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """`out = layer @ x`, where the last column of `layer` is its bias."""
    x[layer.shape[1] - 1] = 1
    out[: len(layer)] = 0
    for j in range(0, len(layer), _TOGETHER):
        a = b = c = d = zeros(out)
        for k in range(layer.shape[1]):
            row = load(x, k, 0)
            a, b = add_product(a, layer, j, k, row), add_product(b, layer, j + 1, k, row)
            c, d = add_product(c, layer, j + 2, k, row), add_product(d, layer, j + 3, k, row)
        for offset, total in enumerate((a, b, c, d)):
            add_to(out, j + offset, 0, total)


@compiled_loosely
def _normalise(norm: np.ndarray, x: np.ndarray, out: np.ndarray) -> None:
    """A layer norm with the scales and shifts `norm`, and a ReLU."""
    width, lanes = norm.shape[1], x.shape[1]
    mean, square = np.zeros((2, lanes), np.float32)
    for j in range(width):
        for b in range(lanes):
            mean[b] += x[j, b]
            square[b] += x[j, b] * x[j, b]
    for b in range(lanes):
        mean[b] /= width
        square[b] = 1 / math.sqrt(max(square[b] / width - mean[b] ** 2, 0) + _NORM_EPSILON)
    for j in range(width):
        scale, shift = norm[0, j], norm[1, j]
        for b in range(lanes):
            out[j, b] = max((x[j, b] - mean[b]) * square[b] * scale + shift, np.float32(0))


@compiled_loosely
def _draw(logits: np.ndarray, min_ratio: float, noise: np.ndarray, drawn: np.ndarray) -> None:
    """`draw` from the likely classes of each column of `logits` `[classes, LANES]`."""
    top = logits[0].copy()
    for j in range(len(logits)):
        for b in range(len(top)):
            top[b] = max(top[b], logits[j, b])
    likely, sums = np.zeros(len(logits), np.int64), np.zeros(len(logits), np.float32)
    for b in range(len(noise)):
        count, total, least = 0, np.float32(0), top[b] + np.float32(math.log(min_ratio))
        for j in range(len(logits)):
            if logits[j, b] >= least:
                total += math.exp(logits[j, b] - top[b])
                likely[count], sums[count] = j, total
                count += 1
        chosen = 0
        while chosen < count - 1 and sums[chosen] <= noise[b] * total:
            chosen += 1
        drawn[b] = likely[chosen]
