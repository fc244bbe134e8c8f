"""Whole commands on Windows, whose files and processes follow other rules than Linux's.

`scripts/test_windows` runs them under Wine. They are skipped on other systems.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from ale_py import roms
from oracles import run_python
from running import PONG_MCTS, alive, family, started, wait_for

import pong_mcts
from pong_mcts.errors import UsageError, WriteError
from pong_mcts.game.log import read_logs
from pong_mcts.runtime import files

pytestmark = pytest.mark.skipif(os.name != "nt", reason="scripts/test_windows runs these.")

NAME = "Zoë 乒乓"  # The default code page has the first word's letters, but not the second's.


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / NAME
    pong_mcts.collect(out, 2, agent="random", max_steps=60, workers=1)
    return out


def first_batch(data):
    loader = pong_mcts.make_loader(data, batch_size=2, window=4)
    return loader, next(iter(loader))


def test_the_quickstarts_steps(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("pong_mcts.cli.main.QUICKSTART", (2, 20, 2))
    result = json.loads(cli("quickstart", "--out", tmp_path / NAME, "--json")[1])
    assert len(result["returns"]) == 2 and names_in(tmp_path / NAME) == ["data", "game.gif", "run"]
    assert pong_mcts.verify(result["data"], workers=1).ok  # Games from Linux replay exactly.


def test_workers_play_the_games_of_one_process_and_leave_nothing_behind(tmp_path):
    (tmp_path / "2").mkdir()
    checksums = []
    for workers in (1, 2):
        out = tmp_path / str(workers)
        pong_mcts.collect(out, 2, simulations=2, max_steps=30, workers=workers)
        checksums.append([log.checksum for log in read_logs(out / "logs/games.parquet")])
    assert checksums[0] == checksums[1] and names_in(tmp_path) == ["1", "2"]
    assert names_in(tmp_path / "1") == names_in(tmp_path / "2")


def test_a_killed_build_leaves_no_worker_and_is_finished_by_the_same_command(cli, tmp_path):
    command = "build", tmp_path / "data", "--config", "light", "--config", "medium", "--episodes", 1
    with started(*PONG_MCTS, *command, "--workers", 2, log=tmp_path / "log") as process:
        wait_for(lambda: len(family(process)) >= 4, 600)  # A launcher, the command, two workers.
        processes = family(process)
        assert "Another process is writing" in cli(*command)[2]
        process.kill()
        wait_for(lambda: not any(map(alive, processes)))
    assert not (tmp_path / "data").exists()
    assert cli(*command, "--workers", 1)[0] == 0 and names_in(tmp_path) == ["data", "log"]


def test_a_killed_training_resumes_to_the_same_weights(cli, data, tmp_path):
    command = "train", "bc", data, "--steps", 600, "--batch", 2, "--out"
    run, whole = tmp_path / "run", tmp_path / "whole"
    with started(*PONG_MCTS, *command, run, log=tmp_path / "log") as process:
        wait_for((run / "state.safetensors").exists, 600)
        processes = family(process)
    wait_for(lambda: not any(map(alive, processes)))
    assert "results" not in json.loads((run / "run.json").read_bytes())
    assert cli(*command, run, "--resume")[0] == 0 and cli(*command, whole)[0] == 0
    assert (run / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_online_training_with_actor_processes(cli, tmp_path):
    options = "--parallel-games", 2, "--steps", 256, "--workers", 1, "--json"
    code, out, error = cli("train", "impala", "--online", *options, "--out", tmp_path / "run")
    assert code == 0, error
    assert json.loads(out)["steps"] >= 256


def test_the_cache_is_cleared_and_rebuilt_but_not_under_a_loader(cli, data, own_cache):
    loader, batch = first_batch(data)
    code, _, error = cli("cache", "--clear")
    assert code == 0 and "is in use" in error and next(iter(loader)) is not None
    assert first_batch(data)[1] == batch
    del loader
    cli("cache", "--clear")
    assert json.loads(cli("cache", "--json")[1])["bytes"] == 0
    assert first_batch(data)[1] == batch


def test_a_file_that_is_open_elsewhere_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_RENAME_SECONDS", 0.2)
    with open(tmp_path / "curve.png", "wb"), pytest.raises(WriteError, match="another program"):
        files.write_atomically(tmp_path / "curve.png", b"new")


@pytest.fixture
def denied():
    """A folder that denies writes. Wine cannot make one, so the script does."""
    if "PONG_MCTS_DENIED" not in os.environ:
        pytest.skip("Set PONG_MCTS_DENIED to a folder that denies writes.")
    return Path(os.environ["PONG_MCTS_DENIED"])


def test_a_folder_that_denies_writes_is_refused_at_once(data, denied, monkeypatch):
    with pytest.raises(WriteError, match="cannot be written"):
        pong_mcts.fit("bc", data, out=denied / "__pycache__", steps=1)
    monkeypatch.setenv("PONG_MCTS_CACHE", str(denied))
    assert first_batch(data)[1].observations.shape[:2] == (2, 4)


@pytest.mark.parametrize("in_use", [False, True])
def test_a_damaged_cache_is_rebuilt(data, own_cache, in_use):
    loader, batch = first_batch(data)
    if not in_use:
        del loader
    next(own_cache.glob("frames-*/*/index.json")).write_text("{}")
    assert first_batch(data)[1] == batch


def test_compiled_code_runs_from_a_folder_that_denies_writes(denied):
    code = """
from pong_mcts.kernels.compiled import compiled
import installed
print(compiled(installed.double)(21))
"""
    assert run_python(code, cwd=denied).strip() == "42"


def test_any_path_can_be_printed_to_a_pipe():
    assert "pong" in run_python(
        "import pong_mcts.__main__", "cache", PONG_MCTS_CACHE=f"{NAME}/pong"
    )


def test_the_rom_loads_from_a_path_with_an_accent(tmp_path, monkeypatch):
    """The ROM is inside the virtual environment, so its path usually has the user's name."""
    rom = roms.get_rom_path("pong")
    for name in ("Zoë", NAME):
        (tmp_path / name).mkdir()
        shutil.copy(rom, tmp_path / name)
    monkeypatch.setenv("ALE_ROMS_DIR", str(tmp_path / "Zoë"))
    assert pong_mcts.evaluate("random", 1, max_steps=2).lengths == [2]
    monkeypatch.setenv("ALE_ROMS_DIR", str(tmp_path / NAME))
    with pytest.raises(UsageError, match="set ALE_ROMS_DIR"):
        pong_mcts.evaluate("random", 1, max_steps=2)
