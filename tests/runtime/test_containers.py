"""Read-only places, little shared memory, and the other limits of an operating system."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from ale_py import roms
from oracles import ROOT, run_python
from running import can_unshare

import pong_mcts
from pong_mcts.errors import UsageError
from pong_mcts.runtime.files import new_file

READ_ONLY = """
import resource, sys, pong_mcts
from pong_mcts.errors import WriteError
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
assert pong_mcts.__file__.startswith(sys.argv[1])
data = sys.argv[1] + "/data"
print(pong_mcts.evaluate(pong_mcts.load_agent(simulations=1), 1, max_steps=2).lengths)
print(len(pong_mcts.load(data, "light")))
for context in (None, "fork"):
    options = {"num_workers": 2, "multiprocessing_context": context}
    print(len(list(pong_mcts.make_loader(data, batch_size=5, window=13, frame_stack=4, **options))))
try:
    pong_mcts.export(data, sys.argv[1] + "/out")
except WriteError as error:
    print(error)
"""


@pytest.mark.slow
def test_it_works_read_only_with_1_mb_of_shared_memory_and_100_files(short_games, tmp_path):
    if not can_unshare("mount"):
        pytest.skip("Read-only mounts need Linux's `unshare --mount`.")
    shutil.copytree(
        ROOT / "pong_mcts", tmp_path / "pong_mcts", ignore=shutil.ignore_patterns("*.nb?")
    )
    shutil.copytree(short_games, tmp_path / "data")
    mounts = 'mount --bind -o ro "$0" "$0" && mount -t tmpfs -o size=1m none /dev/shm'
    mounts += ' && cd "$0" && exec "$@"'
    command = "unshare", "--map-root-user", "--mount", "sh", "-c", mounts, tmp_path
    caches = "HOME", "HF_HOME", "PONG_MCTS_CACHE", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"
    done = subprocess.run(
        [*command, sys.executable, "-c", READ_ONLY, tmp_path],
        env=os.environ | dict.fromkeys(caches, str(tmp_path)),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.stdout.splitlines()[:4] == ["[2]", "1040", "16", "16"], done.stderr[-3000:]
    assert f"{tmp_path} cannot be written (Read-only" in done.stdout
    assert "set PONG_MCTS_CACHE" in done.stderr


def test_the_cache_is_shown_and_cleared_but_a_users_files_stay(cli, short_games, own_cache):
    pong_mcts.make_loader(short_games, split="test", batch_size=1, window=1)
    mine = [own_cache / "notes.txt", own_cache / "release/notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    stored = sum(p.stat().st_size for p in own_cache.glob("frames-*/*/*"))
    assert json.loads(cli("cache", "--json")[1])["parts"]["frame stores"] == stored > 0
    assert "Freed" in cli("cache", "--clear")[1]
    assert json.loads(cli("cache", "--json")[1])["bytes"] == 0 and all(p.exists() for p in mine)


@pytest.mark.parametrize("links", [True, False])
def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path, monkeypatch, links):
    def unsupported(*_):
        raise OSError(errno.EPERM, "This file system has no links.")

    monkeypatch.setattr(os, "link", os.link if links else unsupported)
    path = tmp_path / ("x" * 255)
    with pytest.raises(UsageError, match="already exists"), new_file(path) as file:
        file.write(b"ours")
        path.write_text("theirs")
    assert path.read_text() == "theirs" and list(tmp_path.iterdir()) == [path]
    with new_file(tmp_path / "free") as file:
        file.write(b"ours")
    assert (tmp_path / "free").read_text() == "ours"


@pytest.mark.slow
def test_a_folder_of_roms_leaves_json_alone(tmp_path):
    shutil.copy(roms.get_rom_path("pong"), tmp_path)
    command = "eval", "random", "--episodes", 1, "--max-steps", 2, "--json"
    printed = run_python("import pong_mcts.__main__", *command, ALE_ROMS_DIR=str(tmp_path))
    assert json.loads(printed)["lengths"] == [2]
