from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pong_mcts.nets.optimiser import Muon, orthogonalise

POLYNOMIALS = {
    3: [(7.9424, -22.2873, 15.8239), (3.6316, -2.6919, 0.5248), (2.672, -1.9698, 0.445)],
    5: [(3.4445, -4.7750, 2.0315)] * 5,
}


def by_svd(matrix, steps):
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    s = s / np.linalg.norm(s)
    for a, b, c in POLYNOMIALS[steps]:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


@given(st.integers(0, 2**31), st.integers(9, 30), st.integers(9, 30), st.sampled_from([3, 5]))
def test_singular_values_of_a_hundredth_or_more_end_near_one(seed, rows, columns, steps):
    rng = np.random.default_rng(seed)
    u, s, vt = np.linalg.svd(rng.normal(size=(rows, columns)), full_matrices=False)
    s = np.exp(rng.uniform(np.log(0.06), 0, len(s)))  # At least 0.01 of their norm.
    found = u.T @ orthogonalise(torch.tensor(u * s @ vt), steps).numpy() @ vt.T
    np.testing.assert_allclose(found, np.eye(len(s)), atol=0.33)
    np.testing.assert_allclose(found, np.diag(found.diagonal()), atol=1e-9)


@pytest.mark.parametrize("steps", [3, 5])
def test_muon_takes_the_orthogonalised_nesterov_step(steps):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 10, 2).double()
    optimiser, weight = Muon(layer, 0.1, steps, lr=0.01), layer.weight.detach().flatten(1).numpy()
    weight, momentum = weight.copy(), 0
    for _ in range(3):
        layer.weight.grad = torch.randn_like(layer.weight)
        grad = layer.weight.grad.flatten(1).numpy()
        momentum = 0.9 * momentum + 0.1 * grad
        change = 0.2 * 12**0.5 * by_svd(0.9 * momentum + 0.1 * grad, steps)
        weight = (1 - 0.01 * 0.1) * weight - 0.01 * change
        optimiser.step()
    np.testing.assert_allclose(layer.weight.detach().flatten(1), weight, atol=1e-10)


@pytest.mark.parametrize("shape", [(192, 512), (384, 128), (128, 128), (24, 48), (260, 260)])
def test_three_steps_in_float32_are_the_polynomials_of_the_singular_values(shape):
    rng = np.random.default_rng(0)
    u, s, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    matrix = u * np.logspace(0, -6, len(s)) @ vt  # As ill-conditioned as a real gradient.
    found = orthogonalise(torch.tensor(matrix).float(), 3).numpy()
    assert np.linalg.norm(found - by_svd(matrix, 3), 2) < 2e-3


class Counting(TorchDispatchMode):
    """Under a dispatch mode, the code takes the path that it takes on an accelerator."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


def stepped(sizes, steps, mode):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes).double()
    optimiser = Muon(layers, 0.1, steps, lr=0.01)
    for context in (nullcontext(), mode):
        for weight in layers.parameters():
            weight.grad = torch.randn_like(weight)
        with context:
            optimiser.step()
    return layers.state_dict()


@pytest.mark.parametrize("steps", [3, 5])
def test_the_batched_step_is_the_same_step(steps):
    sizes = [(9, 40), (30, 12), (1100, 10), (10, 1100), (3, 20)]
    batched, plain = (stepped(sizes, steps, mode) for mode in (Counting(), nullcontext()))
    torch.testing.assert_close(batched, plain, atol=1e-10, rtol=0)


def test_more_layers_take_no_more_operations():
    stepped([(9, 9)], 3, few := Counting())
    stepped([(9 + n, 30 - n) for n in range(20)], 3, many := Counting())
    assert few.count == many.count < 60
