import re
import shlex

import pytest
import typer
from oracles import ROOT

from pong_mcts.agents.expert import SEARCH
from pong_mcts.agents.policy import TEMPERATURE
from pong_mcts.cli.main import app
from pong_mcts.dataset import schema
from pong_mcts.train.bc import CloningSettings
from pong_mcts.train.expert.pipeline import UPDATES
from pong_mcts.train.impala.offline import OfflineSettings
from pong_mcts.train.impala.online import OnlineSettings
from pong_mcts.train.pc import ProcedureSettings

PAGES = [ROOT / "README.md", ROOT / "dataset_card.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def command_named(words):
    command, words = typer.main.get_command(app), list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command, words


@each_page
def test_the_python_examples_run(page, short_games, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(short_games)
    names = {}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)
    assert bool(names) == ("```python" in page.read_text())


@each_page
def test_the_commands_parse(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        line = re.sub(r"^torchrun .* -m pong_mcts", "pong-mcts", line)
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "pong-mcts":
            command, arguments = command_named(words)
            assert command.make_context(program, arguments).args == []
        for script in re.findall(r"scripts/[\w.]+", line):
            assert (ROOT / script).is_file()


@each_page
def test_links_lead_somewhere(page, short_games):
    base = short_games if page.name == "dataset_card.md" else page.parent
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = base / target if target else page
        assert path.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text().lower()


def test_the_card_explains_every_column_and_config(short_games):
    card = (short_games / "README.md").read_text()
    names = {name for config in schema.CONFIGS for name in (config, *schema.features(config))}
    assert {name for name in names if f"`{name}`" not in card} == set()
    assert "<!--" not in card


@pytest.mark.parametrize(
    ("words", "option", "default"),
    [
        ("train bc", "steps", CloningSettings.steps),
        ("train pc", "steps", ProcedureSettings.steps),
        ("train impala", "steps", f"{OfflineSettings.steps}; online, {OnlineSettings.steps:,}"),
        ("train expert", "steps", UPDATES),
        ("eval", "temperature", TEMPERATURE),
        ("eval", "simulations", SEARCH.simulations),
    ],
)
def test_help_states_the_real_defaults(words, option, default):
    command, _ = command_named(words.split())
    assert {p.name: p.show_default for p in command.params}[option] == str(default)


def test_the_results_table_is_the_one_that_the_result_files_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from results_table import interval, table

    assert table() in (ROOT / "docs" / "baselines.md").read_text()
    runs = [{"returns": {"v4": [score] * 30}} for score in (10, 20)]
    assert interval(runs, "v4") == (15, 10, 20)  # The seeds' spread counts, not only the games'.
