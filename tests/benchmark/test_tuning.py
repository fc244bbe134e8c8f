import json
from functools import partial
from pathlib import Path

import pytest
import torch
import tracker
from tracker import SHORT, Tracking

import pong_mcts
from pong_mcts.benchmark import jobs
from pong_mcts.benchmark.tune import tune
from pong_mcts.errors import TrainingError, UsageError
from pong_mcts.run import run as runs
from pong_mcts.train.methods import find_method


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tuned(small_tasks):
    return partial(tune, task="replay", out="out", source=small_tasks, workers=1, **SHORT)


def calls_of(module, name, monkeypatch):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append((a, k)) or real(*a, **k))
    return calls


def test_it_finds_the_best_and_repeats_no_trial(tuned, monkeypatch):
    fits, games = (
        calls_of(jobs, "train_run", monkeypatch),
        calls_of(runs, "evaluate_agent", monkeypatch),
    )
    found = tuned(Tracking, over={"target": [-1, 1, 1.0], "lr": [1e-9, 0.01]})
    assert found.best == {"target": 1, "lr": 0.01}
    assert [trial.returns for trial in found.trials] == [[-1], [-1], [-1], [0]]
    assert found.by_budget == [-0.75, -0.5, -0.25, 0]
    assert [arguments[3]["seed"] for arguments, _ in fits] == [100] * 4
    assert [arguments[1:] for arguments, _ in games] == [(1, "sticky", 1000)] * 4
    assert json.loads(Path("out/tuning.json").read_text()) == found.to_dict()

    weights = [Path(run, "model.safetensors").stat() for run in found.trials[3].runs]
    more = tuned(Tracking, over={"lr": [0.01, 0.02], "target": [1]})
    assert [trial["returns"] for trial in more.trials] == [[0], [0]] and len(games) == 5
    assert [Path(run, "model.safetensors").stat().st_mtime_ns for run in more.trials[0].runs] == [
        stat.st_mtime_ns for stat in weights
    ]
    with pytest.raises(UsageError, match="nothing to compare"):
        pong_mcts.compare(".")
    with pytest.raises(UsageError, match="holds a tuning with method='Tracking"):
        tuned("bc", over={"lr": [0.1]})


def test_one_of_our_methods_is_scored_on_the_tuning_games(tuned):
    found = tuned("bc", over={"lr": [0.001, 0.1]}, steps=1, batch=4, max_steps=150)
    for trial in found.trials:
        (run,) = trial.runs
        settings = json.loads(Path(run, "run.json").read_text())["settings"]
        assert (settings["learning_rate"], settings["seed"]) == (trial.settings["lr"], 100)
        assert trial.returns == pong_mcts.evaluate(run, 1, "sticky", 1000, max_steps=150).returns


def test_our_methods_train_once_for_all_temperatures(tuned, monkeypatch):
    fits, games = (
        calls_of(jobs, "train_run", monkeypatch),
        calls_of(runs, "evaluate_agent", monkeypatch),
    )
    tuned("bc", over={"temperature": [0, 2]}, steps=1, batch=4, max_steps=1)
    assert len(fits) == 1 and [arguments[0].temperature for arguments, _ in games] == [0, 2]


def test_a_users_loss_sees_each_temperature(tuned):
    class Tempered(Tracking):
        def losses(self, network, batch, step):
            return {"loss": pong_mcts.Term(network.gain * (-1 if self.temperature else 1), 1)}

    found = tuned(Tempered, over={"temperature": [0, 1e-4]})
    assert [trial.returns for trial in found.trials] == [[-1], [0]]


def test_trials_from_different_runs_are_different_trials(tuned, small_tasks):
    for name, target in {"a/run": -1, "b/run": 1}.items():
        pong_mcts.fit(Tracking, small_tasks, task="replay", out=name, target=target)
    found = tuned(Tracking, over={"init": ["a/run", "b/run"]}, lr=1e-9)
    assert [trial.returns for trial in found.trials] == [[-1], [0]]


def test_it_goes_on_after_a_kill_and_past_a_trial_that_diverges(tuned):
    trained = []

    class Fragile(Tracking):
        def losses(self, network, batch, step):
            trained.append(self.target)
            if trained[0] == -1 and self.target == 1:
                raise KeyboardInterrupt
            return super().losses(network, batch, step)

    with pytest.raises(KeyboardInterrupt):
        tuned(Fragile, over={"target": [-1, 1]})
    trained.clear()
    found = tuned(Fragile, over={"target": [1e300, -1, 1]})
    assert -1 not in trained and found.best == {"target": 1}
    assert [trial.mean_return for trial in found.trials] == [None, -1, 0]
    assert found.trials[0].error
    with pytest.raises(TrainingError, match="Every trial failed"):
        tuned(Fragile, over={"target": [1e300]})


def test_the_command(small_tasks, cli):
    command = "tune", f"{tracker.__file__}:Tracking", "--task", "replay", "--out", "out"
    command += "--source", small_tasks, "--episodes", 1, "--max-steps", 70, "--workers", 1
    command += "--over", "target=-1,1", "--steps", 3, "--weight-decay=0", "--temperature", 0
    result = json.loads(cli(*command, "--json")[1])
    assert result["best"] == {"target": 1}
    assert result["fixed"] == {"steps": 3, "weight_decay": 0, "temperature": 0}
    assert cli(*command)[1].endswith(
        "-1      -1.00\n1       +0.00\n\n"
        "Expected best of 1, 2, ... trials: -0.50, +0.00\nBest: target=1\n"
    )
    assert "must be like" in cli(*command, "--over", "lr")[2]
    for words in (["--batch"], ["--batch", "--json"], ["--out", "--json"]):
        assert cli(*command, *words)[0] != 0
    assert "--sharp" in cli(*command, "--sharp", 1)[2]
    assert cli(*command, "--overwrite", "--json")[1] == cli(*command, "--json")[1]


@pytest.mark.parametrize(
    ("method", "over", "options", "message"),
    [
        ("bc", {"sharpness": [1]}, {}, "Unknown setting"),
        ("bc", {"lr": [0.1, -1]}, {}, "learning_rate must be"),
        ("bc", {"lr": [0.1]}, {"lr": 1}, "both tuned and fixed"),
        ("bc", {"lr": [0.1]}, {"learning_rate": 1}, "one setting"),
        ("bc", {"seed": [0, 1]}, {}, "Leave out `seed`"),
        ("bc", {"lr": [0.1]}, {"seed": 0}, "Leave out `seed`"),
        ("bc", {"lr": [0.1]}, {"seeds": [2]}, "from 100"),
        *(("bc", {"core": values}, {}, "list of values") for values in ("gru", [], 3)),
        ("bc", {"eval_every": [1, 2]}, {}, "cannot be tuned"),
        ("bc", {}, {}, "must be like"),
        ("bc", {"steps": range(1, 100), "batch": range(1, 100)}, {}, "limit is 1,000"),
        ("muzero", {"temperature": [0]}, {}, "temperature"),
        ("pc", {"lr": [0.1]}, {}, "withholds"),
        (print, {"lr": [0.1]}, {}, "no settings to tune"),
    ],
)
def test_a_wrong_search_is_refused_before_any_work(method, over, options, message):
    with pytest.raises(UsageError, match=message):
        tune(method, "replay", over, out="never", **options)
    assert not Path("never").exists()


def test_a_list_of_grids_tries_settings_that_change_together(tuned):
    found = tuned(Tracking, over=[{"target": [-1], "lr": [1e-9]}, {"target": [1], "lr": [0.01]}])
    assert [trial.settings for trial in found.trials] == [
        {"target": -1, "lr": 1e-9},
        {"target": 1, "lr": 0.01},
    ]
    assert found.best == {"target": 1, "lr": 0.01}


def failing(make_error, at_step):
    class Failing(Tracking):
        def losses(self, network, batch, step):
            if self.target < 0 and step == at_step:
                make_error()
            return super().losses(network, batch, step)

    return Failing


@pytest.mark.parametrize(
    ("diverge", "step", "kind"),
    [
        (lambda: torch.distributions.Categorical(torch.zeros(2) / 0, None, True), 0, ValueError),
        (lambda: torch.linalg.cholesky(-torch.eye(2)), 1, RuntimeError),
        (lambda: 10.0**400, 0, OverflowError),
    ],
)
def test_divergence_may_raise_anything(tuned, diverge, step, kind):
    found = tuned(failing(diverge, step), over={"target": [-1, 1]})
    assert found.best == {"target": 1} and "Error: " in found.trials[0].error
    with pytest.raises(kind):  # With no trial that works, the error itself shows.
        tuned(failing(diverge, step), over={"target": [-1]})


@pytest.mark.parametrize(
    ("bug", "step", "kind"),
    [(lambda: torch.ones(2) + torch.ones(3), 0, RuntimeError), (lambda: {}["a"], 1, KeyError)],
)
def test_a_bug_stops_the_search(tuned, bug, step, kind):
    with pytest.raises(kind):
        tuned(failing(bug, step), over={"target": [-1, 1]})


def test_a_policy_that_cannot_play_fails_only_its_trial_and_a_callback_can_stop_all(tuned):
    class Huge(Tracking):
        def agent(self, network):
            return tracker.Tracker(1e38 * bool(network.gain < 0) + 1)

    assert [t.returns for t in tuned(Huge, over={"target": [-1, 1]}).trials] == [[], [0]]
    with pytest.raises(ZeroDivisionError):
        tuned(Huge, over={"target": [2, 1]}, callback=lambda step, _: 1 / (step - 2))


def test_a_grid_keeps_its_defaults_and_takes_none_as_a_value(tuned, monkeypatch):
    run = partial(tuned, "cql", steps=1, batch=4, max_steps=1)
    cql, first = find_method("cql"), run(over={"lr": [0.1]})
    before = cql().alpha
    try:
        with monkeypatch.context() as patch:
            patch.setattr(cql.model_fields["alpha"], "default", 0.7)
            cql.model_rebuild(force=True)
            found = run(over={"lr": [0.1, 0.2]})
    finally:
        cql.model_rebuild(force=True)
    assert found.trials[0].runs == first.trials[0].runs
    assert [settings_of(trial)["alpha"] for trial in found.trials] == [before] * 2

    class Clipped(Tracking):
        clip: float | None = 10.0

    found = tuned(Clipped, over={"clip": [None, 10.0]}, out="other", max_steps=1)
    assert [settings_of(trial)["clip"] for trial in found.trials] == [None, 10]


def settings_of(trial):
    return json.loads(Path(trial.runs[0], "run.json").read_text())["settings"]
