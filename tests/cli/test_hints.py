"""Every command that a message suggests works when it is pasted."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import tracker
import typer
from oracles import ROOT

from pong_mcts.cli.main import app
from pong_mcts.cli.train import command_of

FEW_GAMES = "--episodes", 1, "--max-steps", 2, "--workers", 1


def test_the_commands_and_options_that_messages_name_exist():
    def options(command):
        return {flag for one in command.params for flag in (*one.opts, *one.secondary_opts)}

    commands = {name: options(one) for name, one in typer.main.get_command(app).commands.items()}
    for method in ("bc", "impala", "expert"):
        commands["train"] |= options(typer.main.get_command(command_of(method)))
    trees = (ast.parse(path.read_text()) for path in (ROOT / "pong_mcts").rglob("*.py"))
    texts = [n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant)]
    named = [found for text in texts for found in re.findall(r"`pong-mcts (\w[^`]*)`", str(text))]
    assert len(named) > 10
    for name, *words in map(str.split, named):
        assert {word for word in words if word.startswith("--")} <= commands[name]


@pytest.mark.parametrize(
    ("method", "out"),
    [("bc", "Ada's $runs/a b"), ("bc", "medium"), (f"{tracker.__file__}:Tracking", "own")],
    ids=["quoted", "a bundled name", "a user's method"],
)
def test_the_suggested_commands_work(cli, small_tasks, tmp_path, monkeypatch, method, out):
    def paste(said, lead, *more):
        program, *words = shlex.split(re.search(f"{lead}: (.*)", said)[1])
        assert (program, cli(*words, *more)[0]) == ("pong-mcts", 0)

    monkeypatch.chdir(tmp_path)
    options = "--task", "replay", "--steps", 1, "--batch", 4, "--out", out
    paste(cli("train", method, small_tasks, *options)[1], "Score it with", *FEW_GAMES)
    (path,) = Path(out, "scores").iterdir()

    # A score that does not name its weights is not pushed until its games are played again.
    push = "push", tmp_path / out, "org/name", "--dry-run"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"player": {}}))
    said = cli(*push)[2]
    assert "leaves out" in said and ("pong-mcts eval" in said) == (method == "bc")
    if method == "bc":
        paste(said, "again, run", "--workers", 1)
        assert "leaves out" not in cli(*push)[2]
