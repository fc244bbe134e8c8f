"""What `test_stand_in_device.py` runs in one process with the stand-in device."""

import json
import os
import sys
import traceback
from collections import Counter
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from threading import current_thread, main_thread
from unittest.mock import patch

import devices
import numpy as np
import stand_in
import torch
from own_methods import OwnNetwork
from torch.utils._pytree import tree_map

from pong_mcts.nets.modules import pick_device
from pong_mcts.nets.optimiser import Backlog
from pong_mcts.nets.recurrent import get_lstm
from pong_mcts.train.methods import METHODS
from pong_mcts.train.stage import Curve

DEVICE = "standin"


def fit(method, out, **options):
    return devices.fit(method, DATA, out, stand_in.events.copy, **options)


def method_case(name):
    first, second = devices.check_method(name, DATA, DEVICE, stand_in.events.copy)
    return {"waits": (second - first)["waits"]}


def cores_case():
    """A recurrent core gives the CPU's answers on padded games with resets, and does not wait."""
    torch.manual_seed(0)
    inputs, lengths, resets = torch.randn(5, 3, 4), torch.tensor([5, 0, 3]), torch.rand(5, 3) < 0.3
    inputs[3:, 1:] = torch.nan
    for kind in ("normal", "pytorch", "gru"):
        core = get_lstm(kind, 4, 6, num_layers=2)
        wanted = core(inputs, None, False, lengths=lengths, resets=resets)
        moved = {"lengths": lengths.to(DEVICE), "resets": resets.to(DEVICE)}
        found = deepcopy(core).to(DEVICE)(inputs.to(DEVICE), None, False, **moved)
        torch.testing.assert_close(tree_map(torch.Tensor.cpu, found), wanted)
        for method in ("bc", "impala"):
            first, second = fit(method, f"{method}-{kind}", core=kind, device=DEVICE, steps=2)
            assert not (second - first)["waits"], (method, kind)


def backlog_case():
    """The loop reads the losses of several updates at once, and ahead of each checkpoint."""
    threads, pin = set(), torch.Tensor.pin_memory
    options = {"device": DEVICE, "steps": 9, "checkpoint_every": 7}
    with (
        patch("pong_mcts.train.method._SAVE_EVERY", 500),
        patch.object(Backlog, "CAPACITY", 4),
        patch.object(torch.Tensor, "pin_memory", lambda x: threads.add(current_thread()) or pin(x)),
    ):
        seen = fit(OwnNetwork, "backlog", **options)
        fit(OwnNetwork, "spoiled", spoil=6, **options)
    assert threads and main_thread() not in threads
    assert [n for n, (a, b) in enumerate(pairwise(seen), 1) if (b - a)["waits"]] == [4, 7]
    fit(OwnNetwork, "at-once", steps=9)
    np.testing.assert_allclose(devices.curve_of("backlog"), devices.curve_of("at-once"), rtol=1e-4)
    assert not [*Path("spoiled").rglob("*.safetensors")]


def dropout_case():
    """On the second device, whose generator is not the current one."""
    devices.check_dropout(DATA, f"{DEVICE}:1")
    assert stand_in.backend.current == 0


def own_network_case():
    devices.check_own_network(DATA, DEVICE)


def self_taught_case():
    devices.check_self_taught(DEVICE)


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
    cases = [
        backlog_case,
        cores_case,
        dropout_case,
        own_network_case,
        self_taught_case,
        rank_case,
        stand_in_case,
    ]
    with devices.comparable(), patch.object(Curve, "_plot"):
        outcomes = {name: outcome(method_case, name) for name in METHODS}
        outcomes |= {case.__name__.removesuffix("_case"): outcome(case) for case in cases}
    print(json.dumps(outcomes))
