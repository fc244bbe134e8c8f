"""What releases 0.3.0 and 0.4.0 stored opens and plays as it did, and their runs resume."""

import json
import shutil
from pathlib import Path

import pytest
from own_methods import OwnNetwork, Rows, WeightedCloning
from releases import assert_goes_on_from_its_loader_state, assert_same_weights, stored_by

import pong_mcts
from pong_mcts.train.methods import find_method

pytestmark = pytest.mark.slow

ROUNDING = 2e-4  # After three updates. An update changes a weight by about 1e-3.
COMMITS = {"0.3.0": "f64f5c5", "0.4.0": "eeb1510"}
# The method and the data of each stored run. Its settings come from its folder.
RUNS = {
    "bc": {"method": "bc", "config": "medium"},
    "pc": {"method": "pc", "task": "expert-small"},
    "impala": {"method": "impala", "task": "noisy"},
    "cql": {"method": "cql", "task": "replay"},
    "iql": {"method": "iql", "config": "replay"},
    "dt": {"method": "dt", "task": "medium"},
    "muzero": {"method": "muzero", "task": "replay"},
    "weighted": {"method": WeightedCloning},
    "own": {"method": OwnNetwork, "task": "replay"},
}
SMALL = {"source": "data", "episodes": 2, "max_steps": 5, "workers": 1, "steps": 3, "batch": 8}


@pytest.fixture(scope="module", params=COMMITS)
def released(request, tmp_path_factory, all_players):
    folder = tmp_path_factory.mktemp("released")
    return stored_by(COMMITS[request.param], "store_with_0_3_0_or_0_4_0.py", folder, all_players)


@pytest.fixture(autouse=True)
def there(released, monkeypatch):
    monkeypatch.setattr(find_method("muzero"), "ROUND", 1)
    monkeypatch.chdir(released)


def test_its_dataset_verifies_and_has_the_rows_that_are_made_today(all_players):
    assert pong_mcts.verify("data", workers=1).ok
    options = {"batch_size": 3, "window": 40, "hidden_states": True}
    old, new = (list(pong_mcts.make_loader(data, **options)) for data in ("data", all_players))
    assert old == new


def test_its_loader_state_and_record_open():
    assert_goes_on_from_its_loader_state(batch_size=2, window=40, seed=3)


def test_its_checkpoints_play_the_same_actions_with_the_same_probabilities(released):
    for name, (actions, logprobs) in json.loads((released / "played.json").read_text()).items():
        for options in [{"network": Rows(9)}, {"method": OwnNetwork}] if name == "own" else [{}]:
            agent = pong_mcts.load_agent(name, **options)
            (log,) = pong_mcts.evaluate(agent, 1, "sticky", max_steps=12).logs
            assert log.actions.tolist() == actions, name
            assert log.behaviour_logprobs == pytest.approx(logprobs, abs=1e-4), name


@pytest.mark.parametrize("name", RUNS)
def test_its_run_resumes_with_its_stored_settings_to_the_same_weights(small_tasks, name):
    pong_mcts.fit(source="data", out=f"{name}-stopped", resume=True, **RUNS[name])
    assert_same_weights(f"{name}-stopped", name, ROUNDING)


def test_its_self_taught_run_resumes():
    pong_mcts.fit("expert", out="self-taught-run-stopped", resume=True, teacher="none")
    assert_same_weights("self-taught-run-stopped", "self-taught-run", ROUNDING)


def test_its_online_run_resumes():
    results = pong_mcts.fit("impala", out="online-stopped", resume=True, online=True, workers=1)
    assert results["steps"] == 64


def test_its_benchmark_opens_and_goes_on(released, small_tasks, tmp_path):
    (row,) = json.loads((released / "table.json").read_text())["methods"].values()
    (now,) = pong_mcts.compare("grid").methods.values()
    assert now.cells["replay"].mean_return.value == row["cells"]["replay"]["mean_return"]["value"]
    for folder in ("grid", "grid-stopped"):
        out = shutil.copytree(folder, tmp_path / folder)
        pong_mcts.run_benchmark("cql", "replay", 3, out=out, alpha=2, **SMALL)
        (found,) = pong_mcts.compare(out).methods.values()
        assert found.cells["replay"].seeds == 3
        assert_same_weights(out / "replay-0", "grid/replay-0", ROUNDING)


def test_its_tuning_is_reused(small_tasks):
    if not Path("tuning").exists():
        pytest.skip("This release had no `tune`.")
    before, steps = json.loads(Path("tuning/tuning.json").read_text()), []
    options = SMALL | {"out": "tuning", "callback": lambda step, _: steps.append(step)}
    found = pong_mcts.tune("bc", "replay", {"lr": [0.001, 0.002]}, **options)
    assert (found.to_dict()["trials"], steps) == (before["trials"], [])
