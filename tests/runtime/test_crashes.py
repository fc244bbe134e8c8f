"""Real kills and a really full disk, in `collect`, `build` and `train`."""

import json
import os
import signal
import subprocess
import sys

import pytest
from oracles import ROOT
from running import PONG_MCTS, alive, family, own_disk, started, wait_for

import pong_mcts
from pong_mcts.dataset.write.build import open_draft
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import read_logs

pytestmark = pytest.mark.slow

SMALL = "--agent", "random", "--episodes", 1, "--max-steps", 5, "--workers", 1


def strike(tmp_path, faults, *command):
    """What `faults.py` reports: the unharmed run's files, and each strike."""
    script = sys.executable, ROOT / "tests/support/faults.py", tmp_path, faults, "--"
    prefix = own_disk(tmp_path) if "full" in faults else ()
    done = subprocess.run(
        list(map(str, (*prefix, *script, *command))), capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-3000:]
    unharmed, *strikes = map(json.loads, done.stdout.splitlines())
    for each in strikes:
        status, errors = each["ended"]
        assert "Traceback" not in errors
        if each["fault"] == "full":  # It may have had nothing more to write.
            assert status == 0 or (status == 1 and "No space left" in errors)
        else:
            assert status == {"SIGKILL": -9, "SIGINT": 130}[each["fault"]]
    assert {e["fault"] for e in strikes if e["ended"][0]} == {
        fault.split(":")[0] for fault in faults.split(",")
    }
    return unharmed, strikes


@pytest.mark.parametrize(
    ("folder", "faults"),
    [("{made}", "SIGKILL:3"), ("{out}", "SIGKILL:5,SIGINT:7"), ("{out}", "full:4")],
)
def test_a_collection_struck_anywhere_is_finished_by_the_same_command(tmp_path, folder, faults):
    whole, strikes = strike(tmp_path, faults, "collect", folder, *SMALL)
    for each in strikes:
        shown = {name: md5 for name, md5 in each["left"].items() if "/." not in f"/{name}"}
        assert shown.items() <= whole.items()
        if "out/manifest.json" in shown or (shown and folder == "{out}"):
            assert shown == whole
        assert each["again"][0] == 0 or (
            shown == whole and "holds a finished dataset" in each["again"][1]
        )
        assert each["files"] == whole


@pytest.mark.parametrize("faults", ["SIGKILL:3,SIGINT:7", "full:5"])
def test_training_struck_anywhere_resumes_to_the_same_weights(tmp_path, short_games, faults):
    command = "train", "bc", short_games, "--steps", 2, "--out", "{out}", "--resume"
    whole, strikes = strike(tmp_path, faults, *command)
    for each in strikes:
        assert each["again"][0] == 0
        for name in ("model.safetensors", "state.safetensors", "curve.json", "curve.png"):
            assert each["files"][f"out/{name}"] == whole[f"out/{name}"]
        assert not [name for name in each["files"] if name.endswith(".partial")]


@pytest.mark.parametrize("command", ["export", "import"])
def test_a_later_run_clears_what_a_killed_one_left(tmp_path, command):
    pong_mcts.collect(tmp_path / "data", 1, agent="random", max_steps=5, workers=1)
    pong_mcts.export(tmp_path / "data", tmp_path / "file")
    words = (tmp_path / "data", "{out}") if command == "export" else (tmp_path / "file", "{made}")
    whole, strikes = strike(
        tmp_path / "disk", "SIGKILL:1" if command == "export" else "SIGKILL:4", command, *words
    )
    assert all(each["files"] == whole for each in strikes)


def test_the_experts_training_struck_anywhere_resumes(tmp_path):
    command = "train", "expert", "--steps", 2, "--teacher-steps", 1, "--batch", 4, "--resume"
    whole, strikes = strike(tmp_path, "SIGKILL:7", *command, "--out", "{out}")
    assert len(strikes) >= 3
    for each in strikes:
        assert each["again"][0] == 0
        assert {name for name in each["files"] if "tensorboard" not in name} == {
            name for name in whole if "tensorboard" not in name
        }
        assert each["files"]["out/model.safetensors"] == whole["out/model.safetensors"]


@pytest.mark.parametrize("how", ["SIGKILL", "Ctrl-C"])
def test_a_build_stopped_from_outside_leaves_no_worker_and_keeps_whole_shards(cli, tmp_path, how):
    out, work = tmp_path / "data", tmp_path / ".data.unfinished"
    command = "build", out, "--config", "light", "--episodes", 4
    with started(*PONG_MCTS, *command, "--workers", 2, log=tmp_path / "log") as process:
        wait_for(lambda: list(work.glob("contents/light/*")))
        process.suspend()
        assert "Another process is writing" in cli(*command)[2]
        process.resume()
        processes = family(process)
        if how == "SIGKILL":
            wait_for(lambda: list(work.glob("receipts/*.bin")))
        os.killpg(process.pid, signal.SIGINT) if how == "Ctrl-C" else process.kill()
        assert process.wait() != 0 and len(processes) == 3
        wait_for(lambda: not any(map(alive, processes)), 20)
    assert not out.exists() and "Traceback" not in (tmp_path / "log").read_text()
    if how == "Ctrl-C":
        assert work.exists() == any(work.glob("receipts/*.bin"))
        return

    assert "is unfinished" in cli("info", out)[2]
    assert "is under way" in cli("train", "impala", "--online", "--out", out)[2]
    assert "started with episodes=4" in cli(*command[:-1], 3)[2]
    assert "command='build'" in cli("collect", out, *SMALL)[2]
    number = int(next(work.glob("receipts/*.bin")).stem.rpartition("-")[2])
    shard = f"light/train-{number:05d}.parquet"
    written = (work / "contents" / shard).stat().st_mtime_ns
    assert cli(*command, "--workers", 1)[0] == 0
    assert (out / shard).stat().st_mtime_ns == written and not work.exists()
    assert len(pong_mcts.load(out, "light")) == sum(map(len, read_logs(out / "logs/games.parquet")))


def test_online_training_outlives_an_actor_and_takes_the_rest_with_it(cli, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    command = "train", "impala", "--online", "--num-envs", 2, "--steps", 6400, "--out", run

    def step():
        curve = run / "curve.json"
        return json.loads(curve.read_text())[-1]["step"] if curve.exists() else 0

    with started(*PONG_MCTS, *command, "--workers", 2, log=log) as process:
        wait_for(step)
        process.children()[0].kill()
        wait_for(lambda: "An actor died" in log.read_text())
        before = step()
        wait_for(lambda: step() > before + 64)
        process.suspend()
        assert "Another process is training" in cli(*command, "--resume")[2]
        processes = family(process)
        process.kill()
        assert len(processes) == 3
        wait_for(lambda: not any(map(alive, processes)), 20)


def test_delivery_overwrites_nothing_that_appeared_meanwhile(tmp_path):
    with pytest.raises(UsageError, match="not empty"), open_draft(tmp_path / "out", {}) as draft:
        draft.contents.mkdir()
        (draft.contents / "README.md").write_text("ours")
        draft.out.mkdir()
        (draft.out / "README.md").write_text("theirs")
        draft.deliver({})
    assert (tmp_path / "out/README.md").read_text() == "theirs"


def test_damaged_settings_are_named(tmp_path):
    (tmp_path / ".unfinished").mkdir()
    (tmp_path / ".unfinished/settings.json").write_text("[1")
    with pytest.raises(DataError, match=r"settings\.json is damaged"):
        pong_mcts.build(tmp_path, episodes=1)
