"""A result never outlives the code that made it, and nothing else makes a run train again."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import tracker
from tracker import SHORT, Tracker, Tracking

import pong_mcts
from pong_mcts.errors import UsageError
from pong_mcts.train.methods import find_method

WAYS_OUT = r"overwrite=True.*--overwrite.*new folder"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def updates():
    return []


@pytest.fixture
def options(small_tasks, updates):
    watched = {"callback": lambda step, _: updates.append(step)}
    return {"source": small_tasks, "workers": 1, "out": "out", **watched, **SHORT}


def mine(sign):
    """One method before and after its loss has been edited."""

    class Mine(Tracking):
        def losses(self, network, batch, step):
            return {"loss": pong_mcts.Term((network.gain - sign * self.target) ** 2, len(batch))}

    return Mine


def means(found):
    return {name: row.cells["replay"].mean_return.value for name, row in found.methods.items()}


def settings_of(run):
    return json.loads(Path(run, "run.json").read_text())["settings"]


def test_an_edited_method_is_refused_until_it_may_overwrite(options, updates):
    run = partial(pong_mcts.run_benchmark, tasks="replay", **options)
    assert means(run(mine(-1), seeds=2)) == {"Mine": -1}
    updates.clear()
    run(mine(-1), seeds=2, episodes=2, overwrite=True)
    for seeds in (1, [5]):
        with pytest.raises(UsageError, match=f"other code .* in .*sign.*{WAYS_OUT}"):
            run(mine(1), seeds=seeds)
    assert not updates

    assert means(run(mine(1), seeds=1, overwrite=True)) == {"Mine": 0} and updates == [1, 2]
    assert [path.name for path in Path("out/replay-0/scores").iterdir()] == ["sticky-1-0-70.json"]
    assert means(run(mine(1), seeds=[0, 2])) == {"Mine": 0}
    assert means(pong_mcts.compare("out")) == {"Mine #1": 0, "Mine #2": -1}


def test_an_edited_method_is_not_resumed_or_tuned_on(small_tasks, options, updates):
    pong_mcts.fit(mine(-1), small_tasks, task="replay", out="run")
    pong_mcts.fit(mine(-1), small_tasks, out="run", resume=True)
    with pytest.raises(UsageError, match=r"other code.*new folder"):
        pong_mcts.fit(mine(1), small_tasks, out="run", resume=True)

    tune = partial(pong_mcts.tune, task="replay", **options)
    assert tune(mine(-1), over={"target": [-2, 2]}).best == {"target": -2}
    for values in ([-2, 2], [3]):
        with pytest.raises(UsageError, match=f"other code.*{WAYS_OUT}"):
            tune(mine(1), over={"target": values})
    assert tune(mine(1), over={"target": [-2, 2]}, overwrite=True).best == {"target": 2}


@pytest.mark.parametrize(
    "call",
    [
        partial(pong_mcts.run_benchmark, Tracking, "replay", 1),
        partial(pong_mcts.tune, Tracking, "replay", {"target": [0.5]}),
    ],
)
def test_other_weights_in_init_are_refused(small_tasks, options, call):
    for target in (1, -1):
        shutil.rmtree("start", ignore_errors=True)
        pong_mcts.fit(Tracking, small_tasks, task="replay", out="start", target=target)
        if target == -1:
            with pytest.raises(UsageError, match=f"other weights in `init`.*{WAYS_OUT}"):
                call(init="start", lr=1e-9, **options)
        call(init="start", lr=1e-9, overwrite=True, **options)
        (score,) = Path("out").rglob("scores/*.json")
        assert json.loads(score.read_text())["returns"] == [min(target, 0)]


def test_a_weights_file_that_a_setting_names_is_part_of_the_code(options):
    class Taught(Tracking):
        teacher: str = ""

    calls = (
        partial(pong_mcts.run_benchmark, Taught, "replay", 1, teacher="teacher.pt"),
        partial(pong_mcts.tune, Taught, "replay", {"teacher": ["teacher.pt"]}),
    )
    for number, call in enumerate(calls):
        Path("teacher.pt").write_text("first")
        call(**options | {"out": f"{number}"})
        Path("teacher.pt").write_text("trained again")
        with pytest.raises(UsageError, match=r"teacher\.pt"):
            call(**options | {"out": f"{number}"})


def test_a_trainer_objects_settings_count_and_its_own_bookkeeping_does_not():
    @dataclass
    class Trainer:
        lr: float
        calls: int = 0

        def __call__(self, task, seed):
            self.calls += 1
            return "random"

    run = partial(pong_mcts.run_benchmark, tasks="replay", episodes=1, max_steps=2)
    run(trainer := Trainer(0.1), seeds=1, out="out")
    shutil.move("out", "moved")
    run(trainer, seeds=2, out="moved", episodes=2)
    run(fresh := Trainer(0.1), seeds=2, out="moved", episodes=2)
    assert (trainer.calls, fresh.calls) == (2, 0)
    with pytest.raises(UsageError, match=WAYS_OUT):
        run(Trainer(0.2), seeds=1, out="moved")


def test_a_function_that_has_crashed_may_be_mended():
    def broken(task, seed):
        return 3

    def mended(task, seed):
        raise KeyboardInterrupt

    for function, error in [(broken, UsageError), (mended, KeyboardInterrupt)]:
        with pytest.raises(error):
            pong_mcts.run_benchmark(function, "replay", 1, out="out", **SHORT)
    found = pong_mcts.run_benchmark(lambda *_: Tracker(1), "replay", 1, out="out", **SHORT)
    assert means(found) == {"<lambda>": 0}


def test_functions_with_one_name_are_not_seeds_of_one_method():
    for seed, function in enumerate([lambda *_: Tracker(1), lambda *_: Tracker(-1)]):
        pong_mcts.run_benchmark(function, "replay", [seed], out=f"{seed}", name="mine", **SHORT)
    apart = Path("apart")
    apart.mkdir()
    for number, score in enumerate(sorted(Path().glob("*/replay-*/scores/*"))):
        shutil.copy(score, apart / f"{number}.json")
    for paths in (["0", "1"], apart):
        assert means(pong_mcts.compare(paths)) == {"mine #1": 0, "mine #2": -1}


class Contrary(Tracking):
    def agent(self, network):
        return Tracker(-network.gain.item())


def test_another_players_score_does_not_become_the_runs(options, cli):
    pong_mcts.run_benchmark(Tracking, "replay", 1, **options)
    command = "eval", "out/replay-0", "--protocol", "sticky", "--episodes", 1, "--max-steps", 70
    played = cli(*command, "--workers", 1, "--json", "--method", f"{__file__}:Contrary")
    assert json.loads(played[1])["mean_return"] == -1 and "not kept" in played[2]
    assert means(pong_mcts.compare("out")) == {"Tracking": 0}

    shutil.rmtree("out/replay-0/scores")
    cli(*command, "--workers", 1, "--method", f"{tracker.__file__}:Tracking")
    assert means(pong_mcts.compare("out")) == {"Tracking": 0}


def test_a_new_seed_takes_the_stored_settings_after_a_default_has_changed(options, monkeypatch):
    run = partial(pong_mcts.run_benchmark, "cql", "replay", steps=1, batch=4, **options)
    run(1)
    before, cql = settings_of("out/replay-0")["alpha"], find_method("cql")
    try:
        with monkeypatch.context() as patch:
            patch.setattr(cql.model_fields["alpha"], "default", 0.7)
            cql.model_rebuild(force=True)
            assert cql().alpha == 0.7
            (row,) = run(2).methods.values()
    finally:
        cql.model_rebuild(force=True)
    assert row.cells["replay"].seeds == 2 and settings_of("out/replay-1")["alpha"] == before
    with pytest.raises(UsageError, match=f"alpha={before}.*{WAYS_OUT}"):
        run(3, alpha=0.7)


def test_a_functions_folder_without_runs_goes_on_and_then_knows_its_code():
    def mine(task, seed):
        return Tracker(gain)

    gain, run = 1, partial(pong_mcts.run_benchmark, mine, "replay", out="old", **SHORT)
    trial = {"protocol": "sticky", "seed": 0, **SHORT}
    score = {"format_version": 1, "method": "mine", "task": "replay", "seed": 0, "trial": trial}
    score |= {"task_hash": pong_mcts.TASKS["replay"].hash, "returns": [5.0], "seconds": 1.0}
    Path("old/replay-0/scores").mkdir(parents=True)
    Path("old/replay-0/scores/sticky-1-0-70.json").write_text(json.dumps(score))
    Path("old/.benchmark").write_text("method='mine'")
    assert means(run(2)) == means(pong_mcts.compare("old")) == {"mine": 2.5}
    gain = -1
    with pytest.raises(UsageError, match=WAYS_OUT):
        run(1)


def test_a_tuning_whose_scores_lie_beside_its_runs_goes_on(options, updates):
    trial = {"protocol": "sticky", "seed": 1000, **SHORT}
    score = {"format_version": 1, "method": "bc steps=1", "task": "replay", "seed": 100}
    score |= {"task_hash": pong_mcts.TASKS["replay"].hash, "trial": trial}
    Path("out/scores").mkdir(parents=True)
    Path("out/.tuning").write_text("method='bc', task='replay'")
    for temperature, mean in {"0.0": 3.0, "1e-05": 4.0}.items():
        path = Path(f"out/scores/0123456789ab-100-{temperature}-sticky-1-1000-70.json")
        path.write_text(json.dumps(score | {"returns": [mean]}))
    for _ in range(2):
        found = pong_mcts.tune("bc", "replay", {"temperature": [0, 1e-5]}, steps=1, **options)
        assert [trial.returns for trial in found.trials] == [[3], [4]] and not updates
