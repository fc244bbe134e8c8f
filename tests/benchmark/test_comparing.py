"""`compare` on score files: what it finds, what it refuses, and what it prints."""

import csv
import json
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from oracles import ROOT
from scipy import stats

import pong_mcts
from pong_mcts.benchmark.formats import as_latex, as_markdown, as_text
from pong_mcts.errors import DataError, UsageError
from pong_mcts.run.scores import Trial


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, method="m", task="medium", seed=0, returns=(1, 3), protocol="sticky", **odd):
    task_hash = pong_mcts.TASKS[task].hash if task in pong_mcts.TASKS else "h"
    fields = {"format_version": 1, "method": method, "task": task, "task_hash": task_hash}
    fields |= {"seed": seed, "trial": Trial(protocol, len(returns))._asdict(), "returns": returns}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{len(list(folder.glob('*.json')))}.json"
    path.write_text(json.dumps(fields | odd, indent=2))
    return path


def test_the_table_holds_normalised_means(tmp_path, cli):
    for seed, (task, mean) in enumerate([("medium", -20), ("medium", 20), ("replay", 0)]):
        write(tmp_path, task=task, seed=seed, returns=[mean] * 2)
    write(tmp_path, task="replay", returns=[10, 10])
    row = json.loads(cli("compare", tmp_path, "--json")[1])["methods"]["m"]
    assert row["cells"]["medium"]["mean_return"] == {"value": 0, "low": -21, "high": 21}
    assert row["cells"]["medium"]["normalised_score"]["value"] == pytest.approx(2013 / 40.86)
    assert row["iqm"]["value"] == pytest.approx(2513 / 40.86)
    assert not [*tmp_path.glob("*.png")]
    (tmp_path / "plot.png").write_text("an older plot")
    assert cli("compare", tmp_path, "--plot", "plot.png")[0] == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "must end in" in cli("compare", tmp_path, "--plot", "0.json")[2]
    assert "needs a value" in cli("compare", tmp_path, "--against", "--json")[2]


def test_an_interval_without_width_is_null_and_is_not_printed(tmp_path):
    write(tmp_path, returns=[-21, -21])
    write(tmp_path, task="replay")
    found = pong_mcts.compare(tmp_path)
    row = json.loads(json.dumps(found.to_dict(), allow_nan=False))["methods"]["m"]
    assert row["cells"]["medium"]["mean_return"] == {"value": -21, "low": None, "high": None}
    assert row["iqm"]["low"] is row["iqm"]["high"] is None
    assert "m       -2.1*   54.2 (23.1 to 85.3)*  26.0*\n" in as_text(found)
    assert "nan" not in as_latex(found) and found == pong_mcts.compare(tmp_path)


def test_the_probability_of_improvement_is_between_complete_rows(tmp_path):
    for method, task, mean in [("a", "medium", 5), ("a", "replay", 1), ("c", "replay", 9)]:
        write(tmp_path, method, task, returns=[mean])
    for task in ("medium", "replay"):
        write(tmp_path, "b", task, returns=[1])
    found = pong_mcts.compare(tmp_path, partial=True)
    assert [row.improvement for row in found.methods.values()] == [{"b": 0.75}, {"a": 0.25}, {}]
    assert "| (1) a |  | 0.75 |" in as_markdown(found) and found.methods["c"].iqm is None


def test_a_methods_name_stays_text(tmp_path):
    found = pong_mcts.compare(write(tmp_path, "[a|b_c]\n<i> $\\x{$ 5%"))
    assert r"| \[a\|b\_c\] \<i\> \$\\x{\$ 5% | 54.2 (23.1 to 85.3)\* |" + "\n" in as_markdown(found)
    assert (
        r"{[}a\textbar{}b\_c{]} \textless{}i\textgreater{} \$\textbackslash{}x\{\$ 5\%"
        in as_latex(found)
    )
    assert r"TD($\lambda$) $\Delta$" in as_latex(pong_mcts.compare(write(tmp_path, "TD(λ) Δ")))
    assert "&lt;i&gt;" in found._repr_html_() and "<i>" not in found._repr_html_()
    found.plot(tmp_path / "plot.svg")
    assert "<i>" not in (tmp_path / "plot.svg").read_text()


def test_latex_is_ready_for_a_paper(tmp_path):
    for seed in range(3):
        write(tmp_path, "bc", seed=seed, returns=[-21, -20 - seed % 2])
        write(tmp_path, "mine", seed=seed, returns=[seed, 4])
    latex = as_latex(pong_mcts.compare(tmp_path))
    ours, mine = (line for line in latex.splitlines() if line.startswith(("bc", "mine")))
    assert r"\dagger" in mine and r"\textbf{55.4}" in mine
    assert r"\dagger" not in ours and r"\textbf" not in ours and "$-$1.3" in ours
    facts = "3 training seeds", pong_mcts.TASKS["medium"].hash, pong_mcts.__version__
    assert all(fact in latex for fact in (*facts, r"\toprule", r"\bottomrule", r"\label{"))
    assert "IQM" not in latex


@pytest.mark.parametrize(
    ("method", "marked"),
    [("cql tuned", False), ("dyna", False), ("cql tuned lr=0.1", True)],
)
def test_latex_marks_only_rows_that_are_not_our_baselines(tmp_path, method, marked):
    latex = as_latex(pong_mcts.compare(write(tmp_path, method)))
    row = latex.split(r"\midrule")[1].split(r"\bottomrule")[0]
    assert method.split()[0] in row and (r"\dagger" in row) == marked


def test_the_plot_of_one_task_holds_its_caption_and_a_long_name(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    for name in ("bc", "learning_rate=0.0001 " * 5 + "W" * 40):
        write(tmp_path, name)
    pong_mcts.compare(tmp_path).plot(tmp_path / "plot.png")
    (figure,) = figures
    figure.draw_without_rendering()
    drawn, (width, height), (panel,) = figure.get_tightbbox(), figure.get_size_inches(), figure.axes
    assert 0 <= drawn.x0 < drawn.x1 <= width and 0 <= drawn.y0 < drawn.y1 <= height
    assert panel.get_position().width * width > 2


@pytest.mark.parametrize("folder", [".", "run/scores", "a/b/c"])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"method": "n", "task": "replay"}, "unlike tasks"),
        ({"seed": 1, "task_hash": "g"}, "hashes differ"),
        ({"seed": 1, "protocol": "v4"}, "unlike protocols"),
        ({"seed": 1, "returns": [1]}, "unlike games"),
        ({}, "Two runs are of 'm'.*0.json and .*1.json"),
    ],
)
def test_unlike_runs_are_refused(tmp_path, folder, other, message):
    write(tmp_path / folder, task="own")
    write(tmp_path / folder, **{"task": "own"} | other)
    with pytest.raises(UsageError, match=message):
        pong_mcts.compare(tmp_path)


@pytest.mark.parametrize(
    "odd",
    [
        *({"returns": [1, value]} for value in (22, -22, float("nan"), True, None, "1")),
        *({"trial": Trial(episodes=2)._asdict() | part} for part in ({"seed": -1}, {"extra": 1})),
        *({"trial": Trial(episodes=2, max_steps=steps)._asdict()} for steps in (0, 10**6, True)),
        *({"trial": trial} for trial in ({"episodes": 2}, None, Trial()._asdict())),
        *({"seed": seed} for seed in (-1, True, 1.5)),
        {"protocol": "v5"},
        {"task_hash": "0" * 16},
        {"method": " "},
        {"seconds": -1},
    ],
    ids=str,
)
def test_a_senseless_score_is_refused_even_if_it_would_not_be_used(tmp_path, odd):
    write(tmp_path / "scores")
    write(tmp_path / "scores", **{"task": "replay"} | odd)
    with pytest.raises(DataError, match=r"1\.json"):
        pong_mcts.compare(tmp_path, tasks="medium")


def test_scores_are_found_once_at_any_depth_and_through_links(tmp_path):
    top = tmp_path / "runs"
    first = write(top / "a/b/c/d/replay-0/scores")
    write(top / "a/scores/older", seed=1)
    write(tmp_path / "elsewhere", seed=2).rename(tmp_path / "elsewhere/LOUD.JSON")
    for name, target in {"far": "../elsewhere", "loop": ".", "again": "a", "x.json": first}.items():
        (top / name).symlink_to(target)
    found = pong_mcts.compare([top, "runs/a/../a", first, top])
    assert found.methods["m"].cells["medium"].seeds == 3 and found.left_out == {}


def test_what_is_not_used_is_named(tmp_path, capsys):
    write(tmp_path)
    unused = [
        write(tmp_path, protocol="v4"),
        write(tmp_path, returns=[0]),
        write(tmp_path, "other", protocol="whammy"),
        write(tmp_path, task="replay"),
        *(tmp_path / name for name in ("notes.json", "broken.json", "unfinished")),
    ]
    unused[-3].write_text("[1]")
    unused[-2].symlink_to("nowhere")
    unused[-1].mkdir()
    (unused[-1] / "run.json").write_text('{"format_version": 1, "settings": {}}')
    found = pong_mcts.compare(tmp_path, tasks="medium", protocol="sticky")
    said = capsys.readouterr().err
    assert found.left_out.keys() == {*map(str, unused)} and "'other'" in said
    assert all(str(path) in said for path in unused)
    assert found.methods["m"].cells["medium"].mean_return.value == 2
    with pytest.raises(UsageError, match="not a finished run"):
        pong_mcts.compare([tmp_path, "unfinished"])


def test_an_empty_folder_is_refused_wherever_it_is_named(tmp_path):
    write(tmp_path / "full").with_name("notes.json").write_text("[]")
    (tmp_path / "empty").mkdir()
    for paths in (["empty", "full"], ["full", "empty"]):
        with pytest.raises(UsageError, match="empty holds no runs"):
            pong_mcts.compare(paths)


def test_other_tools_files_are_named_and_do_not_stop_the_table(tmp_path):
    score = write(tmp_path / "scores")
    others = {
        "sacred/run.json": '{"status": "COMPLETED"}',
        "optuna/best.json": '{"trial": 3}',
        "ray/result.json": '{"loss": 1}\n{"loss": 2}\n',
        "wandb/summary.json": "",
        "scores/renamed.txt": score.read_text(),
        "old.json.bak": score.read_text(),
    }
    for name, text in others.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = pong_mcts.compare(tmp_path)
    assert found.left_out.keys() == {str(tmp_path / name) for name in others}
    assert found.methods["m"].cells["medium"].seeds == 1
    (tmp_path / "scores/cut.json").touch()
    with pytest.raises(DataError, match=r"cut\.json is damaged"):
        pong_mcts.compare(tmp_path)


def test_unlikely_returns_are_pointed_out(tmp_path, capsys):
    for seed, last in enumerate([9, 9, 0.5]):
        write(tmp_path, seed=seed, returns=[1, 5, last])
    pong_mcts.compare(tmp_path)
    said = capsys.readouterr().err
    assert "Seed 1 of 'm' on medium has the same return" in said
    assert "2.json has returns that are not whole" in said and "Seed 2" not in said


def test_a_score_as_an_editor_saves_it_and_a_newer_one(tmp_path):
    path = write(tmp_path)
    text, before = path.read_text(), pong_mcts.compare(path)
    (tmp_path / "._0.json").write_bytes(b"\0\5")
    shutil.copy(path, write(tmp_path / ".ipynb_checkpoints"))
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert pong_mcts.compare(tmp_path) == before
    for changed, message in [(text.replace('n": 1', 'n": 3'), "Upgrade"), (text[:50], "damaged")]:
        path.write_text(changed)
        with pytest.raises(DataError, match=message):
            pong_mcts.compare(tmp_path)


def test_a_task_can_be_picked_out_of_a_wider_grid(tmp_path, cli):
    for method, task in [("ours", "medium"), ("ours", "replay"), ("yours", "replay")]:
        write(tmp_path, method, task)
    assert "or --task replay." in cli("compare", tmp_path)[2]
    advice = cli("compare", tmp_path, "--task", "medium", "--task", "replay")[2]
    assert "--task" not in advice and "--partial" in advice
    found = json.loads(cli("compare", tmp_path, "--task", "replay", "--json")[1])
    assert list(found["tasks"]) == ["replay"] and found["methods"]["yours"]["iqm"]
    assert "Unknown task 'noisy'" in cli("compare", tmp_path, "--task", "noisy")[2]
    assert "of those tasks: 'yours'" in cli("compare", tmp_path, "--task", "medium")[2]


def test_cut_games_have_a_mean_return_and_no_normalised_score(tmp_path):
    trial = Trial(episodes=2, max_steps=9000)._asdict()
    for task in ("medium", "replay"):
        write(tmp_path, task=task, trial=trial, cut=0)
    assert pong_mcts.compare(tmp_path).methods["m"].iqm.value == pytest.approx(2213 / 40.86)
    for unknown_or_cut in ({}, {"cut": 1}):
        path = write(tmp_path, seed=1, trial=trial, **unknown_or_cut)
        found = pong_mcts.compare(tmp_path)
        assert found.methods["m"].iqm is found.methods["m"].cells["replay"].normalised_score is None
        for text in (str(found), found.to_markdown(), found.to_latex(), found.to_csv()):
            assert "2.0" in text and "54." not in text and "IQM" not in text
        assert "Mean return" in found.plot().get_supxlabel()
        path.unlink()


def test_every_version_is_named(tmp_path):
    record = {"format_version": 2, "settings": {}, "versions": {"pong-mcts": "0.3.7"}}
    write(tmp_path, version="0.9.1", record=record)
    write(tmp_path, seed=1)
    found = pong_mcts.compare(tmp_path)
    assert found.versions == ["0.3.7", "0.4.0 or earlier", "0.9.1"]
    for text in (str(found), found.to_markdown(), found.to_latex(), found.to_csv()):
        assert all(version in " ".join(text.split()) for version in found.versions)


def test_the_csv_has_a_row_for_each_run_and_no_formula(tmp_path, cli):
    write(tmp_path, '=SUM(1,"2")', returns=[-3, -5])
    write(tmp_path, '=SUM(1,"2")', seed=4)
    rows = csv.DictReader(cli("compare", tmp_path, "--format", "csv")[1].splitlines())
    assert [[row[k] for k in ("method", "task", "seed", "mean_return")] for row in rows] == [
        ['\'=SUM(1,"2")', "medium", "0", "-4.0"],
        ['\'=SUM(1,"2")', "medium", "4", "2.0"],
    ]


def test_the_baselines_join_on_the_users_tasks_and_keep_their_own_rows(tmp_path, cli):
    write(tmp_path, "cql tuned", "replay", returns=[21] * 30)
    found = pong_mcts.compare(tmp_path, baselines=True)
    cells = {name: row.cells["replay"] for name, row in found.methods.items()}
    assert list(found.tasks) == ["replay"] and cells["cql tuned"].mean_return.value == 21
    files = (ROOT / "results/tuned").glob("cql-tuned.replay.*")
    mean = np.mean([json.loads(path.read_text())["returns"] for path in files])
    assert cells["cql tuned (published)"].mean_return.value == pytest.approx(mean)
    alone = json.loads(cli("compare", "--baselines", "--task", "expert-small", "--json")[1])
    assert {"bc tuned", "dyna"} <= alone["methods"].keys()
    assert "nothing to compare" in cli("compare")[2]
    write(tmp_path, "short", "replay")
    with pytest.raises(UsageError, match="baselines were scored on 30 games"):
        pong_mcts.compare(tmp_path, baselines=True)


def test_rows_that_use_more_than_pixels_and_actions_come_last_and_say_so(tmp_path):
    for method in ("dyna", "bc", "zeta", "bc tuned"):
        write(tmp_path, method, "expert")
        write(tmp_path, method, "replay")
    found = pong_mcts.compare(tmp_path).renamed({"dyna": "<a>"})
    assert [*found.methods] == ["bc tuned", "zeta", "bc", "<a>"]
    said = "bc learns the search's visit counts; <a> is given object positions."
    assert f"more than pixels and actions: {said}" in " ".join(str(found).split())
    for text in (found.to_markdown(), found.to_latex(), found._repr_html_()):
        assert "is given object positions" in text and "<a>" not in text and "auxiliary" not in text
    assert said in " ".join(found.plot().get_supxlabel().split())
    # This task has no visit counts.
    assert [*pong_mcts.compare(tmp_path, tasks="replay").privileged] == ["dyna"]


def test_differences_are_paired_by_seed(tmp_path, cli):
    before, after = [-10, 0, 10], [-9, 2, 14]
    for seed in range(3):
        write(tmp_path, "bc", seed=seed, returns=[before[seed]] * 2)
        write(tmp_path, "bc lr=1", seed=seed, returns=[after[seed]] * 2)
    write(tmp_path, "bc", seed=3, returns=[21, 21])
    write(tmp_path, "unpaired", seed=7)
    options = "--rename", "bc lr=1=fast", "--rename", "bc=base", "--against", "bc"
    rows = json.loads(cli("compare", tmp_path, *options, "--json")[1])["methods"]
    wanted = 7 / 3, *stats.ttest_rel(after, before).confidence_interval()
    assert [*rows["fast"]["difference"].values()] == pytest.approx(wanted, abs=1e-2)
    assert rows["base"]["difference"] is rows["unpaired"]["difference"] is None

    found = pong_mcts.compare(tmp_path).differences_from("bc").renamed({"bc": "base"})
    assert "| bc lr=1 | 2.3 (-1.5 to 6.1) |" in found.to_markdown()
    assert "return from base" in found.to_latex() and r"base$^\dagger" not in found.to_latex()
    for wrong in ({"base": "unpaired"}, {"bc": "x"}, {"base": " "}):
        with pytest.raises(UsageError):
            found.renamed(wrong)
