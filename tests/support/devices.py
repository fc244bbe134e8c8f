"""Checks that an accelerator gives the CPU's answers, for the stand-in device and for CUDA.

They write runs into the current folder, and must be called inside `comparable`.
"""

import json
import math
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from own_methods import Rows
from releases import assert_same_weights

import pong_mcts
from pong_mcts.errors import TrainingError
from pong_mcts.nets import optimiser
from pong_mcts.train.methods import find_method

SIZES = {"config": "light", "steps": 3, "batch": 8, "games": 1, "sparse_encoder": False}
SETTINGS = {
    "pc": {"config": "default"},
    "impala": {"rollout": 4},
    "iql": {"shared_trunk": True},
    "dt": {"width": 16},
    "muzero": {"simulations": 2},
    "dyna": {"bfloat16": False, "games": 8},
}
SELF_TAUGHT = {"teacher": "none", "steps": 6, "num_envs": 2, "segment": 3, "reanalysed": 1}
SELF_TAUGHT |= {"updates": 1, "batch": 4, "simulations": 2, "sparse_encoder": False}
ROUNDING = 2e-4  # An update changes a weight by about 1e-3.


@contextmanager
def comparable():
    """A checkpoint after every second update, short rounds, and convolutions in full float32."""
    with pytest.MonkeyPatch.context() as changes:
        changes.setattr("pong_mcts.train.method._SAVE_EVERY", 2)
        for name in ("muzero", "dyna"):
            changes.setattr(find_method(name), "ROUND", 2)
        changes.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield


class Dropping(Rows):
    def forward(self, stacks):
        return torch.nn.functional.dropout(super().forward(stacks), 0.5, self.training)


def seeded(kind):
    torch.manual_seed(0)
    return kind(9)


def fit(method, data, out, watch=lambda: None, spoil=None, **options):
    """Train, with a loss of NaN in update number `spoil`. Returns `watch()` at each update."""
    seen = []

    def descend(chosen, loss, *rest):
        seen.append(watch())
        optimiser.descend(chosen, loss * (math.nan if len(seen) == spoil else 1), *rest)

    with patch("pong_mcts.train.method.descend", descend):
        try:
            pong_mcts.fit(method, data, out=out, **SIZES | SETTINGS.get(method, {}) | options)
        except TrainingError as error:
            assert spoil and "the loss is nan" in str(error)
        else:
            assert not spoil
    return seen


def curve_of(run):
    return [[*point.values()] for point in json.loads(Path(run, "curve.json").read_text())]


def assert_plays_alike(agent, other):
    stacks = np.random.default_rng(0).integers(255, size=(2, 4, 96, 96, 3), dtype=np.uint8)
    found, wanted = (player.act(stacks, [None, None]) for player in (agent, other))
    np.testing.assert_allclose(found.probabilities, wanted.probabilities, atol=1e-4)


def check_method(name, data, device, watch):
    """Stopped after its checkpoint and resumed, it ends where an unbroken run on the CPU does.

    Returns `watch()` at the first two updates on the device.
    """
    fit(name, data, f"{name}-cpu")
    first, second, _ = fit(name, data, name, watch, spoil=3, device=device)
    assert len(fit(name, data, name, device=device, resume=True)) == 1
    assert_same_weights(name, f"{name}-cpu", ROUNDING)
    np.testing.assert_allclose(curve_of(name), curve_of(f"{name}-cpu"), rtol=1e-3, atol=1e-5)

    player = find_method(name).model_construct().player(pong_mcts.load_network(name))
    options = {"simulations": 3} if name == "muzero" else {"temperature": 1}
    moved = pong_mcts.load_agent(player.to(device), **options)
    assert_plays_alike(moved, pong_mcts.load_agent(name, **options))
    return first, second


def check_dropout(data, device):
    """A resumed run drops the units that an unbroken run with a callback drops."""
    steps = []
    watched = {"callback": lambda step, _: steps.append(step)}
    fit("bc", data, "whole", network=seeded(Dropping), device=device, **watched)
    fit("bc", data, "halves", spoil=3, network=seeded(Dropping), device=device)
    fit("bc", data, "halves", network=Dropping(9), resume=True, device=device)
    assert_same_weights("halves", "whole")
    assert steps == [1, 2, 3]


def check_own_network(data, device):
    """`pc` adds layers of its own to a user's network."""
    fit("pc", data, "own", network=seeded(Rows), steps=2)
    agents = (
        pong_mcts.load_agent("own", network=Rows(9).to(where), temperature=1)
        for where in (device, "cpu")
    )
    assert_plays_alike(*agents)


def check_self_taught(device):
    for where in (device, "cpu"):
        pong_mcts.fit("expert", out=f"self-taught-{where}", device=where, **SELF_TAUGHT)
    assert_same_weights(f"self-taught-{device}", "self-taught-cpu", ROUNDING)
