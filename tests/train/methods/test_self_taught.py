import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import raw_game

import pong_mcts
from pong_mcts.agents.expert import Planner
from pong_mcts.errors import UsageError
from pong_mcts.game import emulator
from pong_mcts.game.log import read_logs
from pong_mcts.game.replay import replay
from pong_mcts.ops.returns import retrace
from pong_mcts.search.mcts import GumbelSettings
from pong_mcts.spec import COURT
from pong_mcts.train.methods import self_taught
from pong_mcts.train.methods.muzero import PRIOR_EXPONENT, MuZeroLearner, reanalyse
from pong_mcts.train.methods.self_taught import ReplayBuffer, SearchActor, SelfTaught

SMALL = {"teacher": "none", "steps": 120, "num_envs": 2, "segment": 10, "reanalysed": 2}
SMALL |= {"updates": 2, "batch": 8, "buffer": 40, "save_every": 2, "simulations": 4}


@pytest.fixture(autouse=True)
def short_lives(monkeypatch):
    """Games that end inside a segment, and at a saved segment's last step."""

    class Recorder(self_taught.Recorder):
        def __init__(self, plan, max_steps=None):
            super().__init__(plan, [25, 40][plan.episode_id % 2])

    monkeypatch.setattr(self_taught, "Recorder", Recorder)


@given(st.integers(0, 2**31), st.integers(1, 6))
def test_retrace_is_the_papers_sum(seed, steps):
    rng = np.random.default_rng(seed)
    rewards, discounts, taken, traces = rng.random((4, steps, 2))
    values = rng.random((steps + 1, 2))
    errors, wanted = rewards + discounts * values[1:] - taken, values.copy()
    for t in range(steps):
        for k in range(t, steps):
            wanted[t] += discounts[t:k].prod(0) * traces[t : k + 1].prod(0) * errors[k]
    np.testing.assert_allclose(retrace(rewards, discounts, values, taken, traces), wanted)


@pytest.mark.parametrize("killed_at", [3, 5])
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, killed_at):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    pong_mcts.fit("expert", out=whole, **SMALL)
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        lives = [*range(killed_at)]
        patch.setattr(self_taught, "reanalyse", lambda *given: [lives.pop(), reanalyse(*given)][1])
        pong_mcts.fit("expert", out=broken, **SMALL)
    for _ in range(2):
        assert pong_mcts.fit("expert", out=broken, resume=True, **SMALL)["games"] == 5
    for name in (
        "model.safetensors",
        "state.safetensors",
        "games.parquet",
        "points/80.safetensors",
    ):
        assert (whole / name).read_bytes() == (broken / name).read_bytes()
    assert not (broken / "work").exists()


def test_its_history_replays_and_it_never_rewinds_or_copies(cli, tmp_path, monkeypatch):
    for name in ("rewind", "snapshot"):
        monkeypatch.delattr(emulator.Pong, name)
    options = [word for k, v in SMALL.items() for word in (f"--{k.replace('_', '-')}", v)]
    with monkeypatch.context() as patch:
        patch.setattr("pong_mcts.nets.checkpoint.safe_open", None)  # It reads no weights.
        assert "120 game steps" in cli("train", "expert", "--out", tmp_path, *options)[1]
    logs = read_logs(tmp_path / "games.parquet")
    assert [len(log) for log in logs] == [25, 40, 25, 20, 10]
    assert logs[2].created_at_steps.tolist() == [4] * 5 + [6] * 10 + [8] * 10
    for log in logs:
        assert len(list(replay(log))) == len(log) and log.plan.start.protocol == "sticky"
        assert (log.search.visit_counts.sum(axis=1) == 4).all()
    result = json.loads(cli("eval", tmp_path, "--episodes", 1, "--max-steps", 3, "--json")[1])
    assert result["lengths"] == [3]


def test_it_is_watched_in_game_steps_and_saves_the_discount_of_the_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(SelfTaught, "discount_at", lambda _, step: 0.5 + step / 1000)
    calls = {}
    watching = {"eval_every": 50, "eval_episodes": 1, "eval_max_steps": 3, "checkpoint_every": 60}
    results = pong_mcts.fit("expert", out=tmp_path, callback=calls.__setitem__, **SMALL, **watching)
    assert list(calls) == [20, 40, 60, 80, 100, 120] and {"won", "policy"} <= {*calls[20]}
    assert [each["step"] for each in results["evaluations"]] == [60, 100]
    for name, discount in ("checkpoints/60", 0.54), ("points/80.safetensors", 0.56), (".", 0.6):
        assert pong_mcts.load_agent(tmp_path / name).model.config.discount == pytest.approx(
            discount
        )


def test_a_run_killed_right_after_a_checkpoint_still_keeps_its_point(tmp_path):
    def kill(step, numbers):
        if step == 80:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pong_mcts.fit("expert", out=tmp_path, callback=kill, **SMALL)
    saved = (tmp_path / "model.safetensors").read_bytes()
    pong_mcts.fit("expert", out=tmp_path, resume=True)
    assert (tmp_path / "points/80.safetensors").read_bytes() == saved


def played(steps, num_envs=2):
    planner, player = Planner(pong_mcts.load_agent("medium").model), SearchActor(num_envs, 0)
    return planner, player, player.play(planner, GumbelSettings(8), steps, 0)


def test_segments_hold_what_was_seen_and_the_exact_probabilities(tmp_path):
    planner, player, segments = played(45)
    ReplayBuffer(tmp_path, 1, 0).add(0, segments)
    restored = ReplayBuffer(tmp_path, 1, 1).sample(0, np.random.default_rng(0))
    np.testing.assert_equal(restored, segments)
    for log, first in ((player.finished[0], 0), (player.logs()[-2], 25)):
        start, steps = log.plan.start, np.arange(len(log))
        frames = raw_game(start.seed, start.noops, "sticky", log.actions)[0]
        stacks = np.asarray(frames)[COURT][np.maximum(steps[:, None] + np.arange(-3, 1), 0)]
        assert np.array_equal(segments.stacks(0 * steps, first + steps), stacks)
        tree, _ = planner.grow(planner.model.represent(torch.tensor(stacks)), GumbelSettings(8))
        weights = tree.priors[:, 0] ** PRIOR_EXPONENT * np.exp(GumbelSettings(8).completed(tree)[1])
        probabilities = 0.98 * weights[steps, log.actions] / weights.sum(axis=1) + 0.02 / 6
        np.testing.assert_allclose(np.exp(log.behaviour_logprobs), probabilities, atol=2e-3)


def test_the_losses_are_those_of_the_plain_model_step_by_step():
    planner, _, segments = played(30, num_envs=1)
    segments.rewards[0, 12] = -1
    targets = reanalyse(planner, segments, GumbelSettings(8))
    trained = MuZeroLearner(pong_mcts.load_agent("self-taught").model)
    steps, model = np.array([3, 10, 22, 28]), trained.model
    terms = SelfTaught(value_weight=7).losses(trained, (segments, targets, 0 * steps, steps), 0)

    found = {name: [] for name in ("policy", "value", "prefix", "consistency", "auxiliary")}
    for first, last in zip(
        steps.tolist(), [8, 15, 24, 30], strict=True
    ):  # A game, and the segment, end.
        latent = model.represent(segments.stacks(np.array([0]), np.array([first])))
        memory, prefix = model.blank_memory(latent), 0
        for step in range(first, last + 1):
            if step > first:
                latent = model.dynamics(latent, torch.tensor(segments.actions[:, step - 1]))
                logits, memory = model.value_prefix(latent, memory)
                prefix += int(segments.rewards[0, step - 1])
                found["prefix"].append(-logits.log_softmax(1)[0, prefix + 1])
            if prefix == 0:
                (logits, value), times = model.predict(latent), 2 if step == first else 1
                found["policy"] += [-logits.log_softmax(1)[0] @ targets.policies[0, step]] * times
                found["value"] += [(value[0] - targets.values[0, step]) ** 2] * times
                unlike = (latent.features - targets.features[0, step]).square().mean()
                found["consistency"] += [unlike] * (step > first)
                now, before = segments.positions[0, step + 1], segments.positions[0, step]
                speeds = np.where(
                    (abs(now - before) > 20) | (step in (0, 25)), np.nan, now - before
                )
                wanted = torch.tensor([*(now - 50) / 20, *speeds / 5], dtype=torch.float32)
                miss = (trained.auxiliary_head(latent.features)[0] - wanted).abs().nan_to_num()
                huber = torch.where(miss < 0.1, miss**2 / 0.2, miss - 0.05)
                found["auxiliary"] += [huber.mean()] * times
    for name, errors in found.items():
        torch.testing.assert_close(terms[name].mean, torch.stack(errors).mean(), rtol=1e-3, atol=0)
    assert [term.weight for term in terms.values()] == [1, 7, 2, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": "me"}, "Unknown teacher"),
        ({"teacher": "none", "teacher_steps": 5}, "Unknown setting 'teacher_steps'"),
        ({"simulations": 5}, "Unknown setting 'simulations'"),
        ({"teacher": "none", "num_envs": 1000, "segment": 1000}, "round would hold"),
        ({"teacher": "none", "batch": 10**9}, "batch must be"),
        ({"teacher": "none", "reanalysed": 0, "buffer": 9}, "buffer would do nothing"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        pong_mcts.fit("expert", out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
