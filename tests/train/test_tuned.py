import json
from collections import defaultdict
from functools import partial
from itertools import repeat
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import pytest
from oracles import ROOT
from tracker import Tracking

import pong_mcts
from pong_mcts.errors import UsageError
from pong_mcts.run import fit
from pong_mcts.run.fit import Setup
from pong_mcts.run.run import Run
from pong_mcts.train.methods import find_method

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
    assert Setup.of("cql", {"tuned": False}, "replay").method.alpha == 0.02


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


def best_candidate(name, tasks):
    returns = defaultdict(list)
    for path in ROOT.glob(f"results/tuning/{name}.*.json"):
        tuning = json.loads(path.read_text())
        for trial in tuning["trials"] if tuning["task"] in tasks else ():
            returns[*(tuning["fixed"] | trial["settings"]).items()] += trial["returns"]
    best = dict(max(returns, key=lambda settings: fmean(returns[settings])))
    return {k: v for k, v in best.items() if k not in ("temperature", "labels", "auxiliary_weight")}


@pytest.mark.parametrize("name", ["bc", "filtered-bc", "pc", "impala", "iql", "dt"])
def test_the_defaults_are_the_candidate_that_tuned_best_over_all_tasks(name):
    defaults = Setup.of(name, {}).method.record()
    assert defaults.items() >= best_candidate(name, pong_mcts.TASKS).items()


@pytest.mark.parametrize("name", ["bcq", "cql", "muzero"])
def test_defaults_that_follow_the_data_are_the_best_candidate_for_each_kind(name):
    method, expert = Setup.of(name, {}).method, {"expert", "expert-small"}
    for defaults, tasks in (method.EXPERT_DEFAULTS, expert), ({}, pong_mcts.TASKS.keys() - expert):
        assert (
            method.with_defaults(defaults).record().items() >= best_candidate(name, tasks).items()
        )
    if name == "muzero":
        exploring = method.with_defaults(method.EXPLORING_DEFAULTS)
        assert exploring.record().items() >= best_candidate(name, ["replay"]).items()


def test_defaults_that_follow_the_data_give_one_row_and_a_given_value_another(
    small_tasks, tmp_path, monkeypatch
):
    monkeypatch.setattr("pong_mcts.train.data.fmean", lambda returns: next(means))
    options = {"source": small_tasks, "episodes": 1, "max_steps": 5, "steps": 1, "batch": 4}
    benchmark = partial(pong_mcts.run_benchmark, "cql", seeds=1, workers=1, **options)
    for task, mean_return, alpha in ("expert", 20, 1.0), ("replay", -15, 0.02):
        means = repeat(mean_return)  # The small tasks' games are cut short.
        for _ in range(2):
            benchmark([task], out=tmp_path / "default")
        assert Run.open(tmp_path / f"default/{task}-0").identity.settings["alpha"] == alpha
    means = repeat(20)
    benchmark(["expert"], out=tmp_path / "given", alpha=0.02)
    assert Run.open(tmp_path / "given/expert-0").identity.settings["alpha"] == 0.02
    rows = pong_mcts.compare([tmp_path / "default", tmp_path / "given"], partial=True).methods
    assert {name: [*row.cells] for name, row in rows.items()} == {
        "cql steps=1 batch=4": ["expert", "replay"],
        "cql steps=1 batch=4 alpha=0.02": ["expert"],
    }
    with pytest.raises(UsageError, match="alpha"):
        benchmark(["expert"], out=tmp_path / "default", alpha=0.02)


@pytest.fixture
def on_expert(small_tasks, monkeypatch):
    """Options for one update on games that count as an expert's, although they are cut short."""
    monkeypatch.setattr("pong_mcts.train.data.fmean", lambda returns: 20)
    return {"task": "expert", "source": small_tasks, "steps": 1, "batch": 4}


def test_a_subclass_keeps_its_own_default_on_any_data_and_inherits_the_rest(on_expert, tmp_path):
    cql = find_method("cql")

    class Own(cql):
        alpha: float = 0.02

    class Mixin(pong_mcts.Method):
        alpha: float = 0.5

    class Mixed(Mixin, cql):
        pass

    class Choosing(cql):
        def for_games(self, returns):
            return self, [*returns][:1]

    class Misspelt(cql):
        EXPERT_DEFAULTS: ClassVar = {"alhpa": 2.0}

    for kind, alpha in (Own, 0.02), (Mixed, 0.5), (Choosing, 1.0):
        pong_mcts.fit(kind, out=tmp_path / kind.__name__, **on_expert)
        assert Run.open(tmp_path / kind.__name__).identity.settings["alpha"] == alpha
    with pytest.raises(UsageError, match="`alhpa` on some data, but no such setting"):
        pong_mcts.fit(Misspelt, out=tmp_path / "misspelt", **on_expert)


def test_a_batch_need_only_fit_the_window_that_the_data_chooses(on_expert, tmp_path):
    pong_mcts.fit("muzero", out=tmp_path, **on_expert | {"batch": 2})
    assert Run.open(tmp_path).identity.settings["window"] == 4


def test_tuning_tells_a_given_default_from_one_that_follows_the_data(on_expert, tmp_path):
    grids = [{"alpha": [0.02]}, {"n_step": [find_method("cql")().n_step]}]
    options = on_expert | {"out": tmp_path, "episodes": 1, "max_steps": 1, "workers": 1}
    for over, alphas in (grids[0], [0.02]), (grids[1], [1.0]), (grids, [0.02, 1.0]):
        runs = (Path(trial.runs[0]) for trial in pong_mcts.tune("cql", over=over, **options).trials)
        assert [Run.open(run).identity.settings["alpha"] for run in runs] == alphas
    assert len([*tmp_path.glob("runs/[!.]*")]) == 2


def test_the_cells_without_a_run_of_the_defaults_have_the_tuned_settings(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from results.plan import SAME_AS_TUNED

    for name, tasks in SAME_AS_TUNED.items():
        for task in tasks:
            is_expert = task in ("expert", "expert-small")
            methods = (Setup.of(name, given, task).method for given in ({}, {"tuned": True}))
            default, tuned = (
                method.with_defaults(method.EXPERT_DEFAULTS if is_expert else {}).record()
                for method in methods
            )
            if default["temperature"] is None:
                default["temperature"] = 0.25
            if "labels" in default and not is_expert:  # Only the expert's tasks have a search.
                default["labels"] = "action"
            assert default == tuned
