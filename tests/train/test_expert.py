import json

import numpy as np
import pytest
import torch
from small_expert import shrink_the_expert
from torch.nn import functional as F

from pong_mcts import evaluate, load_agent, make_loader
from pong_mcts.agents.expert import ModelRollout
from pong_mcts.game.log import read_logs
from pong_mcts.migrations import training_state
from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import to_hidden_states
from pong_mcts.ops.returns import generalised_advantages
from pong_mcts.spec import EXPERT_WEIGHTS, RELEASE_LOGS
from pong_mcts.train.expert import (
    LAMBDA,
    Distillation,
    ReplayBuffer,
    SelfPlayer,
    Steps,
    Unrolls,
    WorldModelLearner,
    value_targets,
)
from pong_mcts.train.teacher import Teacher


@pytest.fixture(scope="module")
def steps(whole_games):
    """The first 160 steps of the release's first game, as a batch of single steps."""
    options = {"window": 1, "frame_stack": 4, "hidden_states": True, "shuffle": False}
    return next(iter(make_loader(whole_games, batch_size=160, **options)))


@pytest.mark.slow
def test_the_expert_wins_points_with_search():
    result = evaluate(load_agent("expert", simulations=4), 1, "sticky", max_steps=1000)
    assert result.mean_return >= 5
    assert (result.logs[0].search.visit_counts.sum(axis=1) == 4).all()


def test_the_bundled_files_belong_together_and_fit_their_budgets():
    assert {log.agent for log in read_logs(RELEASE_LOGS)} == {load_agent("expert").sha256}
    assert EXPERT_WEIGHTS.stat().st_size <= 10e6
    assert RELEASE_LOGS.stat().st_size <= 5e6


@torch.no_grad()
def test_hidden_states_are_three_plain_convolutions_of_the_stored_frames(steps):
    weights = load_agent("expert").model.encoder.state_dict()
    x = (steps.observations[:, 0, :, 16:88, :, 1].float() - 72) / 16
    first = weights["patches.weight"].view(-1, 4, 3, 4)
    x = F.conv2d(x, first, weights["patches.bias"], stride=(3, 4)).relu()
    for layer in ("middle", "last"):
        x = F.conv2d(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"], 2, 1).relu()
    torch.testing.assert_close(steps.hidden_states[:, 0], x, atol=1e-3, rtol=1e-4)
    assert x.std(dim=0).mean() > 0.01


@torch.no_grad()
def test_searching_again_from_the_stored_frames_gives_the_stored_verdict(steps):
    expert = load_agent("expert")
    found = expert.think(court(steps.observations[:, 0]))
    # Rounding may tip a near tie on another machine.
    same = (found.visit_counts == steps.visit_counts[:, 0].numpy()).all(axis=1)
    assert same.mean() > 0.9
    assert found.root_values[same] == pytest.approx(steps.root_values[same, 0].numpy(), abs=2e-3)
    latent = expert.model.from_hidden_states(steps.hidden_states[:, 0])
    assert torch.equal(to_hidden_states(latent.cells), steps.hidden_states[:, 0])


def test_the_experts_rows_do_not_affect_each_other(steps):
    expert, courts = load_agent("expert", simulations=12), court(steps.observations[::20, 0])
    crowd = expert.think(courts)
    for row in range(len(courts)):
        # Same batch size, so that the network rounds alike; other neighbours.
        others = courts.flip(0).clone()
        others[row] = courts[row]
        again = expert.think(others)
        np.testing.assert_equal([part[row] for part in again], [part[row] for part in crowd])


@torch.no_grad()
def test_search_resets_the_value_prefix_every_five_steps(steps):
    model = load_agent("expert").model
    latent = model.represent(court(steps.observations[:, 0]))
    rollout, rows = ModelRollout(model, latent, 12), len(latent.cells)
    rewards = []
    for depth in range(12):
        if depth % 5 == 0:
            memory, before = model.blank_memory(latent), torch.tensor([[0.0, 1.0, 0.0]])
        actions = np.full(rows, depth % 6)
        found = rollout(np.full(rows, depth), actions, depth + 1)
        latent = model.dynamics(latent, torch.from_numpy(actions))
        logits, memory = model.value_prefix(latent, memory)
        prefix = logits.softmax(1)
        gain = (prefix - before) @ torch.tensor([-1.0, 0.0, 1.0])
        expected = (gain / before[:, 1].clamp(min=0.05)).clamp(-1, 1)
        assert found.reward == pytest.approx(expected.numpy(), abs=1e-4)
        assert found.value == pytest.approx(model.predict(latent)[1].numpy(), abs=1e-5)
        before = prefix
        rewards.append(found.reward)
    assert np.abs(rewards).max() > 0.5  # The fragment holds a point, and the model foresees it.


def test_advantages_match_the_definition():
    rng = np.random.default_rng(0)
    rewards, values = rng.normal(size=(6, 1)), rng.normal(size=(7, 1))
    discounts = np.array([[0.9], [0.9], [0.0], [0.9], [0.9], [0.9]])
    errors = [rewards[t] + discounts[t] * values[t + 1] - values[t] for t in range(6)]
    expected = [
        sum(errors[k] * np.prod(discounts[t:k] * 0.8) for k in range(t, 6)) for t in range(6)
    ]
    np.testing.assert_allclose(generalised_advantages(rewards, discounts, values, 0.8), expected)


def test_replayed_unrolls_line_up_and_stay_inside_a_game():
    clock = np.arange(40)[:, None].repeat(2, axis=1)
    replay = ReplayBuffer(1)
    replay.add(Steps(clock, clock, 0 * clock, clock == 19, clock, clock / 99, clock))
    batch = replay.sample(500, np.random.default_rng(0))
    assert torch.equal(batch.courts[:, 3:], batch.actions.T)
    assert set(batch.courts[:, 0].tolist()) == {*range(12), *range(20, 32)}


def test_train_expert_runs_every_stage_and_gives_a_searching_agent(cli, tmp_path, monkeypatch):
    shrink_the_expert(monkeypatch.setattr)
    run = tmp_path / "run"
    code, out, _ = cli("train", "expert", "--out", run, "--steps", 3, "--json")
    assert (code, json.loads(out)["steps"]) == (0, 3)
    expert = load_agent(run, simulations=2)
    assert expert.model.value_head.weight.abs().sum() > 0  # It starts at zero.
    assert evaluate(expert, 1, max_steps=5).logs[0].search.visit_counts.sum() == 10

    assert cli("train", "expert", "--out", run, "--steps", 3, "--resume")[0] == 0
    assert load_agent(run).sha256 == expert.sha256


def test_the_world_models_losses_are_those_of_an_unroll_step_by_step():
    torch.manual_seed(0)
    learner = WorldModelLearner(model := load_agent("expert").model)
    rewards = torch.zeros(6, 4)
    rewards[2, 0] = -1
    batch = Unrolls(
        courts=torch.randint(60, 90, (4, 9, 72, 96), dtype=torch.uint8),
        actions=torch.randint(6, (6, 4)),
        rewards=rewards,
        policies=torch.randn(6, 4, 6).softmax(2),
        values=torch.randn(6, 4),
        features=torch.randn(6, 4, 28),
    )
    terms = Distillation(bfloat16=False, teacher={}).losses(learner, batch, step=2)

    wanted = dict.fromkeys(terms, 0.0)
    for row in range(4):  # Only the first two are unrolled.
        latent = model.represent(batch.courts[None, row, :4])
        memory = model.blank_memory(latent)
        for depth in range(6 if row < 2 else 1):
            share, prefix = 1 / 10 if depth else 1 / 4, int(rewards[:depth, row].sum())
            if depth:
                latent = model.dynamics(latent, batch.actions[depth - 1, row, None])
                logits, memory = model.value_prefix(latent, memory)
                wanted["prefix"] -= share * logits.log_softmax(1)[0, prefix + 1]
            (logits,), (value,) = model.predict(latent)
            policy = batch.policies[depth, row]
            wanted["policy"] += share * policy @ (policy.log() - logits.log_softmax(0))
            wanted["value"] += share * (prefix == 0) * (value - batch.values[depth, row]) ** 2
            miss = (learner.position_head(latent.features)[0] - batch.features[depth, row]).abs()
            wanted["positions"] += share * torch.where(miss < 0.1, 5 * miss**2, miss - 0.05).mean()
            if depth == 3:
                real = model.represent(batch.courts[None, row, 3:7]).features
                similarity = F.cosine_similarity(learner.predictor(latent.features), real)
                wanted["consistency"] += (1 - similarity[0]) / 2
    torch.testing.assert_close({k: t.mean for k, t in terms.items()}, wanted, rtol=1e-3, atol=0)


def test_the_teachers_rounds_in_older_states_become_game_steps():
    def step(version, name):
        header = {"format_version": version, "step": 20}
        return training_state({}, header, {"method": "expert"}, f"{name}.state.safetensors")[1]

    assert step(2, "teacher-games")["step"] == step(1, "teacher-drills")["step"] == 20 * 4096
    assert step(2, "distillation")["step"] == step(3, "teacher-games")["step"] == 20


@pytest.mark.parametrize("seed", range(5))
def test_self_play_values_match_the_recursive_definition(seed):
    rng, shape = np.random.default_rng(seed), (30, 1)
    rewards, ended = rng.choice([-1.0, 0, 1], shape, p=[0.1, 0.8, 0.1]), rng.random(shape) < 0.15
    actions, roots = rng.integers(6, size=shape), rng.normal(size=shape)
    visits = rng.integers(4, size=(*shape, 6))

    def target(t):
        if t == 29 or visits[t, 0, actions[t, 0]] == 0:
            return roots[t]
        if rewards[t]:
            return rewards[t]
        return (
            roots[t] if ended[t] else 0.99 * ((1 - LAMBDA) * roots[t + 1] + LAMBDA * target(t + 1))
        )

    steps = Steps(None, actions, rewards, ended, None, None, None)
    found = value_targets(steps, visits, roots, 0.99)
    np.testing.assert_allclose(found, [target(t) for t in range(30)])


@pytest.mark.slow
def test_reanalysis_with_the_same_weights_finds_the_same_targets(monkeypatch):
    monkeypatch.setattr("pong_mcts.train.expert.FRAGMENT", 12)
    model = load_agent("expert").model
    player = SelfPlayer(weights_of(Teacher()), model.config, [0])
    played, _ = player(weights_of(model), 0, None)
    blank = played._replace(policies=0 * played.policies, values=0 * played.values)
    _, renewed = player(weights_of(model), 0, blank)
    # Rounding in another batch may tip a near tie.
    assert np.isclose(renewed.policies, played.policies, atol=1e-4).mean() > 0.95
    assert np.isclose(renewed.values, played.values, atol=1e-2).mean() > 0.95
    assert played.policies.sum(axis=2) == pytest.approx(1, abs=1e-4)
