import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pong_mcts
from pong_mcts.benchmark.scores import Score, Trial
from pong_mcts.errors import DataError, UsageError
from pong_mcts.ops.intervals import stratified_iqm
from pong_mcts.report.comparison import as_latex, as_markdown, write_plot

SHORT = {"episodes": 1, "max_steps": 70}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pong_mcts.train.curve.Curve._plot", lambda *_: None)


@settings(max_examples=4)
@given(st.integers(0, 2**31), st.lists(st.integers(3, 6), min_size=2, max_size=4))
def test_the_iqm_and_its_interval_are_scipys(seed, counts):
    rng = np.random.default_rng(seed)
    scores = [rng.normal(10 * task, 8, count) for task, count in enumerate(counts)]

    def iqm(*tasks, axis=-1):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    wanted = stats.bootstrap(scores, iqm, method="percentile", rng=rng).confidence_interval
    found = stratified_iqm(scores)
    assert found.value == pytest.approx(iqm(*scores))
    assert found[1:] == pytest.approx(wanted, abs=0.05 * (wanted.high - wanted.low))


def write(folder, method="m", task="medium", seed=0, returns=(1, 3), task_hash="h", **trial):
    path, trial = (
        folder / f"{len(list(folder.glob('*.json')))}.json",
        Trial(episodes=len(returns), **trial),
    )
    Score(
        method=method, task=task, task_hash=task_hash, seed=seed, trial=trial, returns=returns
    ).write(path)
    return path


def test_the_table_holds_normalised_means(tmp_path, cli):
    for seed, (task, returns) in enumerate(
        [("medium", -20.13), ("medium", 20.73), ("replay", 0.3), ("replay", 10.515)]
    ):
        write(tmp_path, task=task, seed=seed, returns=[returns] * 2)
    row = json.loads(cli("compare", tmp_path, "--json")[1])["methods"]["m"]
    assert row["cells"]["medium"]["normalised_score"] == pytest.approx(
        {"value": 50, "low": 0, "high": 100}
    )
    assert row["iqm"]["value"] == pytest.approx(62.5)
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "already exists" in cli("compare", tmp_path, "--plot", "comparison.png")[2]


def test_a_methods_name_stays_text(tmp_path):
    found = pong_mcts.compare(write(tmp_path, "[a|b_c]\n<i> $\\x{$ 5%"))
    assert r"| \[a\|b\_c\] \<i\> \$\\x{\$ 5% | 54.2 (51.7 to 56.6)\* | 54.2\* |" in as_markdown(
        found
    )
    assert (
        r"{[}a\textbar{}b\_c{]} \textless{}i\textgreater{} \$\textbackslash{}x\{\$ 5\% &"
        in as_latex(found)
    )
    write_plot(tmp_path / "plot.svg", found)
    assert "<i>" not in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"method": "n", "task": "replay"}, "unlike tasks"),
        ({"seed": 1, "task_hash": "g"}, "hashes differ"),
        ({"seed": 1, "protocol": "v4"}, "unlike protocols"),
        ({"seed": 1, "returns": [1]}, "unlike games"),
        ({}, "Two runs are of 'm'"),
    ],
)
def test_unlike_runs_are_refused(tmp_path, other, message):
    with pytest.raises(UsageError, match=message):
        pong_mcts.compare([write(tmp_path), write(tmp_path, **other)])
    if "task" in other:
        assert pong_mcts.compare(tmp_path, partial=True).methods["n"].iqm is None


def test_a_score_as_an_editor_saves_it_and_a_newer_one(tmp_path):
    path = write(tmp_path)
    text, before = path.read_text(), pong_mcts.compare(path)
    (tmp_path / "._0.json").write_bytes(b"\0\5")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert pong_mcts.compare(tmp_path) == before
    for changed, message in [(text.replace('n": 1', 'n": 2'), "Upgrade"), (text[:50], "damaged")]:
        path.write_text(changed)
        with pytest.raises(DataError, match=message):
            pong_mcts.compare(path)


def test_from_the_command_line_to_a_table(small_tasks, cli):
    for run, words in {"a": ["bc"], "b": ["cql", "--lr", 0.01]}.items():
        cli(
            "train",
            *words,
            small_tasks,
            "--task",
            "replay",
            "--steps",
            2,
            "--batch",
            8,
            "--out",
            run,
        )
        result = json.loads(
            cli("eval", run, "--protocol", "sticky", "--episodes", 1, "--max-steps", 70, "--json")[
                1
            ]
        )
        assert result["task_hash"] == pong_mcts.TASKS["replay"].hash
    found = json.loads(cli("compare", "a", "b", "--json")[1])["methods"]
    assert list(found) == ["bc steps=2 batch=8", "cql steps=2 batch=8 learning_rate=0.01"]
    assert (
        found["cql steps=2 batch=8 learning_rate=0.01"]["iqm"]["value"]
        == result["normalised_score"]
    )
    shutil.rmtree("a/scores")  # It plays the games that the other has.
    assert json.loads(cli("compare", "a", "b", "--json", "--workers", 1)[1])["methods"] == found


def test_a_users_method_goes_on_after_a_kill(small_tasks):
    calls = []

    def mine(task, seed):
        calls.append((task, seed))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return lambda frame: 2 * seed

    with pytest.raises(KeyboardInterrupt):
        pong_mcts.run_benchmark(mine, ["medium", "noisy"], 2, out="grid", **SHORT)
    found = pong_mcts.run_benchmark(mine, ["medium", "noisy"], 2, out="grid", **SHORT)
    assert calls == [("medium", 0), ("noisy", 0), ("medium", 1), ("medium", 1), ("noisy", 1)]
    wanted = np.mean(
        [
            pong_mcts.evaluate(lambda _, a=a: a, 1, "sticky", max_steps=70).mean_return
            for a in (0, 2)
        ]
    )
    assert found.methods["mine"].cells["noisy"].mean_return.value == wanted
    assert pong_mcts.compare("grid") == found
    with pytest.raises(UsageError, match="holds a benchmark with method='mine'"):
        pong_mcts.run_benchmark(mine, "noisy", 1, out="grid", name="other", **SHORT)


def test_our_method_takes_the_tasks_that_suit_it(small_tasks, tmp_path):
    options = {"source": small_tasks, "workers": 1, "steps": 1, "batch": 4, **SHORT}
    assert list(pong_mcts.run_benchmark("pc", seeds=1, out="pc", **options).tasks) == [
        "expert",
        "expert-small",
    ]
    assert pong_mcts.load_agent("pc/expert-0").policy.config.procedure == "search"
    for method, tasks, message in [
        ("pc", ["medium"], "withholds"),
        ("ppo", None, "Unknown method"),
    ]:
        with pytest.raises(UsageError, match=message):
            pong_mcts.run_benchmark(method, tasks, out="never", **options)
    assert not (tmp_path / "never").exists()
    with pytest.raises(UsageError, match="holds a benchmark with method='pc steps=1 batch=4'"):
        pong_mcts.run_benchmark("pc", out="pc", name="pc steps=1 batch=4", lr=0.1, **options)


def test_a_task_can_be_picked_out_of_a_wider_grid(tmp_path, cli):
    for method, task in [("ours", "medium"), ("ours", "replay"), ("yours", "replay")]:
        write(tmp_path, method, task)
    assert "--task" in cli("compare", tmp_path)[2]
    found = json.loads(cli("compare", tmp_path, "--task", "replay", "--json")[1])
    assert list(found["tasks"]) == ["replay"] and found["methods"]["yours"]["iqm"]
    assert "Unknown task 'noisy'" in cli("compare", tmp_path, "--task", "noisy")[2]
    assert "of those tasks: 'yours'" in cli("compare", tmp_path, "--task", "medium")[2]


def test_an_iqm_over_unequally_many_seeds_says_so(tmp_path, cli):
    for task in ("medium", "replay"):
        write(tmp_path, task=task)
    assert "weigh more" not in cli("compare", tmp_path)[2]
    write(tmp_path, seed=1)
    assert "'m' has more seeds on some tasks" in cli("compare", tmp_path)[2]


def test_workers_give_the_scores_that_one_process_does():
    def mine(task, seed):
        return lambda frame: 2 + seed

    one, two = (
        pong_mcts.run_benchmark(mine, "noisy", 2, out=f"on-{n}", workers=n, **SHORT) for n in (1, 2)
    )
    assert one == two == pong_mcts.compare("on-2")
