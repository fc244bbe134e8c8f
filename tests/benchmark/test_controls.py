"""The controls of the experiment on hidden states must not see those states."""

from dataclasses import replace

import pytest
import torch
from oracles import ROOT


@pytest.mark.parametrize("name", ["pc-random", "pc-positions"])
def test_a_control_has_a_target_that_ignores_the_hidden_states(name, short_games, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from results.plan import CONTROLS

    method = CONTROLS[name](procedure="search", batch=8)
    batch = next(iter(method.loader()(short_games, frame_stack=4)))

    def losses(batch):
        torch.manual_seed(0)
        network = method.network(None)
        method.calibrate(network, [batch])
        prepared = method.prepare(network, method.to_device(batch, torch.device("cpu")))
        return {key: term.mean.item() for key, term in method.losses(network, prepared, 0).items()}

    found = losses(batch)
    assert found == losses(replace(batch, hidden_states=torch.randn_like(batch.hidden_states)))
    assert found["latent" if name == "pc-random" else "positions"] > 0.01
