"""`fit`, with our networks and with a user's."""

import json
import math
from functools import partial

import pytest
import torch
from torch import nn

import pong_mcts
from pong_mcts import fit, load_agent
from pong_mcts.errors import CheckpointError, ShapeError, TrainingError, UsageError
from pong_mcts.nets import optimiser
from pong_mcts.train.methods import METHODS


class Mine(nn.Module):
    def __init__(self, outputs=6, values=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout, self.values = nn.Linear(96, outputs), nn.Dropout(0.5), values
        self.register_buffer("mask", torch.tensor(-math.inf))

    def forward(self, stacks):
        outputs = self.layer(self.dropout(stacks[:, -1, :, :, 1].float().mean(2) / 255))
        return (outputs, outputs.mean(1)) if self.values else outputs


@pytest.mark.parametrize("method", METHODS)
def test_it_gives_the_run_that_the_command_gives(cli, short_games, tmp_path, method):
    results = fit(method, short_games, out=tmp_path / "a", steps=2, lr=0.01, batch=16, seed=3)
    options = "--steps", 2, "--lr", 0.01, "--batch", 16, "--seed", 3, "--out", tmp_path / "b"
    assert cli("train", method, short_games, *options)[0] == 0
    a, b = (json.loads((tmp_path / run / "run.json").read_text()) for run in "ab")
    assert a["results"] == results and a["settings"] == b["settings"]
    assert (a["settings"]["learning_rate"], a["settings"]["batch"]) == (0.01, 16)
    assert load_agent(tmp_path / "a").sha256 == load_agent(tmp_path / "b").sha256


@pytest.mark.parametrize(
    ("method", "shape"),
    [("bc", {}), ("pc", {"outputs": 20}), ("impala", {}), ("impala", {"values": True})],
)
def test_a_users_network_is_trained_resumed_and_loaded(
    short_games, tmp_path, monkeypatch, method, shape
):
    def train(out, network, **options):
        fit(method, short_games, out=tmp_path / out, network=network, steps=3, batch=16, **options)
        return network.layer.weight

    trained = train("unbroken", Mine(**shape))
    assert not torch.equal(trained, Mine(**shape).layer.weight)
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 1)
    with monkeypatch.context() as patch, pytest.raises(TrainingError):
        scales = iter([1, math.nan])
        patch.setattr(
            "pong_mcts.train.method.descend",
            lambda o, x, *r: optimiser.descend(o, x * next(scales), *r),
        )
        train("broken", Mine(**shape))
    assert torch.equal(train("broken", Mine(**shape), resume=True), trained)

    with pytest.raises(CheckpointError, match=r"network=Mine\("):
        load_agent(tmp_path / "unbroken")
    agent = load_agent(tmp_path / "unbroken", network=(blank := Mine(**shape)))
    assert torch.equal(blank.layer.weight, trained)
    assert pong_mcts.evaluate(agent, 1, max_steps=3).lengths == [3]


def test_a_method_may_bring_its_own_network_and_read_transitions(short_games, tmp_path):
    class Greedy(pong_mcts.Method):
        def loader(self):
            return partial(pong_mcts.make_transitions, batch_size=self.batch)

        def network(self, own):
            return Mine()

        def losses(self, network, batch, step):
            taken = network(batch.observations).gather(1, batch.actions[:, None])[:, 0]
            return {"error": pong_mcts.Term((taken - batch.rewards).square().mean(), len(batch))}

    assert 0 <= fit(Greedy, short_games, out=tmp_path, steps=2, batch=8)["accuracy"] < 0.6
    load_agent(tmp_path, network=(loaded := Mine()))
    assert not torch.equal(loaded.layer.weight, Mine().layer.weight)


def test_it_takes_a_loaded_split_and_a_list_of_sources(short_games, tmp_path):
    rows = pong_mcts.load(short_games, "light")
    assert fit("bc", rows, out=tmp_path / "a", steps=1)["train_games"] == [*range(8)]
    results = fit("bc", [short_games, short_games], out=tmp_path / "b", steps=1)
    assert (len(results["train_games"]), results["accuracy"]) == (16, None)
    fit("impala", [short_games, (short_games, "light")], out=tmp_path / "d", steps=1)
    assert json.loads((tmp_path / "d/run.json").read_text())["config"] == ["default", "light"]
    with pytest.raises(UsageError, match="already loaded"):
        fit("bc", rows, out=tmp_path / "c", config="mixed")


def test_a_list_of_sources_is_added_to_a_task(small_tasks, short_games, tmp_path):
    train = partial(fit, "cql", [(short_games, "light")], task="medium", out=tmp_path, steps=1)
    own = [1_000_000 + number for number in range(8)]
    assert train(batch=8)["train_games"] == pong_mcts.TASKS["medium"].games + own
    assert "task" not in train(resume=True)
    assert "task" not in json.loads((tmp_path / "run.json").read_text())["settings"]


def test_another_config_with_the_same_games_is_recorded(short_games, tmp_path):
    fit("impala", short_games, out=tmp_path, steps=1)
    assert json.loads((tmp_path / "run.json").read_text())["config"] == "default"


def test_a_few_games_are_spread_unless_the_first_are_asked_for(short_games, tmp_path):
    train = partial(fit, "bc", pong_mcts.load(short_games, "light"), steps=1, games=2)
    assert train(out=tmp_path / "a")["train_games"] == [2, 6]
    assert train(out=tmp_path / "b", spread=False)["train_games"] == [0, 1]
    assert train(out=tmp_path / "b", resume=True)["train_games"] == [0, 1]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("dqn", {}, "Unknown method 'dqn'.*bc"),
        ("bc", {"stepz": 3}, "Unknown setting 'stepz'.*steps"),
        ("bc", {"lr": 0}, "learning_rate must be greater than 0"),
        ("bc", {"window": 4}, "window would do nothing"),
        ("impala", {"batch": 9}, "multiple of 8"),
        ("bc", {"network": Mine(5)}, r"logits \[N, 6\].*\[\[2, 5\]\]"),
        ("bc", {"network": nn.Linear(3, 6)}, r"failed on stacks of frames, uint8 \[2, 4, 96"),
        ("bc", {"network": Mine(), "core": "gru"}, "leave out `core`"),
        ("expert", {}, "drop DATA"),
    ],
)
def test_a_mistake_is_named_before_a_folder_is_made(
    short_games, tmp_path, method, options, message
):
    with pytest.raises((ShapeError, UsageError), match=message):
        fit(method, short_games, out=tmp_path / "run", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_subclass_of_our_method_still_gets_whole_frames(short_games, tmp_path):
    from pong_mcts.train.methods.bc import Cloning

    shapes = []

    class Mine(Cloning):
        def losses(self, network, batch, step):
            shapes.append(batch.observations.shape[-3:])
            return super().losses(network, batch, step)

    for name, method in {"mine": Mine, "ours": "bc"}.items():
        pong_mcts.fit(method, short_games, out=tmp_path / name, steps=2, batch=8)
    assert shapes == [(96, 96, 3)] * 2
    mine, ours = (load_agent(tmp_path / run).policy.state_dict() for run in ("mine", "ours"))
    torch.testing.assert_close(mine, ours, rtol=0, atol=0)
