"""A function's run is seeded, and the module that it returns plays again without being trained."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from tracker import SHORT, Tracker

import pong_mcts
from pong_mcts.benchmark.modules import LAYOUT_FILE, keep_module, kept_module
from pong_mcts.nets.checkpoint import read_tensors, write_tensors

CALLS, SCALE = [], {"by": 1.0}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CALLS.clear()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8), nn.Dropout(), nn.ReLU())
        self.core, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 6)
        self.register_buffer("shift", torch.randn(6), persistent=False)
        self.offset, self.squash, self.shape = np.random.rand(6), torch.tanh, (1, 2)

    def forward(self, stacks):
        hidden = self.core(self.body(stacks[..., 1].float().mean(3) / 255))[0][:, -1]
        return SCALE["by"] * self.squash(self.head(hidden)) + self.shift + torch.tensor(self.offset)


def make(task, seed):
    network = Net()
    network(torch.zeros(1, 4, 96, 96, 3))
    return network


def test_a_module_is_rebuilt_whole_or_not_at_all(tmp_path, monkeypatch):
    network, stacks = make("replay", 0).eval(), torch.randint(256, (3, 4, 96, 96, 3))
    assert keep_module(tmp_path, network, make)
    assert torch.equal(kept_module(tmp_path, make)(stacks), network(stacks))
    with monkeypatch.context() as patch:
        patch.setitem(SCALE, "by", 2.0)
        assert kept_module(tmp_path, make) is None

    state, _ = read_tensors(tmp_path / LAYOUT_FILE)
    state["layout"][1] = "pathlib:PosixPath"
    write_tensors(tmp_path / LAYOUT_FILE, state, {})
    assert kept_module(tmp_path, make) is None


def test_more_games_are_played_by_the_kept_weights():
    def mine(task, seed):
        CALLS.append(seed)
        return Tracker(1 - 2 * seed)

    pong_mcts.run_benchmark(mine, "replay", 2, out="out", episodes=1, max_steps=2)
    shutil.move("out", "moved")
    found = pong_mcts.run_benchmark(mine, "replay", 2, out="moved", **SHORT)
    assert CALLS == [0, 1] and found.methods["mine"].cells["replay"].mean_return.value == -0.5
    pong_mcts.load_agent("moved/replay-1", network=(network := Tracker()))
    assert network.gain == -1


def test_a_class_that_the_function_defines_is_trained_again():
    def mine(task, seed):
        class Inner(Tracker):
            pass

        CALLS.append(seed)
        return Inner(1)

    for steps in (2, 70):
        pong_mcts.run_benchmark(mine, "replay", 1, out="out", episodes=1, max_steps=steps)
    assert CALLS == [0, 0] and len([*Path("out/replay-0/scores").iterdir()]) == 2
    assert pong_mcts.compare("out").methods["mine"].cells["replay"].mean_return.value == 0


def test_a_function_is_seeded_and_the_callers_streams_go_on():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed_all(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return draws

    def mine(task, seed):
        CALLS.append(draws())
        return "random"

    wanted = [seed_all(seed)() for seed in (3, 4, 9)]
    seed_all(9)
    pong_mcts.run_benchmark(mine, "replay", [3, 4], out="out", episodes=1, max_steps=1)
    assert [*CALLS, draws()] == wanted
