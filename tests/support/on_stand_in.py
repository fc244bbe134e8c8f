"""What `test_stand_in_device.py` runs in one process with the stand-in device."""

import json
import math
import os
import sys
import traceback
from collections import Counter
from itertools import pairwise
from pathlib import Path
from threading import current_thread, main_thread
from unittest.mock import patch

import numpy as np
import stand_in
import torch
from own_methods import SELF_TAUGHT, OwnNetwork, Rows
from releases import assert_same_weights

import pong_mcts
from pong_mcts.errors import TrainingError
from pong_mcts.train import curve, logger, loop, optimiser
from pong_mcts.train.backlog import Backlog
from pong_mcts.train.methods import METHODS, find_method
from pong_mcts.train.run import pick_device

DEVICE = "standin"
SIZES = {"config": "light", "steps": 3, "batch": 8, "games": 1, "sparse_encoder": False}
SETTINGS = {
    "pc": {"config": "default"},
    "impala": {"rollout": 4},
    "iql": {"shared_trunk": True},
    "dt": {"width": 16},
    "muzero": {"simulations": 2},
}
ROUNDING = 2e-4  # An update changes a weight by about 1e-3.


class Dropping(Rows):
    def forward(self, stacks):
        return torch.nn.functional.dropout(super().forward(stacks), 0.5, self.training)


def seeded(kind):
    torch.manual_seed(0)
    return kind(9)


def fit(method, out, spoil=None, **options):
    """Train, with a loss of NaN in update number `spoil`. Returns `events` at each update."""
    seen = []

    def descend(chosen, loss, *rest):
        seen.append(stand_in.events.copy())
        optimiser.descend(chosen, loss * (math.nan if len(seen) == spoil else 1), *rest)

    with patch.object(loop, "descend", descend):
        try:
            pong_mcts.fit(method, DATA, out=out, **SIZES | SETTINGS.get(method, {}) | options)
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


def method_case(name):
    """Stopped after its checkpoint and resumed, it ends where an unbroken run on the CPU does."""
    fit(name, f"{name}-cpu")
    first, second, _ = fit(name, name, spoil=3, device=DEVICE)
    assert len(fit(name, name, device=DEVICE, resume=True)) == 1
    assert_same_weights(name, f"{name}-cpu", ROUNDING)
    np.testing.assert_allclose(curve_of(name), curve_of(f"{name}-cpu"), rtol=1e-3, atol=1e-5)

    player = find_method(name).model_construct().player(pong_mcts.load_network(name))
    options = {"simulations": 3} if name == "muzero" else {"temperature": 1}
    moved = pong_mcts.load_agent(player.to(DEVICE), **options)
    assert_plays_alike(moved, pong_mcts.load_agent(name, **options))
    return {"waits": (second - first)["waits"]}


def backlog_case():
    """The loop reads the losses of several updates at once, and ahead of each checkpoint."""
    threads, pin = set(), torch.Tensor.pin_memory
    options = {"device": DEVICE, "steps": 9, "checkpoint_every": 7}
    with (
        patch.object(logger, "_SAVE_EVERY", 500),
        patch.object(Backlog, "CAPACITY", 4),
        patch.object(torch.Tensor, "pin_memory", lambda x: threads.add(current_thread()) or pin(x)),
    ):
        seen = fit(OwnNetwork, "backlog", **options)
        fit(OwnNetwork, "spoiled", spoil=6, **options)
    assert threads and main_thread() not in threads
    assert [n for n, (a, b) in enumerate(pairwise(seen), 1) if (b - a)["waits"]] == [4, 7]
    fit(OwnNetwork, "at-once", steps=9)
    np.testing.assert_allclose(curve_of("backlog"), curve_of("at-once"), rtol=1e-4)
    assert not [*Path("spoiled").rglob("*.safetensors")]


def dropout_case():
    """On the second device, whose generator is not the current one, and with a callback."""
    options, steps = {"device": f"{DEVICE}:1"}, []
    fit("bc", "whole", network=seeded(Dropping), callback=lambda n, _: steps.append(n), **options)
    fit("bc", "halves", spoil=3, network=seeded(Dropping), **options)
    fit("bc", "halves", network=Dropping(9), resume=True, **options)
    assert_same_weights("halves", "whole")
    assert steps == [1, 2, 3] and stand_in.backend.current == 0


def own_network_case():
    """`pc` adds layers of its own to a user's network."""
    fit("pc", "own", network=seeded(Rows), steps=2)
    agents = (
        pong_mcts.load_agent("own", network=Rows(9).to(device), temperature=1)
        for device in (DEVICE, "cpu")
    )
    assert_plays_alike(*agents)


def self_taught_case():
    settings = SELF_TAUGHT | {"steps": 6, "sparse_encoder": False}
    for device in (DEVICE, "cpu"):
        pong_mcts.fit("expert", out=f"self-taught-{device}", device=device, **settings)
    assert_same_weights(f"self-taught-{DEVICE}", "self-taught-cpu", ROUNDING)


def rank_case():
    """The second rank of a machine leaves the first rank's device alone."""
    before = stand_in.events.copy()
    with (
        patch.dict(os.environ, TORCHELASTIC_RUN_ID="1", LOCAL_RANK="1"),
        stand_in.backend.device(0),
    ):
        torch.ones(1).to(pick_device(DEVICE))
    assert [event for event in stand_in.events - before if "opened" in event] == ["opened 1"]


def stand_in_case():
    """The stand-in itself notices what a GPU would."""
    there, before = torch.ones(2, device=DEVICE), Counter(stand_in.events)
    for mistake in (lambda: there + torch.ones(2), there.numpy):
        with np.testing.assert_raises((RuntimeError, TypeError)):
            mistake()
    _ = there.sum().item(), there.tolist(), there[there > 0], torch.ones(2).to(DEVICE)
    assert (stand_in.events - before)["waits"] == 4


def outcome(case, *args):
    try:
        return case(*args) or {}
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    DATA = sys.argv[1]
    curve.Curve._plot, logger._SAVE_EVERY, find_method("muzero").ROUND = lambda *_: None, 2, 2
    outcomes = {name: outcome(method_case, name) for name in METHODS}
    for case in (
        backlog_case,
        dropout_case,
        own_network_case,
        self_taught_case,
        rank_case,
        stand_in_case,
    ):
        outcomes[case.__name__.removesuffix("_case")] = outcome(case)
    print(json.dumps(outcomes))
