import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from oracles import ROOT, run_python

import pong_mcts

LAYERS = [
    *("spec", "errors", "migrations", "runtime", "ops", "kernels", "nets", "search", "game"),
    *("agents", "dataset", "batching", "records", "dynamics", "train", "run", "analysis"),
    *("benchmark", "report", "ope", "cli", "__main__", "__init__"),
]


def imports_by_file():
    for path in (ROOT / "pong_mcts").rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Constant):  # Such as the argument of `import_module`.
                names |= {*re.findall(r"^(pong_mcts\.[a-z_]+)(?:[.:][\w.:]*)?$", str(node.value))}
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


@pytest.mark.slow
def test_reading_a_finished_folder_needs_no_emulator_and_no_network(short_games):
    code = """
import sys, pong_mcts
next(iter(pong_mcts.make_loader(sys.argv[1], batch_size=1, window=1, hidden_states=True)))
pong_mcts.load(sys.argv[1])
print(*sys.modules)
"""
    unwanted = "ale_py", "pong_mcts.nets", "pong_mcts.agents"
    assert [m for m in run_python(code, short_games).split() if m.startswith(unwanted)] == []


def test_the_tests_mirror_the_package():
    def folders(root):
        return {path.parent.relative_to(root) for path in root.rglob("*.py")}

    assert folders(ROOT / "tests") - folders(ROOT / "pong_mcts") == {
        Path("compat"),
        Path("support"),
    }


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="This is not a git checkout.")
def test_no_tracked_file_is_bytecode_or_has_a_name_that_windows_refuses():
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    assert "pyproject.toml" in names
    assert [name for name in names if re.search(r'[<>:"\\|?*]|\.(pyc|nbc|nbi)$', name)] == []


def test_every_class_begins_by_saying_what_it_is():
    for path in (ROOT / "pong_mcts").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            text = ast.get_docstring(node) if isinstance(node, ast.ClassDef) else None
            assert not (text or "").startswith(("Args:", "Attributes:")), (path, node.name)


def test_every_export_resolves():
    for name in set(pong_mcts.__all__) - {"__version__", "TASKS", "POLICIES"}:
        assert getattr(pong_mcts, name).__name__ == name
    assert not hasattr(pong_mcts, "nothing")


@pytest.mark.slow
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
