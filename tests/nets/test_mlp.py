"""The small networks' inputs and their compiled sampler, against the plain formulas."""

import numpy as np
import pytest
import torch
from torch import nn

from pong_mcts.nets.mlp import Sampler, mlp, waves


def test_waves_are_sines_and_cosines_at_three_frequencies():
    numbers = np.random.default_rng(0).uniform(-3, 3, (50, 2)).astype(np.float32)
    angles = [np.pi * frequency * numbers.astype(float) for frequency in (1, 2, 4)]
    wanted = np.hstack([2 * numbers, *np.sin(angles), *np.cos(angles)])
    assert waves(numbers) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "inputs", "width", "classes"), [(333, 7, 10, 33), (64, 99, 64, 3), (1, 5, 8, 1)]
)
@pytest.mark.parametrize("min_ratio", [0.03, 0.5])
def test_the_sampler_inverts_the_distribution_of_the_likely_outcomes(
    rows, inputs, width, classes, min_ratio
):
    torch.manual_seed(0)
    network = nn.Sequential(mlp(inputs, width, width), nn.Linear(width, classes))
    for weight in network.requires_grad_(False).parameters():
        weight += 0.3 * torch.randn_like(weight)
    given, noise = torch.randn(rows, inputs), torch.rand(rows).numpy()
    outcomes, wanted = 10.0 * np.arange(classes), []
    for probabilities, uniform in zip(network(given).softmax(1).numpy(), noise, strict=True):
        sums = np.cumsum(probabilities * (probabilities >= min_ratio * probabilities.max()))
        wanted.append(outcomes[sums.searchsorted(uniform * sums[-1], "right")])
    assert Sampler(network, outcomes, min_ratio)(given.numpy(), noise).tolist() == wanted
