"""`run_benchmark`, and `compare` on real runs."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tracker
from tracker import SHORT, Tracker, Tracking

import pong_mcts
from pong_mcts.errors import DataError, PongError, UsageError

EVAL = "--episodes", 1, "--max-steps", 70, "--workers", 1, "--json"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def benchmark(small_tasks):
    return partial(pong_mcts.run_benchmark, source=small_tasks, workers=1, **SHORT)


def means(found, task="replay"):
    return {name: row.cells[task].mean_return.value for name, row in found.methods.items()}


def test_a_method_with_its_own_network_is_scored_as_it_was_trained(benchmark, cli):
    assert means(benchmark(Tracking, "replay", 1, out="runs/toward")) == {"Tracking": 0}
    benchmark(Tracking, "replay", 1, out="runs/deeper/away", name="away", target=-1)
    benchmark("bc", "replay", 1, out="runs/bc", name="ours", steps=1, batch=4)
    wanted = {"Tracking": 0, "away": -1, "ours": -1}
    assert means(pong_mcts.compare("runs")) == wanted

    for run in ("deeper/away", "bc"):  # They play the games that the other has played.
        shutil.rmtree(f"runs/{run}/replay-0/scores")
    with pytest.raises(PongError, match=r"--method FILE\.py:Tracking.*`compare` takes `method`"):
        pong_mcts.compare("runs")
    assert means(pong_mcts.compare("runs", method=Tracking)) == wanted
    shutil.rmtree("runs/toward/replay-0/scores")
    method = "--method", f"{tracker.__file__}:Tracking"
    rows = json.loads(cli("compare", "runs", *method, "--workers", 1, "--json")[1])["methods"]
    assert {name: row["cells"]["replay"]["mean_return"]["value"] for name, row in rows.items()} == (
        wanted
    )


def test_each_run_plays_with_the_class_of_its_name(small_tasks, benchmark):
    class Contrary(Tracking):
        def agent(self, network):
            return Tracker(-network.gain.item())

    benchmark("bc", "replay", 1, out="runs/bc", name="ours", steps=1, batch=4)
    for kind in (Tracking, Contrary):
        pong_mcts.fit(kind, small_tasks, task="replay", out=f"runs/{kind.__name__}")
    for wrong in ("Tracking", Tracking(), [Tracking, type("Tracking", (Tracking,), {})]):
        with pytest.raises(UsageError, match=r"must be a subclass|Two of the methods"):
            pong_mcts.compare("runs", method=wrong)
    found = pong_mcts.compare("runs", method=[Contrary, Tracking])
    assert means(found) == {"Contrary": -1, "Tracking": 0, "ours": -1}


def test_a_warm_start_is_part_of_the_name(small_tasks, benchmark):
    for name, target in {"a/start": 1, "b/start": -1}.items():
        pong_mcts.fit(Tracking, small_tasks, task="replay", out=name, target=target)
    steps = []
    run = partial(benchmark, Tracking, "replay", 1, out="grid", target=0.5, lr=1e-9)
    found = run(init="b/start", callback=lambda step, _: steps.append(step))
    assert means(found) == {"Tracking learning_rate=1e-09 target=0.5 init=b/start": -1}
    assert steps == [1, 2] and "name" not in json.loads(Path("grid/replay-0/run.json").read_text())
    with pytest.raises(UsageError, match="other weights in `init`"):
        run(init="a/start")


@pytest.mark.slow
def test_workers_train_a_class_that_they_cannot_import(benchmark, small_tasks, capfd):
    class Local(tracker.Elsewhere):
        folder: str = str(small_tasks)

    benchmark(Local, "replay", 2, out="grid", workers=2, callback=lambda *_: None)
    said = capfd.readouterr().err
    assert "Training Local on replay, seed 1.\n" in said
    assert "\r" not in said.partition("Training Local")[2]  # Progress bars would collide.
    assert [means(pong_mcts.compare(f"grid/replay-{s}"))["Local"] for s in (0, 1)] == [0, -1]


def test_from_the_command_line_to_a_table(small_tasks, cli):
    options = "--task", "replay", "--steps", 2, "--batch", 8, "--lr", 0.01
    cli("train", "cql", small_tasks, *options, "--out", "run")
    result = json.loads(cli("eval", "run", "--protocol", "sticky", *EVAL)[1])
    assert result["task_hash"] == pong_mcts.TASKS["replay"].hash
    ((name, row),) = json.loads(cli("compare", "run", "--json")[1])["methods"].items()
    assert name == "cql steps=2 batch=8 learning_rate=0.01"
    assert row["cells"]["replay"]["mean_return"]["value"] == result["mean_return"]


@pytest.mark.parametrize("release", ["now", "0.3.0"])
def test_a_run_keeps_its_name_under_any_protocol(benchmark, cli, release):
    benchmark("bc", "replay", 1, out="grid", name="mine", steps=1, batch=4)
    if release == "0.3.0":
        for path in Path("grid").rglob("*.json"):
            if isinstance(fields := json.loads(path.read_text()), dict):
                kept = {key: fields[key] for key in fields.keys() - {"name", "player", "record"}}
                path.write_text(json.dumps(kept))
    run = shutil.move("grid/replay-0", "moved")
    cli("eval", run, "--protocol", "v4", *EVAL)
    for protocol in ("v4", "sticky"):
        assert list(pong_mcts.compare(run, protocol=protocol).methods) == ["mine"]


def test_another_runs_score_is_refused(benchmark):
    benchmark("bc", "replay", 2, out="a", name="same", steps=1, batch=4)
    benchmark("bc", "replay", 1, out="b", name="same", steps=2, batch=4)
    (own,) = Path("a/replay-0/scores").iterdir()
    for other, message in [("a/replay-1", "seed=1"), ("b/replay-0", "steps=2")]:
        shutil.copy(Path(other, "scores", own.name), own)
        for path in ("a/replay-0", own):
            with pytest.raises(DataError, match=f"does not belong.*{message}"):
                pong_mcts.compare(path)
        with pytest.raises(DataError, match="does not belong"):
            benchmark("bc", "replay", 1, out="a", name="same", steps=1, batch=4)


def by_seed(task, seed, sign=1):
    return Tracker(sign if seed == 0 else -sign)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        *(
            ("bc", {name: 7}, f"Leave out `{name}`")
            for name in ("seed", "task", "resume", "config")
        ),
        ("bc", {"network": Tracker()}, "same network"),
        ("bc", {"seeds": [0, True]}, "whole number"),
        ("bc", {"seeds": []}, "empty"),
        ("bc", {"name": 3}, "`name`"),
        ("pc", {"tasks": "medium"}, "withholds"),
        ("ppo", {}, "Unknown method"),
        (by_seed, {"seed": 7}, "Leave out `seed`"),
        (by_seed, {"steps": 7}, "functools.partial"),
        (partial(by_seed, seed=7), {}, "task and seed"),
        (partial(by_seed, "replay"), {}, "`task` is bound"),
        (partial(Tracking, steps=1), {}, "class itself"),
    ],
)
def test_what_would_mislabel_a_run_is_refused_before_any_work(method, options, message):
    with pytest.raises(UsageError, match=message):
        pong_mcts.run_benchmark(method, out="never", **options)
    assert not Path("never").exists()


def test_each_seed_is_trained_once_on_the_tasks_that_suit_the_method(benchmark):
    found = benchmark(
        "pc", seeds=[np.int64(4), 4], out="pc", steps=1, batch=4, seed=None, task=None
    )
    assert {
        task: cell.seeds for task, cell in found.methods["pc steps=1 batch=4"].cells.items()
    } == {
        "expert": 1,
        "expert-small": 1,
    }
    settings = json.loads(Path("pc/expert-small-4/run.json").read_text())["settings"]
    assert (settings["seed"], settings["task"]) == (4, "expert-small")
    with pytest.raises(UsageError, match="holds a benchmark with method='pc steps=1 batch=4'"):
        benchmark("pc", out="pc", name="pc steps=1 batch=4", steps=1, batch=4, lr=0.1)


def test_a_users_function_goes_on_after_a_kill(capsys):
    calls = []

    def mine(task, seed):
        calls.append((task, seed))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return by_seed(task, seed)

    with pytest.raises(KeyboardInterrupt):
        pong_mcts.run_benchmark(mine, ["medium", "noisy"], 2, out="grid", **SHORT)
    found = pong_mcts.run_benchmark(mine, ["medium", "noisy"], 2, out="grid", **SHORT)
    assert calls == [("medium", 0), ("noisy", 0), ("medium", 1), ("medium", 1), ("noisy", 1)]
    said = capsys.readouterr().err
    assert "2 of the 4 runs are finished" in said and "Training mine on noisy, seed 1." in said
    assert "Run 4 of 4 (mine on noisy, seed 1): mean return -1.0." in said
    assert means(found, "noisy") == {"mine": -0.5} and pong_mcts.compare("grid") == found
    with pytest.raises(UsageError, match="nothing to compare"):  # It kept no weights to play with.
        pong_mcts.compare("grid", protocol="v4")
    with pytest.raises(UsageError, match="holds a benchmark with method='mine'"):
        pong_mcts.run_benchmark(mine, "noisy", 1, out="grid", name="other", protocol="v4", **SHORT)


def test_partials_with_different_settings_are_different_methods():
    for sign in (1, -1):
        pong_mcts.run_benchmark(partial(by_seed, sign=sign), "replay", 1, out=f"{sign}", **SHORT)
    assert means(pong_mcts.compare(".")) == {"by_seed sign=1": 0, "by_seed sign=-1": -1}
    with pytest.raises(UsageError, match="holds a benchmark"):
        pong_mcts.run_benchmark(partial(by_seed, sign=2), out="1", name="by_seed sign=2", **SHORT)


def test_a_partials_name_has_no_address_and_no_long_value():
    def name(**bound):
        function = partial(lambda task, seed, **_: "random", **bound)
        out = str(len(list(Path().iterdir())))
        found = pong_mcts.run_benchmark(function, "replay", 1, out=out, episodes=1, max_steps=1)
        return next(iter(found.methods))

    assert name(z=(1, 2), loss=np.mean, f="a") == "<lambda> f=a loss=mean z=[1,2]"
    assert name(o=object()) == name(o=object())
    large = [name(sign=np.eye(2000)[row]) for row in (500, 501, 500)]
    assert large[0] == large[2] != large[1] and len(large[0]) < 40


def test_a_score_under_the_name_of_other_games_is_not_overwritten():
    pong_mcts.run_benchmark(by_seed, "replay", 1, out="grid", episodes=1, max_steps=1)
    Path("grid/replay-0/scores/sticky-1-0-1.json").rename("grid/replay-0/scores/sticky-1-0-2.json")
    with pytest.raises(DataError, match="other games than its name says"):
        pong_mcts.run_benchmark(by_seed, "replay", 1, out="grid", episodes=1, max_steps=2)


def test_a_network_that_is_shared_between_seeds_is_pointed_out(capsys):
    network = Tracker()
    pong_mcts.run_benchmark(lambda *_: network, "replay", 2, out="grid", episodes=1, max_steps=1)
    assert "not independent" in capsys.readouterr().err


def test_the_command_and_its_curves(small_tasks, cli):
    options = "--task", "replay", "--source", small_tasks, "--seeds", 2, *EVAL
    for target in (1, 3):
        method = f"{tracker.__file__}:Tracking", "--target", target, "--name", f"_to {target}"
        found = json.loads(cli("benchmark", *method, *options, "--out", f"runs/{target}")[1])
        assert found["methods"][f"_to {target}"]["cells"]["replay"]["seeds"] == 2
    function = f"{__file__}:by_seed", "--task", "replay", "--out", "runs/f", "--seeds", 2, *EVAL[:4]
    assert "by_seed,replay,1,-1.0" in cli("benchmark", *function, "--format", "csv")[1]
    assert "Leave out --lr" in cli("benchmark", *function, "--lr", 1)[2]

    Path("runs/3/replay-1/curve.json").write_text(
        '[{"step": 1, "loss": 5}, {"step": 2, "loss": 0}]'
    )
    figure = pong_mcts.compare("runs").plot_curves(metric="loss")
    (panel,) = figure.axes
    assert [line.get_ydata()[0] for line in panel.lines] == [1, (9 + 5) / 2]
    assert {5, 9} <= {*panel.collections[1].get_paths()[0].vertices[:, 1]}
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_to 1", "_to 3"]
    assert "These runs have: loss" in cli("compare", "runs", "--curves", "curves.png")[2]
    assert cli("compare", "runs", "--curves", "curves.png", "--metric", "loss")[0] == 0
    assert Path("curves.png").exists()


def test_none_is_a_value_and_a_keyword_with_two_meanings_is_refused(small_tasks):
    class Mine(Tracking):
        clip: float | None = 10.0
        lr: float = 1.0
        workers: int = 0

    run = partial(
        pong_mcts.run_benchmark, Mine, "replay", 1, out="out", source=small_tasks, **SHORT
    )
    assert list(run(clip=None, lr=0.5).methods) == ["Mine clip=None lr=0.5"]
    for other in ({"clip": 10.0}, {"lr": 0.25}):
        with pytest.raises(UsageError, match="holds a benchmark"):
            run(**other)
    with pytest.raises(UsageError, match="`workers`"):
        run(workers=1)


def test_a_searching_method_can_be_scored_by_its_prior_and_gives_a_curve(benchmark):
    watched = {"eval_every": 1, "eval_episodes": 1, "eval_max_steps": 1, "max_steps": 2}
    options = {"out": "out", "name": "m", "steps": 2, "batch": 16, **watched}
    found = benchmark("muzero", "replay", 1, without_search=True, **options)
    assert list(found.methods) == ["m simulations=0"]
    assert [*found.plot_curves().axes[0].lines[0].get_xdata()] == [1, 2]
    with pytest.raises(UsageError, match="does not search"):
        benchmark("bc", "replay", 1, without_search=True, out="never")
