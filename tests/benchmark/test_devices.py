"""Where a user's network is scored. The stand-in device needs a process of its own."""

import os

import pytest
from oracles import ROOT, run_python
from torch.utils import backend_registration

import pong_mcts
from pong_mcts.errors import UsageError

CASES = """
import shutil, sys, time
from pathlib import Path
import pong_mcts, stand_in
from placed import Placed, Placing
from pong_mcts.cli.main import app

short = {"episodes": 1, "max_steps": 30}
data = {"source": sys.argv[1], "folder": sys.argv[1], "workers": 1, **short}
second = {"device": "standin:1", "plays_on": "standin:1", **data}
pong_mcts.run_benchmark(Placing, "replay", 1, out="grid", **second)
pong_mcts.tune(Placing, "replay", {"target": [2]}, out="tuning", **second)

method = "--method", "placed:Placing"
play = "eval", "grid/replay-0", *method, "--episodes", "1", "--max-steps", "30", "--workers", "1"
app([*play, "--device", "standin:1"], standalone_mode=False)
try:
    app(play, standalone_mode=False)
except AssertionError as error:
    print(error)


def checking(task, seed, device=stand_in):
    # This policy gives an action only while the second device is the current one.
    return lambda frame: {1: 0}[device.backend.current]


pong_mcts.run_benchmark(checking, "replay", 1, out="checked", device="standin:1", **short)


def mine(task, seed, device=stand_in):
    # Each worker waits for the other, so that neither takes both jobs.
    Path(f"current-{device.backend.current}").touch()
    for _ in range(1200):
        time.sleep(0.1 * (len([*Path().glob("current-*")]) < 2))
    return Placed(f"standin:{device.backend.current}")


pong_mcts.run_benchmark(mine, "replay", 2, out="spread", device="standin", workers=2, **short)
shutil.rmtree("grid/replay-0/scores")
app(["compare", "grid", "spread", *method, "--device", "standin:1"], standalone_mode=False)
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch cannot register a device from Python.",
)
def test_it_plays_on_the_device_and_workers_spread_over_the_devices(all_players, tmp_path):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests/support")])
    printed = run_python(CASES, all_players, cwd=tmp_path, PYTHONPATH=paths, OMP_NUM_THREADS="1")
    assert "Mean return" in printed and "It played on cpu." in printed and "Placing" in printed
    assert sorted(path.name for path in tmp_path.glob("current-*")) == ["current-0", "current-1"]


def test_a_missing_device_is_refused_before_any_run(tmp_path):
    with pytest.raises(UsageError, match="'cuda:99' cannot be used"):
        pong_mcts.run_benchmark("bc", "replay", 2, out=tmp_path, device="cuda:99", workers=2)
    with pytest.raises(UsageError, match="Ray chooses each job's GPU"):
        pong_mcts.run_benchmark("bc", "replay", 2, out=tmp_path, device="cuda:1", ray="local")
    assert not [*tmp_path.glob("replay-*")]
