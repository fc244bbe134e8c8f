import json
from collections import defaultdict
from functools import partial
from statistics import fmean

import pytest
from oracles import ROOT
from tracker import Tracking

import pong_mcts
from pong_mcts.errors import UsageError
from pong_mcts.run import fit
from pong_mcts.run.fit import Setup
from pong_mcts.run.run import Run

ENTRIES = {
    "cql": {
        "replay": {"alpha": 0.5, "learning_rate": 0.001, "temperature": 0.25, "steps": 9},
        "noisy": {"alpha": 2.0},
    }
}


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fit, "TABLE", tmp_path / "tuned.json")
    fit.TABLE.write_text(json.dumps(ENTRIES))


def test_tuned_settings_give_the_weights_of_the_same_settings_by_hand(table, small_tasks, cli):
    options = "--task", "replay", "--steps", 2, "--batch", 4, "--lr", 0.01
    assert cli("train", "cql", small_tasks, *options, "--tuned", "--out", "tuned")[0] == 0
    by_hand = {"alpha": 0.5, "temperature": 0.25, "steps": 2, "batch": 4, "lr": 0.01}
    pong_mcts.fit("cql", small_tasks, task="replay", out="plain", **by_hand)
    assert pong_mcts.load_agent("tuned").sha256 == pong_mcts.load_agent("plain").sha256
    label = Run.open(fit.TABLE.with_name("tuned")).record["label"]
    assert label == "cql tuned steps=2 batch=4 learning_rate=0.01"


def test_a_given_setting_replaces_the_tuned_value_and_the_defaults_stay(table):
    assert Setup.of("cql", {"tuned": True, "alpha": 3}, "replay").method.alpha == 3
    assert Setup.of("cql", {"tuned": True, "seed": 2}, "replay").label == "cql tuned"
    assert Setup.of("cql", {"tuned": False}, "replay").method.alpha == 1.0


def test_a_benchmark_takes_each_tasks_own_settings_under_one_name(table, small_tasks, tmp_path):
    options = {"source": small_tasks, "episodes": 1, "max_steps": 5, "steps": 1, "batch": 4}
    found = pong_mcts.run_benchmark(
        "cql", ["replay", "noisy"], 1, out="out", tuned=True, workers=1, **options
    )
    assert [*found.methods] == ["cql tuned steps=1 batch=4"]
    assert pong_mcts.compare("out").methods == found.methods
    for task, entry in ENTRIES["cql"].items():
        assert Run.open(tmp_path / f"out/{task}-0").identity.settings["alpha"] == entry["alpha"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(pong_mcts.fit, "cql", task="medium"), "task medium; it has them only for replay"),
        (partial(pong_mcts.fit, "iql", task="replay"), "iql has no tuned settings"),
        (partial(pong_mcts.fit, "cql", task="nothing"), "Unknown task"),
        (partial(pong_mcts.fit, "cql"), "needs a `task`"),
        (partial(pong_mcts.fit, "cql", task="replay", beta=1), "Unknown setting 'beta'"),
        (partial(pong_mcts.fit, "impala", online=True), "Only offline methods"),
        (partial(pong_mcts.fit, "expert"), "Only offline methods"),
        (partial(pong_mcts.fit, Tracking, task="replay"), "Tracking is not one of them"),
        (partial(pong_mcts.run_benchmark, "cql"), "no tuned settings for the task expert"),
        (partial(pong_mcts.run_benchmark, "cql", ["replay", "medium"]), "the task medium"),
        (partial(pong_mcts.run_benchmark, Tracking), "Tracking is not one of them"),
        (partial(pong_mcts.run_benchmark, lambda task, seed: "random"), "Leave out `tuned`"),
    ],
)
def test_a_missing_entry_is_refused_before_anything_is_built(
    table, own_cache, tmp_path, call, message
):
    with pytest.raises(UsageError, match=message):
        call(out="out", tuned=True)
    assert not (tmp_path / "out").exists() and not own_cache.exists()


def test_the_defaults_are_the_candidates_that_tuned_best_over_all_tasks():
    returns = defaultdict(lambda: defaultdict(list))
    for path in ROOT.glob("results/tuning/*.json"):
        tuning = json.loads(path.read_text())
        for trial in tuning["trials"]:
            settings = tuning["fixed"] | trial["settings"]
            returns[tuning["method"]][*settings.items()] += trial["returns"]
    del returns["muzero"]
    assert len(returns) == 8
    for name, trials in returns.items():
        best = dict(max(trials, key=lambda settings: fmean(trials[settings])))
        defaults = Setup.of(name, {}).method.record()
        differing = {key for key, value in best.items() if defaults[key] != value}
        assert differing <= {"temperature", "labels"}


@pytest.mark.parametrize(
    ("task", "mean_return"), [("replay", -14.7), ("medium-expert", -0.4), ("expert", 20.1)]
)
def test_muzeros_defaults_are_those_that_tuned_best_on_each_kind_of_data(task, mean_return):
    method = Setup.of("muzero", {"auxiliary_weight": 0}).method
    method = method.for_exploring() if task == "replay" else method
    adapted, _ = method.for_games({0: mean_return})
    assert adapted.record() == Setup.of("muzero", {"tuned": True}, task).method.record()
