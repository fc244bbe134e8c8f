import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial

import ale_py
import gymnasium
import pytest
import typer
from oracles import ROOT, run_python

import pong_mcts
from pong_mcts.agents.expert import SEARCHES
from pong_mcts.agents.policy import TEMPERATURE
from pong_mcts.cli.main import app
from pong_mcts.cli.train import command_of, parse_settings
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.run.fit import TABLE, Setup
from pong_mcts.run.scores import Trial, read_score
from pong_mcts.train.expert import UPDATES
from pong_mcts.train.methods import METHODS
from pong_mcts.train.methods.self_taught import SelfTaught

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def tutorials_file():
    """The `mine.py` that a reader has at the end of the second tutorial."""
    return "\n".join(blocks(ROOT / "docs/score-it.md", "python"))


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_named(words):
    if words[0] == "train":
        return typer.main.get_command(command_of(words[1])), words[2:]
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
def test_the_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(tutorials_file())
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        line = re.sub(r"^torchrun .* -m pong_mcts", "pong-mcts", line)
        program, *words = shlex.split(line, comments=True) or [""]
        if program == "pong-mcts":
            command, arguments = command_named(words)
            context = command.make_context(program, arguments)
            assert not context.args or parse_settings(context.params["method"], context.args)
        for script in re.findall(r"(?:scripts|examples)/[\w./]+", line):
            assert (ROOT / script).is_file()


@each_page
def test_links_lead_somewhere(page, short_games):
    base = short_games if page.name == "dataset_card.md" else page.parent
    without_code = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", without_code):
        path = base / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_docs_name_every_example():
    named = set(re.findall(r"[`/](\w+\.(?:py|ipynb))", "".join(p.read_text() for p in PAGES)))
    assert {path.name for path in (ROOT / "examples").glob("*.*")} <= named


def test_the_guides_name_every_method_config_task_and_protocol():
    for page, names in {
        "methods.md": METHODS,
        "data.md": [*CONFIGS, *pong_mcts.TASKS],
        "training.md": PROTOCOLS,
    }.items():
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def test_the_card_explains_every_column_and_config(short_games):
    card = (short_games / "README.md").read_text()
    names = {name for config in CONFIGS for name in (config, *CONFIGS[config].columns)}
    assert {name for name in names if f"`{name}`" not in card} == set()
    assert "{{" not in card and "{%" not in card


def test_the_card_says_which_of_gymnasiums_pongs_are_sticky():
    gymnasium.register_envs(ale_py)
    names = "Pong-v0", "Pong-v4", "PongNoFrameskip-v4", "ALE/Pong-v5"
    sticky = [name for name in names if gymnasium.spec(name).kwargs["repeat_action_probability"]]
    card = " ".join((ROOT / "dataset_card.md").read_text().split())
    assert "those two has sticky actions; `{}` and `{}` do.".format(*sticky) in card


@pytest.mark.parametrize(
    ("words", "option", "default"),
    [
        ("train bc", "steps", 4000),
        ("train pc", "steps", 4000),
        ("train impala", "steps", "4000; online, 2500000"),
        ("train expert", "steps", f"{UPDATES}; with no teacher, {SelfTaught().steps}"),
        ("eval", "temperature", f"the run's, or {TEMPERATURE}"),
        ("train cql", "temperature", 0.0),
        (
            "eval",
            "simulations",
            "{puct.simulations}; self-taught, {gumbel.simulations}".format(**SEARCHES),
        ),
    ],
)
def test_help_states_the_real_defaults(words, option, default):
    command, _ = command_named(words.split())
    assert {p.name: p.show_default for p in command.params}[option] == str(default)


def test_the_tables_are_those_that_the_result_files_give(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from write_figures import tables

    for page, found in tables().items():
        assert [table for table in found if table not in page.read_text()] == []


def test_the_result_files_are_those_of_the_planned_runs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from results.plan import RESULTS, planned

    runs = {RESULTS / run.file: run for run in planned()}
    assert len(runs) == len([*planned()])
    for path in {path for file in runs for path in file.parent.glob("*")}:
        score, run = read_score(path), runs[path]
        assert (score.method, score.task, score.seed) == (run.name, run.task, run.seed)
        assert score.trial == Trial()
        assert score.task == "none" or score.task_hash == pong_mcts.TASKS[score.task].hash


def test_the_tuned_settings_are_the_winners_among_the_declared_candidates(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from results.candidates import CANDIDATES, FIXED
    from results.tuning import tuned_table

    assert json.loads(TABLE.read_text()) == tuned_table()
    for method, candidates in CANDIDATES.items():
        labels = {Setup.of(method, FIXED[method] | c, "expert").label for c in candidates}
        assert len(labels) == 3
        for settings in tuned_table().get(method, {}).values():
            assert any(settings.items() >= (FIXED[method] | c).items() for c in candidates)


@pytest.mark.slow
def test_a_method_joins_the_package_as_one_file_and_one_line(short_games, tmp_path):
    methods = shutil.copytree(ROOT / "pong_mcts", tmp_path / "pong_mcts") / "train/methods"
    (methods / "mine.py").write_text(tutorials_file())
    table = (methods / "__init__.py").read_text()
    line = '"q": ("mine:WeightedCloning", ""),'
    (methods / "__init__.py").write_text(table.replace("= {\n", f"= {{{line}\n"))
    program = (
        "import atexit, pong_mcts; atexit.register(lambda: print(pong_mcts.load_agent('run')))"
    )
    command = "train", "q", short_games, "--out", "run", "--steps", 2, "--beta", 0.5, "--batch", 8
    said = run_python(f"{program}; import pong_mcts.__main__", *command, cwd=tmp_path)
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["method"], settings["beta"], settings["batch"]) == ("q", 0.5, 8)
    assert "PolicyAgent" in said


def test_the_tutorials_function_and_class_each_give_a_row(small_tasks, tmp_path):
    names = {}
    exec(tutorials_file(), names)
    games = {"episodes": 1, "max_steps": 70}
    method = names["WeightedCloning"]
    settings = {"source": small_tasks, "steps": 2, "beta": 2}
    pong_mcts.run_benchmark(method, "replay", 1, out=tmp_path / "method", **settings, **games)
    names["transitions"] = partial(names["transitions"], small_tasks)
    function = partial(names["weighted_cloning"], updates=2)
    pong_mcts.run_benchmark(function, "replay", 1, out=tmp_path / "function", name="mine", **games)
    rows = pong_mcts.compare(tmp_path).methods
    assert rows.keys() == {"mine", "WeightedCloning steps=2 beta=2.0"}
    assert all(row.cells["replay"].mean_return.value < 0 for row in rows.values())


def test_the_citation_names_this_version():
    assert f"version: {pong_mcts.__version__}\n" in (ROOT / "CITATION.cff").read_text()


@pytest.mark.slow
def test_the_site_builds_without_warnings_and_lists_the_exports(tmp_path):
    options = "--quiet", "--fail-on-warning", "--conf-dir", "docs"
    subprocess.run([sys.executable, "-m", "sphinx", *options, ".", tmp_path], cwd=ROOT, check=True)
    entries = re.findall(r'id="pong_mcts\.([\w.]+)"', (tmp_path / "docs/api.html").read_text())
    assert {entry.partition(".")[0] for entry in entries} == {*dir(pong_mcts)} - {"__version__"}
    assert {"Method.losses", "Rallies.starts"} <= {*entries}
