"""A method owns its network, optimiser and agent, and any ordinary module can be trained."""

import json
import math
import shutil

import datasets
import numpy as np
import pytest
import q_method
import torch
from q_method import QLearner, Rows
from torch import nn

import pong_mcts
from pong_mcts import fit, load_agent, load_network
from pong_mcts.errors import CheckpointError, PongError, TrainingError
from pong_mcts.nets import optimiser
from pong_mcts.run.run import Run

SMALL = {"steps": 3, "batch": 16}
STACKS = np.random.default_rng(0).integers(256, size=(8, 4, 96, 1, 3), dtype=np.uint8).repeat(96, 3)


def actions(agent):
    return agent.act(STACKS, [None] * 8).probabilities.argmax(1).tolist()


def test_it_plays_by_its_own_agent_with_the_settings_it_was_trained_with(short_games, tmp_path):
    fit(QLearner, short_games, out=tmp_path / "run", shifts=(1, 1), **SMALL)
    network = load_network(tmp_path / "run", method=QLearner)
    assert not torch.equal(network.target.weight, network.online.weight)
    wanted = ((network.target(torch.from_numpy(STACKS)).argmax(1) + 2) % 6).tolist()
    alone = shutil.copy(tmp_path / "run/model.safetensors", tmp_path / "alone.safetensors")
    assert actions(load_agent(alone, method=QLearner)) == wanted
    with pytest.raises(CheckpointError, match=r"method=QLearner.*--method FILE.py:QLearner"):
        load_agent(alone)
    with pytest.raises(CheckpointError, match="by the method QLearner, not by Other"):
        load_agent(alone, method=type("Other", (pong_mcts.Method,), {"losses": lambda *_: {}}))


def test_its_optimiser_keeps_its_learning_rate_and_resumes(short_games, tmp_path, monkeypatch):
    fit(QLearner, short_games, out=tmp_path / "one", steps=1, batch=16, step_size=0.125)
    torch.manual_seed(0)
    moved = load_network(tmp_path / "one", method=QLearner).online.bias - Rows().bias
    # Adam's first step is its learning rate, which is 1 / 1.1 of the way through the warm-up.
    assert moved.abs().max().item() == pytest.approx(0.125 / 1.1, rel=1e-3)
    assert Run.open(tmp_path / "one").identity.settings["optimiser_class"] == "Adam"

    fit(QLearner, short_games, out=tmp_path / "whole", **SMALL)
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 1)
    with monkeypatch.context() as patch, pytest.raises(TrainingError):
        scales = iter([1, math.nan])
        patch.setattr(
            "pong_mcts.train.method.descend",
            lambda o, x, *r: optimiser.descend(o, x * next(scales), *r),
        )
        fit(QLearner, short_games, out=tmp_path / "broken", **SMALL)
    fit(QLearner, short_games, out=tmp_path / "broken", resume=True, **SMALL)
    whole, broken = (tmp_path / run / "model.safetensors" for run in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()


def test_the_commands_take_it_as_a_file_and_a_class(cli, short_games, tmp_path):
    code, run = f"{q_method.__file__}:QLearner", tmp_path / "run"
    options = "--steps", 2, "--batch", 8, "--shifts", "[1, 2]", "--no-sparse-encoder"
    assert cli("train", code, short_games, "--out", run, *options)[0] == 0
    settings = Run.open(run).identity.settings
    assert (settings["shifts"], settings["sparse_encoder"]) == ([1, 2], False)
    played = cli("eval", run, "--method", code, "--episodes", 2, "--max-steps", 3, "--json")
    assert json.loads(played[1])["lengths"] == [3, 3]
    games = tmp_path / "games"
    cli("collect", games, "--agent", run, "--method", code, "--episodes", 1, "--max-steps", 3)
    assert len(pong_mcts.load(games, "light", "train")) == 3
    assert (
        "not a subclass of `Method`" in cli("train", f"{q_method.__file__}:Rows", "--out", run)[2]
    )


class Stateful(nn.Module):
    """It has batch norm, state that is no tensor, shared weights, and a layer named `act`."""

    def __init__(self):
        super().__init__()
        self.rows, self.norm, self.act, self.updates = Rows(), nn.BatchNorm1d(6), nn.Tanh(), 0
        self.again = self.rows

    def forward(self, stacks):
        self.updates += self.training
        return self.act(self.norm(self.rows(stacks)))

    def get_extra_state(self):
        return {"updates": self.updates}

    def set_extra_state(self, state):
        self.updates = state["updates"]


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), nn.DataParallel])
def test_a_wrapped_module_with_state_loads_with_or_without_its_wrapper(short_games, tmp_path, wrap):
    rows = pong_mcts.load(short_games, "light", "train").select(range(33))  # 16, 16 and 1.
    fit("bc", rows, out=tmp_path, network=wrap(trained := Stateful()), **SMALL)
    assert trained.updates == 3
    wanted = trained.eval()(torch.from_numpy(STACKS)).argmax(1).tolist()
    for wrapper in (wrap, lambda module: module):
        assert actions(load_agent(tmp_path, network=wrapper(blank := Stateful()))) == wanted
        assert blank.updates == 3
    assert actions(load_agent(wrap(trained))) == wanted


class Quirky(nn.Module):
    """It has sparse gradients and an empty parameter, and squeezes a batch of one."""

    def __init__(self):
        super().__init__()
        self.rows, self.table = nn.Linear(96, 6), nn.Embedding(256, 6, sparse=True)
        self.empty = nn.Parameter(torch.zeros(0, 3))

    def forward(self, stacks):
        scores = self.rows(stacks[:, -1, :, 0, 1] / 255) + self.table(stacks[:, 0, 0, 0, 0].long())
        return (scores + self.empty.sum()).squeeze()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_with_quirks_gets_a_target_network_and_plays(short_games, tmp_path):
    fit("cql", short_games, out=tmp_path, network=(trained := torch.jit.script(Quirky())), **SMALL)
    loaded = load_agent(tmp_path, network=Quirky())
    assert actions(loaded) == trained(torch.from_numpy(STACKS)).argmax(1).tolist()
    one, other = (pong_mcts.evaluate(p, 1, max_steps=3).logs[0].actions for p in (loaded, trained))
    assert one.tolist() == other.tolist()


class Unsaveable(Stateful):
    def get_extra_state(self):
        return {"updates": 0, "clock": object()}


class Huge(Rows):
    def __init__(self):
        super().__init__()
        self.register_buffer("backbone", torch.zeros(1).expand(2**28 + 1))


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"network": lambda *_: Unsaveable()}, "cannot be saved.*holds a object"),
        ({"network": lambda *_: Huge()}, "past the limit of 1 GiB"),
        ({"network": lambda *_: None}, "must return a torch.nn.Module"),
        ({"agent": lambda *_: 3}, "Cannot play 3"),
        ({"optimiser": lambda *_: []}, "one torch optimiser, got list"),
        ({"optimiser": lambda *_: torch.optim.SGD(Rows().parameters())}, "not in the network"),
    ],
)
def test_what_could_not_be_finished_is_refused_first(short_games, tmp_path, hooks, message):
    with pytest.raises(PongError, match=message):
        fit(type("Broken", (QLearner,), hooks), short_games, out=tmp_path / "run", **SMALL)
    assert list(tmp_path.iterdir()) == []


def test_a_task_chooses_data_and_nothing_else(small_tasks, tmp_path):
    games = pong_mcts.TASKS["medium"].games
    fit("bc", small_tasks, out=tmp_path / "task", task="medium", **SMALL)
    rows = pong_mcts.load(small_tasks, task="medium", split="train")
    both = datasets.DatasetDict(train=rows, validation=rows)
    assert fit("bc", both, out=tmp_path / "rows", **SMALL)["train_games"] == games
    task, plain = (load_network(tmp_path / run).state_dict() for run in ("task", "rows"))
    torch.testing.assert_close(task, plain, rtol=0, atol=0)


@pytest.mark.parametrize(("config", "labels"), [("medium", "choice"), ("light", "search")])
def test_the_same_rows_give_the_same_labels(all_players, tmp_path, config, labels):
    fit("bc", all_players, config=config, out=tmp_path / "folder", steps=1, batch=4)
    fit("bc", pong_mcts.load(all_players, config), out=tmp_path / "loaded", steps=1, batch=4)
    assert {Run.open(run).identity.settings["labels"] for run in tmp_path.iterdir()} == {labels}
