"""Where a file system has no `flock`, a lock is a file, which a job on another node cannot free."""

import os
import re
import subprocess
import threading

import pytest
from filelock import SoftFileLock

from pong_mcts.errors import UsageError
from pong_mcts.runtime import cache, files


@pytest.fixture(autouse=True)
def without_flock(monkeypatch):
    for module in (cache, files):
        monkeypatch.setattr(module, "FileLock", SoftFileLock)
    monkeypatch.setattr(cache, "_SILENT_SECONDS", 0.5)


def leave_lock(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{os.getpid()}\nanother-node\n")


def follow_advice(error):
    subprocess.run(re.search("`(.*)`", str(error.value))[1], shell=True, check=True)


def test_a_refusal_names_the_lock_file(tmp_path):
    leave_lock(tmp_path / "it's a run/.lock")
    with pytest.raises(UsageError) as error, files.sole_writer(tmp_path / "it's a run", "Busy."):
        pass
    follow_advice(error)
    with files.sole_writer(tmp_path / "it's a run", "Busy."):
        pass


def test_nobody_waits_for_a_dead_builder(tmp_path):
    folder = tmp_path / "store"
    leave_lock(tmp_path / "store.lock")
    leave_lock(tmp_path / ".store.partial/.lock")
    with pytest.raises(UsageError, match="no sign of life") as error, cache.build_lock(folder):
        pass
    follow_advice(error)
    with cache.build_lock(folder), files.staged_folder(folder) as scratch:
        (scratch / "file").touch()
    assert (folder / "file").exists()


def test_a_living_builder_is_waited_for(tmp_path):
    order, began = [], threading.Event()

    def build():
        with cache.build_lock(tmp_path / "store"):
            began.set()
            threading.Event().wait(3 * cache._SILENT_SECONDS)
            order.append("built")

    threading.Thread(target=build).start()
    began.wait()
    with cache.build_lock(tmp_path / "store"):
        assert order == ["built"]
