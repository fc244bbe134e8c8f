import json
import sys

import numpy as np
import pytest
import torch
from oracles import opinionated_policy, raw_game

import pong_mcts
from pong_mcts.errors import WorkerDied
from pong_mcts.nets.checkpoint import save_model, weights_of
from pong_mcts.nets.policy import CORES, ActorCritic
from pong_mcts.train import impala_actors as actor
from pong_mcts.train.methods.impala import OfflineImpala, rollouts_of

CPU = torch.device("cpu")


@pytest.mark.parametrize("core", CORES)
def test_the_learner_sees_what_the_actor_saw_across_fragments_and_games(core):
    policy = opinionated_policy(core)
    player = actor.PolicyActor(policy.config, [[0], [1]], 6, "sticky", max_steps=8)
    for fragment in range(3):
        rollouts = rollouts_of(player(weights_of(policy)), CPU)
        logits, _ = ActorCritic(policy)(rollouts.observations, rollouts.state, rollouts.resets)
        taken = logits[:-1].log_softmax(-1).gather(-1, rollouts.actions[..., None])[..., 0]
        real = rollouts.learned_steps()
        torch.testing.assert_close(
            taken[real], rollouts.behaviour_logprobs[real], atol=1e-4, rtol=0
        )
        assert real[:, 0].tolist() == [(6 * fragment + t) % 9 != 8 for t in range(6)]
        assert not rollouts.terminated.any()


def test_an_actors_rollout_replays_on_the_raw_emulator(monkeypatch):
    starts, real = [], actor.Start
    monkeypatch.setattr(actor, "Start", lambda *args: starts.append(args) or real(*args))
    policy = opinionated_policy()
    rollouts = rollouts_of(
        actor.PolicyActor(policy.config, [[0]], 150, "sticky")(weights_of(policy)), CPU
    )
    frames, rewards, _ = raw_game(*starts[0], rollouts.actions[:, 0].tolist())
    rows = np.maximum(np.arange(151)[:, None] + np.arange(-3, 1), 0)
    assert (
        np.abs(rollouts.observations[:, 0].numpy() - frames[rows, 16:88, :, 1].astype(int)).max()
        <= 1
    )
    assert rollouts.rewards[:, 0].tolist() == rewards and any(rewards)
    assert rollouts.terminated[:, 0].tolist() == [reward != 0 for reward in rewards]


def test_offline_rollouts_carry_the_recorded_probabilities(short_games):
    rows = pong_mcts.load(short_games, "light", split="train").remove_columns("observation")[:130]
    options = {"window": 9, "stride": 8, "frame_stack": 4, "episodes": [0], "shuffle": False}
    (batch,) = pong_mcts.make_loader(short_games, config="light", batch_size=99, **options)
    rollouts, seen = OfflineImpala().prepare(None, batch), set()
    for t, b in rollouts.learned_steps().nonzero().tolist():
        seen.add(step := batch.labels.steps[b] + t)
        assert rollouts.actions[t, b] == rows["action"][step]
        assert rollouts.behaviour_logprobs[t, b] == rows["behaviour_logprob"][step]
        assert rollouts.terminated[t, b] == (rows["reward"][step] != 0)
    assert seen == set(range(129))  # The last step of a truncated game is only bootstrapped from.


@pytest.mark.slow
def test_online_training_starts_from_a_clone_and_resumes(cli, tmp_path):
    save_model(tmp_path / "clone.safetensors", clone := opinionated_policy("gru"))
    options = "--init", tmp_path / "clone.safetensors", "--out", tmp_path / "run", "--json"
    command = "train", "impala", "--online", "--steps", 1500, "--workers", 1, *options
    code, out, _ = cli(*command, "--entropy", "[[0, 0.1], [1000, 0]]")
    assert (code, json.loads(out)["steps"]) == (0, 1536)
    agent = pong_mcts.load_agent(tmp_path / "run")
    assert 0 < (agent.policy.head.weight - clone.head.weight).abs().max() < 0.05

    assert "started with entropy" in cli(*command, "--entropy", 0.1, "--resume")[2]
    assert cli("train", "impala", "--online", "--out", tmp_path / "run", "--resume")[0] == 0
    assert pong_mcts.load_agent(tmp_path / "run").sha256 == agent.sha256


@pytest.mark.slow
def test_online_training_is_watched_in_game_steps_and_runs_the_public_learner(
    tmp_path, monkeypatch
):
    updates, calls, update = [], {}, pong_mcts.ImpalaLearner.update

    def counted(learner, rollouts):
        updates.append(learner.hps.discount_factor)
        return update(learner, rollouts)

    monkeypatch.setattr(pong_mcts.ImpalaLearner, "update", counted)
    settings = {"online": True, "steps": 150, "num_envs": 2, "workers": 1, "late_discount": 1}
    watching = {"eval_every": 50, "eval_episodes": 1, "eval_max_steps": 3, "checkpoint_every": 100}
    results = pong_mcts.fit(
        "impala", out=tmp_path, callback=calls.__setitem__, **settings, **watching
    )
    assert list(calls) == [32, 64, 96, 128, 160] and {"policy_lag", "pi_loss"} <= {*calls[32]}
    assert [each["step"] for each in results["evaluations"]] == [64, 128, 160]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["128"]
    pong_mcts.load_agent(tmp_path / "checkpoints/128")
    # Two passes over each round, with a discount that rises from step 30 to step 75.
    rising = [0.98, 0.98 + 0.02 * 2 / 45, 0.98 + 0.02 * 34 / 45, 1, 1]
    assert updates == pytest.approx(np.repeat(rising, 2))
    assert "workers" not in json.loads((tmp_path / "run.json").read_text())["settings"]


def test_actors_that_keep_dying_stop_the_run():
    with (
        actor.ActorPool(sys.exit, [[0]], 1, None) as pool,
        pytest.raises(WorkerDied, match="3 replacements"),
    ):
        pool.take(1, {}, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--entropy", "[[5, 0.1], [9, 0]]"], "does not start at timestep 0"),
        (["--entropy", "[[0, 0.1], [9"], "neither a finite number nor a list"),
        (["--entropy", "nan"], "neither a finite number nor a list"),
        (["--cloning", "-1"], "cloning_coeff"),
        (["--workers", "2"], "--workers needs --online"),
        (["--store", "mongodb://127.0.0.1:9"], "--store needs --online"),
        (["--online", "--games", "2"], "drop games"),
        (["--online", "--workers", "0"], "workers"),
        (["--online", "--batch", "1024"], "batch would do nothing"),
        (["--online", "--rollout", "100000", "--batch", "100000"], "num_envs x rollout"),
        (["--online", "--init", "expert"], "IMPALA cannot start from"),
        (["--online", "--core", "lstm"], "'lstm'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(cli, tmp_path, options, message):
    code, _, error = cli("train", "impala", "--out", tmp_path / "run", *options)
    assert code == 1 and message in error
    assert not (tmp_path / "run").exists()
