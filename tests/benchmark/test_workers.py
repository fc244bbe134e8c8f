"""What goes to a worker."""

import subprocess
import sys
from functools import partial
from importlib import import_module

import cloudpickle
import pytest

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
