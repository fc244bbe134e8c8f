"""The promises to users of release 0.2.0: its names work, and what it stored opens."""

import json
import shutil
import subprocess
from pathlib import Path
from pkgutil import resolve_name

import pytest
import surface
from oracles import ROOT, run_python

import pong_mcts
from pong_mcts.game.log import read_logs

RELEASE = "59c0638b6ffe"
HERE = Path(__file__).parent
PUBLIC = json.loads((HERE / "public-0.2.0.json").read_text())
OFFLINE = {
    "bc": "bc data --steps 3 --seed 1",
    "lstm": "bc data --steps 3 --core gru --labels action",
    "pc": "pc data --steps 3",
    "future": "pc data --steps 3 --procedure future --depth 2 --games 1",
    "impala": "impala data --steps 3 --config light --entropy [[0,0.1],[3,0]]",
    "tuned": "impala data --steps 3 --init bc",
}
RUNS = OFFLINE | {"online": "impala --online --tables 2 --steps 64 --workers 1 --init bc"}


@pytest.mark.parametrize("path", [key for key in PUBLIC if ":" in key])
def test_a_public_name_keeps_its_path_arguments_and_defaults(path):
    now = surface.described(resolve_name(path))
    for member, before in PUBLIC[path].items():
        assert all(argument in now[member] for argument in before), member
        in_order = [a for a in before if a[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[member][: len(in_order)] == in_order
        added = [a for a in now[member] if a not in before and not a[1].startswith("VAR")]
        assert all(default is not None for _, _, default in added)


@pytest.mark.parametrize("command", [key for key in PUBLIC if ":" not in key])
def test_a_command_keeps_its_flags(command):
    assert set(surface.flags(command)) >= set(PUBLIC[command]) > {"--json"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """What the release stores on this machine, whose rounding decides the weights."""
    folder = tmp_path_factory.mktemp("released")
    command = "git", "archive", "-o", folder / "source.tar", RELEASE, "pong_mcts", "dataset_card.md"
    if subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"This checkout's history lacks the release, {RELEASE}.")
    shutil.unpack_archive(folder / "source.tar", folder)
    (folder / "runs.json").write_text(json.dumps(RUNS))
    code = (HERE / "store_with_0_2_0.py").read_text()
    run_python(code, cwd=folder, PONG_MCTS_CACHE=str(folder / "cache"))
    shutil.rmtree(folder / "pong_mcts")
    return folder


@pytest.fixture
def there(released, monkeypatch):
    monkeypatch.setenv("PONG_MCTS_PLAIN", "1")  # The faster encoder rounds otherwise.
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
    saved = json.loads((there / "loader.json").read_text())
    loader = pong_mcts.make_loader("data", batch_size=2, window=4, seed=3)
    first = pong_mcts.RecordData.from_batch(next(iter(loader)))[0]
    assert pong_mcts.RecordData.from_json((there / "record.json").read_text()) == first
    loader.load_state_dict(saved["state"])
    assert [[batch.episode_ids.tolist(), batch.labels.steps] for batch in loader] == saved["rest"]


def test_its_checkpoints_play_the_same_actions(there):
    for name, actions in json.loads((there / "played.json").read_text()).items():
        logs = pong_mcts.evaluate(pong_mcts.load_agent(name), 1, "sticky", max_steps=12).logs
        assert logs[0].actions.tolist() == actions, name


@pytest.mark.parametrize("name", OFFLINE)
def test_a_seed_gives_its_weights_and_so_does_resuming_its_run(cli, there, tmp_path, name):
    command = "train", *RUNS[name].split(), "--out"
    assert cli(*command, tmp_path)[0] == cli(*command, f"{name}-stopped", "--resume")[0] == 0
    for file in ("model.safetensors", "state.safetensors"):
        wanted = (there / name / file).read_bytes()
        assert (tmp_path / file).read_bytes() == wanted, file
        assert (there / f"{name}-stopped" / file).read_bytes() == wanted, file


def test_its_run_resumes_on_the_same_games_built_again(cli, there, tmp_path):
    pong_mcts.collect(tmp_path / "data", 3, epsilon=0.2, simulations=3, max_steps=40, workers=1)
    run = shutil.copytree("lstm-stopped", tmp_path / "run")
    command = "train", *RUNS["lstm"].split()[2:], "--out", run, "--resume"
    code, _, said = cli(command[0], "bc", tmp_path / "data", *command[1:])
    assert code == 0 and "cannot show whether" in said
    assert "started with" in cli(command[0], "bc", "imported", *command[1:])[2]


def test_its_online_run_resumes(cli, there):
    command = "train", *RUNS["online"].split(), "--out", "online-stopped", "--resume", "--json"
    assert "started with late_discount=None" in cli(*command, "--late-discount", 1)[2]
    code, out, _ = cli(*command)
    assert (code, json.loads(out)["steps"]) == (0, 64)
