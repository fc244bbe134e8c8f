"""Evaluations, checkpoints and callbacks along a run, warm starts, and validation losses."""

import json
import random

import pytest
import torch
from q_method import QLearner
from torch.nn import functional as F

import pong_mcts
from pong_mcts import fit, load_agent, load_network
from pong_mcts.errors import PongError
from pong_mcts.game.play import draw_starts
from pong_mcts.train.loop import Monitoring

SMALL = {"steps": 4, "batch": 8}
WATCHED = {"eval_every": 2, "eval_episodes": 2, "eval_max_steps": 3, "checkpoint_every": 3}
FROZEN = {"steps": 1, "batch": 8, "lr": 1e-12, "seed": 1}


@pytest.mark.parametrize("method", ["iql", QLearner])
def test_watching_a_run_does_not_change_it(short_games, tmp_path, method):
    seen, own = {}, {} if method == "iql" else {"method": method}

    def callback(step, metrics):
        seen[step] = metrics
        torch.rand(3), random.random()

    fit(method, short_games, out=tmp_path / "plain", **SMALL)
    results = fit(method, short_games, out=tmp_path / "run", callback=callback, **WATCHED, **SMALL)
    assert (
        len(
            {
                load_agent(run, **own) and (run / "state.safetensors").read_bytes()
                for run in tmp_path.iterdir()
            }
        )
        == 1
    )
    assert results["evaluations"] == [{"step": 2, "mean_return": 0}, {"step": 4, "mean_return": 0}]
    assert [step for step in range(1, 5) if "mean_return" in seen[step]] == [2, 4]
    curve = json.loads((tmp_path / "run/curve.json").read_text())
    assert curve == [{"step": step, **metrics} for step, metrics in seen.items()]
    (kept,) = (tmp_path / "run/checkpoints").iterdir()
    assert kept.name == "3" and pong_mcts.evaluate(load_agent(kept, **own), 1, max_steps=2).lengths
    early, last = (next(load_network(run, **own).parameters()) for run in (kept, tmp_path / "run"))
    assert 0 < (early - last).abs().max() < 0.01


def test_evaluations_are_real_scores_on_other_games_than_the_benchmarks(monkeypatch):
    class Fixed(QLearner):
        def agent(self, network):
            return network.name

    def mean_return(name):
        (network := torch.nn.Module()).name = name
        return Monitoring(1, 2, 200).mean_return(Fixed(), network)

    assert mean_return(load_agent("expert", simulations=0)) >= 0 > mean_return(load_agent("random"))
    ours, reported = (draw_starts(30, "sticky", 0, use) for use in ("validate", "evaluate"))
    assert not {start.seed for start in ours} & {start.seed for start in reported}


def test_a_resumed_run_keeps_its_earlier_evaluations(short_games, tmp_path, monkeypatch):
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 1)
    with pytest.raises(ZeroDivisionError):
        fit("bc", short_games, out=tmp_path, callback=lambda s, _: 1 / (3 - s), **WATCHED, **SMALL)
    results = fit("bc", short_games, out=tmp_path, resume=True, **WATCHED, **SMALL)
    assert [evaluation["step"] for evaluation in results["evaluations"]] == [2, 4]


@pytest.mark.parametrize("method", ["cql", "iql", "impala", "pc", "dt", "bcq", QLearner])
def test_a_warm_start_takes_the_whole_network(short_games, tmp_path, method):
    own = {"method": method} if method is QLearner else {}
    still = {"step_size": 1e-12} if own else {}
    fit(method, short_games, out=tmp_path / "first", steps=2, batch=8, lr=0.05)
    fit(method, short_games, out=tmp_path / "next", init=tmp_path / "first", **FROZEN, **still)
    first, following = (
        load_network(tmp_path / run, **own).state_dict() for run in ("first", "next")
    )
    for name, weight in first.items():
        if name.startswith("target."):  # It has had one more soft update.
            weight = weight.lerp(first[name.replace("target", "online")], 0.5 if own else 0.03)
        torch.testing.assert_close(following[name], weight)


def test_another_methods_run_gives_its_policy_to_the_target_too(short_games, tmp_path):
    fit("bc", short_games, out=tmp_path / "bc", **SMALL)
    fit("cql", short_games, out=tmp_path / "cql", init=tmp_path / "bc", **FROZEN)
    cloned, network = load_network(tmp_path / "bc").state_dict(), load_network(tmp_path / "cql")
    for part in (network.online, network.target):
        torch.testing.assert_close(part.policy.state_dict(), cloned)
    with pytest.raises(PongError, match="do not fit this method's network"):
        fit("dt", short_games, out=tmp_path / "dt", init=tmp_path / "bc", **SMALL)


def test_a_task_reports_the_losses_on_its_validation_games(small_tasks, tmp_path, monkeypatch):
    monkeypatch.setattr("pong_mcts.train.method._VALIDATION_BATCHES", 1000)
    first, second = (task := pong_mcts.TASKS["medium"]).logs["medium"]
    vars(task).update(logs={"medium": [first]}, validation_logs={"medium": [second]})
    results = fit("bc", small_tasks, out=tmp_path, task="medium", steps=2, batch=64)
    options = {"task": "medium", "split": "validation", "frame_stack": 4, "window": 1}
    (batch,) = pong_mcts.make_loader(small_tasks, batch_size=10_000, **options)
    logits, _ = load_network(tmp_path)(batch.observations)
    wanted = F.cross_entropy(logits[:, 0], batch.actions[:, 0]).item()
    assert results["validation_losses"] == {"loss": pytest.approx(wanted, rel=1e-4)}
    assert {*batch.episode_ids.tolist()} == {*results["validation_games"]} - {
        *results["train_games"]
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": "no/such/run"}, "no run or checkpoint at no/such/run"),
        ({"eval_every": 0}, "eval_every"),
        ({"callback": 3}, "callback must be a function"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_built(tmp_path, own_cache, options, message):
    with pytest.raises(PongError, match=message):
        fit("bc", out=tmp_path / "run", **options)
    assert list(tmp_path.iterdir()) == []
