import json
from functools import partial
from pathlib import Path

import pytest
from tracker import SHORT

import pong_mcts
from pong_mcts.benchmark.tune import tune
from pong_mcts.errors import UsageError


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pong_mcts.train.curve.Curve._plot", lambda *_: None)


@pytest.fixture
def tuned(small_tasks):
    return partial(tune, task="replay", out="out", source=small_tasks, workers=1, **SHORT)


def test_one_of_our_methods_is_scored_on_the_tuning_games(tuned):
    found = tuned("bc", over={"lr": [0.001, 0.1]}, steps=1, batch=4, max_steps=150)
    for trial in found.trials:
        (run,) = trial.runs
        settings = json.loads(Path(run, "run.json").read_text())["settings"]
        assert (settings["learning_rate"], settings["seed"]) == (trial.settings["lr"], 100)
        assert trial.returns == pong_mcts.evaluate(run, 1, "sticky", 1000, max_steps=150).returns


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
