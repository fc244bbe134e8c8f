"""What goes to a worker."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import cloudpickle
import pytest
from tracker import SHORT, Tracker

import pong_mcts
from pong_mcts.benchmark.jobs import portable
from pong_mcts.runtime.processes import pack


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "own_parts").mkdir()
    (tmp_path / "own_parts/__init__.py").touch()
    (tmp_path / "own_parts/maths.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "own_main.py").write_text(
        "import threading\nfrom own_parts.maths import double\nLOCK = threading.Lock()\n"
        "def train(x):\n    return double(x) + 1\ndef locked():\n    return LOCK\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("own_main")
    for name in ("own_main", "own_parts", "own_parts.maths"):
        del sys.modules[name]


def test_a_users_files_travel_with_their_method(project):
    def elsewhere(data):
        code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        return subprocess.run([sys.executable, "-I", "-c", code], input=data, capture_output=True)

    method = partial(project.train, 20)
    with portable(method, by_value=True):
        assert elsewhere(pack(method)).stdout.strip() == b"41"
    assert b"No module named 'own_main'" in elsewhere(pack(method)).stderr
    assert not cloudpickle.list_registry_pickle_by_value()


def test_code_that_cannot_travel_is_sent_by_name(project):
    with portable(project.locked, by_value=True):
        assert cloudpickle.loads(pack(project.locked)) is project.locked


class Nearby:
    """Runs each job here, but as a cluster does, on copies of what it is sent."""

    workers = 1

    def run(self, factory, args, jobs):
        for job in jobs:
            yield cloudpickle.loads(pack(factory(*args)(cloudpickle.loads(pack(job)))))


def test_weights_come_back_from_a_cluster_and_go_there_for_more_games(tmp_path, monkeypatch):
    monkeypatch.setattr("pong_mcts.benchmark.jobs.open_workers", lambda *_: nullcontext(Nearby()))
    calls = []
    mine = lambda task, seed: calls.append(seed) or Tracker(1)  # noqa: E731
    run = partial(pong_mcts.run_benchmark, mine, "replay", 1, out=tmp_path, name="m", ray="local")
    run(episodes=1, max_steps=1)
    assert run(**SHORT).methods["m"].cells["replay"].mean_return.value == 0 and calls == [0]
    weights = pong_mcts.load_agent(tmp_path / "replay-0", network=Tracker()).sha256
    assert [weights in path.read_text() for path in tmp_path.glob("*/scores/*")] == [True, True]
