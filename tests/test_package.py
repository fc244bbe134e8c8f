import ast
import os
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
from oracles import ROOT, run_python

import pong_mcts
from pong_mcts.errors import PongError, UsageError, check_count
from pong_mcts.processes import Remote, run_jobs

LAYERS = [
    *("spec", "errors", "files", "png", "progress", "processes"),
    *(
        "cluster",
        "ops",
        "nets",
        "search",
        "game",
        "agents",
        "dataset",
        "batching",
        "train",
        "report",
    ),
    *("quickstart", "cli", "__main__", "__init__"),
]


def imports_by_file():
    for path in (ROOT / "pong_mcts").rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        yield path.relative_to(ROOT / "pong_mcts"), names


def test_a_layer_imports_only_from_those_above_it():
    for path, names in imports_by_file():
        own = LAYERS.index(Path(path.parts[0]).stem)
        for name in names:
            if name.startswith("pong_mcts."):
                assert LAYERS.index(name.split(".")[1]) <= own, f"{path} imports {name}"


def test_one_module_talks_to_the_emulator():
    users = [p for p, names in imports_by_file() if any(n.startswith("ale_py") for n in names)]
    assert users == [Path("game/emulator.py")]


def test_importing_the_package_and_its_command_line_loads_nothing_heavy():
    code = "import sys, pong_mcts.cli.main; print(*sys.modules)"
    assert not {"torch", "datasets", "ale_py", "ray", "numba", "beanie"} & set(
        run_python(code).split()
    )


def test_every_export_resolves():
    for name in set(pong_mcts.__all__) - {"__version__"}:
        assert getattr(pong_mcts, name).__name__ == name
    assert not hasattr(pong_mcts, "nothing")


def test_the_wheel_builds_a_dataset_away_from_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert "pong_mcts/py.typed" in zipfile.ZipFile(wheel).namelist()
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    code = "import pong_mcts as p; p.collect('out', 1, max_steps=3); print(p.__file__)"
    used = run_python(code, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert used.startswith(str(tmp_path / "site"))
    assert "hidden_state" in (tmp_path / "out/README.md").read_text()


def test_workers_return_results_and_errors():
    assert sorted(run_jobs(partial, (pow, 2), [1, 2, 3], workers=2)) == [2, 4, 8]
    with pytest.raises(UsageError, match="games must be"):
        list(run_jobs(partial, (check_count, "games"), [1, 0], workers=2))
    with Remote(partial, os._exit) as remote, pytest.raises(PongError, match="died"):
        remote.submit(1)
        remote.result()


def test_a_busy_worker_ends_when_its_parent_is_killed():
    code = """
import os, signal, time
from functools import partial
from pong_mcts.processes import Remote
remote = Remote(partial, time.sleep)
remote.submit(0), remote.result(), remote.submit(100)
os.kill(os.getpid(), signal.SIGKILL)
"""
    # The worker shares the parent's stderr, which therefore closes only once both have ended.
    done = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, timeout=50)
    assert (done.returncode, done.stderr) == (-9, b"")
