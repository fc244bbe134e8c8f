"""What release 0.2.0 stored opens, and its runs resume."""

import json
import shutil

import pytest
from releases import assert_goes_on_from_its_loader_state, assert_same_weights, stored_by

import pong_mcts
from pong_mcts.game.log import read_logs

pytestmark = pytest.mark.slow

ROUNDING = 1e-6  # Today's updates round differently. An update changes a weight by about 1e-3.
OFFLINE = {
    "bc": "bc data --steps 3 --seed 1",
    "lstm": "bc data --steps 3 --core gru --labels action",
    "pc": "pc data --steps 3",
    "future": "pc data --steps 3 --procedure future --depth 2 --games 1",
    "impala": "impala data --steps 3 --config light --entropy [[0,0.1],[3,0]]",
    "tuned": "impala data --steps 3 --init bc",
}
RUNS = OFFLINE | {"online": "impala --online --tables 2 --steps 64 --workers 1 --init bc"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """What the release stores on this machine, whose floating-point error decides the weights."""
    folder = tmp_path_factory.mktemp("released")
    (folder / "runs.json").write_text(json.dumps(RUNS))
    return stored_by("59c0638b6ffe", "store_with_0_2_0.py", folder)


@pytest.fixture
def there(released, monkeypatch):
    monkeypatch.chdir(released)
    return released


def test_its_datasets_and_logs_open_and_have_the_rows_that_are_made_today(there, tmp_path):
    assert pong_mcts.verify("data", workers=1).ok and pong_mcts.verify("imported").ok
    assert [len(log) for log in read_logs(there / "data/logs/games.parquet")] == [40] * 3
    pong_mcts.collect(tmp_path, 3, epsilon=0.2, simulations=3, max_steps=40, workers=1)
    options = {"batch_size": 3, "window": 40, "hidden_states": True}
    old, new = (list(pong_mcts.make_loader(data, **options)) for data in ("data", tmp_path))
    assert old == new
    assert pong_mcts.load("imported")["action"][:] == pong_mcts.load("data")["action"][:]


def test_its_loader_state_and_record_open(there):
    assert_goes_on_from_its_loader_state(batch_size=2, window=4, seed=3)


def test_its_checkpoints_play_the_same_actions(there):
    for name, actions in json.loads((there / "played.json").read_text()).items():
        logs = pong_mcts.evaluate(pong_mcts.load_agent(name), 1, "sticky", max_steps=12).logs
        assert logs[0].actions.tolist() == actions, name


@pytest.mark.parametrize("name", OFFLINE)
def test_its_run_resumes_to_the_same_weights(cli, there, name):
    assert cli("train", *RUNS[name].split(), "--out", f"{name}-stopped", "--resume")[0] == 0
    assert_same_weights(f"{name}-stopped", name, ROUNDING)


def test_its_run_resumes_on_the_same_games_built_again(cli, there, tmp_path):
    pong_mcts.collect(tmp_path / "data", 3, epsilon=0.2, simulations=3, max_steps=40, workers=1)
    run = shutil.copytree("lstm", tmp_path / "run")
    command = "train", *RUNS["lstm"].split()[2:], "--out", run, "--resume"
    code, _, said = cli(command[0], "bc", tmp_path / "data", *command[1:])
    assert code == 0 and "cannot show whether" in said
    assert "started with" in cli(command[0], "bc", "imported", *command[1:])[2]


def test_its_online_run_resumes(cli, there):
    command = "train", "impala", "--online", "--workers", 1, "--out", "online-stopped", "--resume"
    assert "started with late_discount=None" in cli(*command, "--late-discount", 1)[2]
    code, out, _ = cli(*command, "--json")
    assert (code, json.loads(out)["steps"]) == (0, 64)
