"""What release 0.3.0 stored opens, its runs resume, and programs written for it still work."""

import json
import shutil

import pytest
from own_methods import BENCHMARK, RUNS, SELF_TAUGHT, SIZES, OwnNetwork, Rows
from releases import assert_same_weights, stored_by

import pong_mcts
from pong_mcts.train.methods import find_method

pytestmark = pytest.mark.slow

ROUNDING = 2e-4  # After three updates. An update changes a weight by about 1e-3.


@pytest.fixture(scope="module")
def released(tmp_path_factory, all_players):
    folder = tmp_path_factory.mktemp("released")
    return stored_by("f64f5c5", "store_with_0_3_0.py", folder, all_players)


@pytest.fixture(autouse=True)
def there(released, monkeypatch):
    monkeypatch.setattr(find_method("muzero"), "ROUND", 1)
    monkeypatch.chdir(released)


def test_its_checkpoints_play_the_same_actions_with_the_same_probabilities(released):
    for name, (actions, logprobs) in json.loads((released / "played.json").read_text()).items():
        for options in [{"network": Rows(9)}, {"method": OwnNetwork}] if name == "own" else [{}]:
            agent = pong_mcts.load_agent(name, **options)
            (log,) = pong_mcts.evaluate(agent, 1, "sticky", max_steps=12).logs
            assert log.actions.tolist() == actions, name
            assert log.behaviour_logprobs == pytest.approx(logprobs, abs=1e-4), name


@pytest.mark.parametrize("name", RUNS)
def test_the_same_call_resumes_its_run_to_the_same_weights(small_tasks, name):
    pong_mcts.fit(source=small_tasks, out=f"{name}-stopped", resume=True, **RUNS[name], **SIZES)
    assert_same_weights(f"{name}-stopped", name, ROUNDING)


def test_its_self_taught_run_resumes():
    pong_mcts.fit("expert", out="self-taught-run-stopped", resume=True, **SELF_TAUGHT)
    assert_same_weights("self-taught-run-stopped", "self-taught-run", ROUNDING)


def test_its_benchmark_opens_and_goes_on(released, small_tasks, tmp_path):
    ((label, row),) = json.loads((released / "table.json").read_text())["methods"].items()
    wanted = row["cells"]["replay"]["mean_return"]["value"]
    assert pong_mcts.compare("grid").methods[label].cells["replay"].mean_return.value == wanted
    for folder in ("grid", "grid-stopped"):
        out = shutil.copytree(folder, tmp_path / folder)
        found = pong_mcts.run_benchmark(
            "cql", seeds=3, source=small_tasks, out=out, **BENCHMARK, **SIZES
        )
        assert found.methods[label].cells["replay"].seeds == 3
        assert_same_weights(out / "replay-0", "grid/replay-0", ROUNDING)
