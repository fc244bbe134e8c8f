import json

import datasets
import numpy as np
import pytest
import torch

import pong_mcts
from pong_mcts.errors import DataError, UsageError
from pong_mcts.run.fit import train_run
from pong_mcts.train.methods.pc import ProcedureCloning, ProcedureConfig, ProcedurePolicy, Thoughts


@pytest.fixture(scope="module")
def rows(short_games):
    return pong_mcts.load(short_games, split="train").with_format("numpy")


def test_lines_are_cut_or_padded_alike_by_the_loader_and_by_collating(short_games, rows):
    loader = pong_mcts.make_loader(short_games, batch_size=1, window=130, shuffle=False)
    wanted = [[*line, *[-1] * 8][:8] for line in rows[:130]["search_path"]]
    assert next(iter(loader)).search_paths[0].tolist() == wanted
    assert pong_mcts.collate_sequences([rows[:130]]).search_paths[0].tolist() == wanted
    with pytest.raises(DataError, match="'search_path' must be a list of actions"):
        pong_mcts.collate_steps([rows[0] | {"search_path": [9]}])


@pytest.mark.parametrize("procedure", ["search", "future"])
def test_the_targets_are_the_procedure_from_its_deepest_step_back(rows, procedure, monkeypatch):
    steps = rows[60:65]
    lines = [[1, 2, 3, 4], [0], [0], [0], [0]]
    batch = pong_mcts.collate_sequences([steps | {"search_path": lines}])
    cells = torch.tensor(steps["hidden_state"]).reshape(5, 64, 36).mT
    line = 50 * torch.eye(7)[[6, 4, 3, 2]]  # The line's first action is the move itself.
    right = line if procedure == "search" else cells[[4, 3, 2, 1]]
    policy, part = (
        ProcedurePolicy(ProcedureConfig(procedure)),
        "latent" if procedure == "future" else "pv",
    )

    def losses(predicted):
        thoughts = Thoughts(cells[:1], predicted[None], torch.zeros(1, 6))
        monkeypatch.setattr(policy, "think", lambda _: thoughts)
        terms = ProcedureCloning(procedure=procedure).losses(policy, batch, 0)
        return {name: term.mean for name, term in terms.items()}

    assert losses(right)["latent"] == 0 and losses(right)[part] < 1e-9
    assert losses(right.flip(0))[part] > 1e-6
    assert losses(right)["action"] == pytest.approx(np.log(6))


@pytest.mark.slow
def test_procedure_cloning_learns_the_latent_the_pv_and_the_action(whole_games, tmp_path):
    pong_mcts.fit("pc", whole_games, out=tmp_path, steps=100, batch=48, pv_weight=0.5)
    curve = json.loads((tmp_path / "curve.json").read_text())
    for name in ("latent", "pv", "action"):
        assert np.mean([point[name] for point in curve[-10:]]) < 0.9 * curve[0][name]
    assert pong_mcts.evaluate(pong_mcts.load_agent(tmp_path), 1, max_steps=9).lengths == [9]


def test_imported_data_trains_on_its_next_hidden_states(cli, short_games, tmp_path):
    pong_mcts.export(short_games, tmp_path / "theirs.safetensors")
    pong_mcts.import_file(tmp_path / "theirs.safetensors", tmp_path / "data")
    options = tmp_path / "data", "--out", tmp_path / "run", "--steps", 2
    assert "['search_path']" in cli("train", "pc", *options, "--procedure", "search")[2]
    assert "'behaviour_logprob']" in cli("train", "impala", *options)[2]
    for name in ("bc", "pc"):
        assert "no choice to learn" in cli("train", name, *options, "--labels", "choice")[2]
    assert not (tmp_path / "run").exists()
    assert cli("train", "pc", *options)[0] == 0
    assert pong_mcts.load_agent(tmp_path / "run").policy.config.procedure == "future"


def test_the_future_refuses_a_pv_weight_unless_a_stored_run_has_it(short_games, tmp_path):
    options = {"steps": 1, "batch": 4, "procedure": "future"}
    with pytest.raises(UsageError, match="pv_weight would do nothing"):
        pong_mcts.fit("pc", short_games, out=tmp_path, pv_weight=0.5, **options)
    train_run("pc", short_games, tmp_path, options, stored={"pv_weight": 0.5})
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["pv_weight"] == 0.5


def test_data_without_hidden_states_is_refused(rows, tmp_path):
    splits = datasets.DatasetDict(train=rows.remove_columns("hidden_state"))
    with pytest.raises(DataError, match=r"needs the columns \['hidden_state'\]"):
        pong_mcts.fit("pc", splits, out=tmp_path)
