"""The hook `batches`, resuming with a run's stored settings, and the model file."""

import json
from functools import partial
from itertools import count

import pytest
import torch
from own_methods import OwnNetwork, Rows
from pydantic import Field
from releases import assert_same_weights

import pong_mcts
from pong_mcts import fit
from pong_mcts.cli.train import parse_settings, parse_values
from pong_mcts.errors import CheckpointError, UsageError
from pong_mcts.nets.checkpoint import Checkpoint, write_tensors
from pong_mcts.run.run import Run
from pong_mcts.train.methods import find_method

SMALL = {"steps": 4, "batch": 8}


class Counting(OwnNetwork):
    """It has no data. Each batch is worth five steps, and is the number of steps before it."""

    CONFIG = None
    UNIT = "step"

    password: str = Field("", exclude=True)

    def steps_per_batch(self):
        return 5

    def save_interval(self):
        return 2

    def batches(self, training):
        return count(training.step, 5)

    def losses(self, network, batch, step):
        assert batch == step
        return {"loss": pong_mcts.Term((network[1].bias - batch).square().mean(), 1)}


def stop_at(last):
    return lambda step, _: 1 / (last - step)


def test_a_method_without_data_counts_its_own_steps_and_resumes(tmp_path):
    seen = []
    watched = {"eval_every": 12, "eval_episodes": 1, "eval_max_steps": 2, "checkpoint_every": 20}
    results = fit(Counting, out=tmp_path / "whole", steps=23, password="secret", **watched)
    assert results["steps"] == 25
    assert [evaluation["step"] for evaluation in results["evaluations"]] == [15, 25]
    assert [kept.name for kept in (tmp_path / "whole/checkpoints").iterdir()] == ["20"]
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "whole").glob("*.*"))

    with pytest.raises(ZeroDivisionError):
        fit(Counting, out=tmp_path / "broken", steps=23, callback=stop_at(15))
    fit(Counting, out=tmp_path / "broken", resume=True, callback=lambda step, _: seen.append(step))
    assert seen == [15, 20, 25]
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    with pytest.raises(UsageError, match=r"plays its own games.*drop --task"):
        fit(Counting, task="replay", out=tmp_path / "no")


def test_batches_that_end_early_do_not_finish_the_run(tmp_path):
    class Short(Counting):
        def batches(self, training):
            return [0, 5]

    with pytest.raises(UsageError, match="`batches` ended after 10 of the 15 steps"):
        fit(Short, out=tmp_path, steps=15)
    assert "results" not in json.loads((tmp_path / "run.json").read_text())


@pytest.mark.parametrize("name", ["bc", "cql", "dt"])
def test_a_subclass_that_changes_nothing_acts_as_its_parent(short_games, tmp_path, capsys, name):
    parent = find_method(name)

    def passed_on(hook):
        return lambda self, *arguments: getattr(parent, hook)(self, *arguments)

    hooks = "agent", "batches", "logits", "losses", "optimiser", "player", "to_device"
    passing = type("Passing", (parent,), {hook: passed_on(hook) for hook in hooks})
    empty = type("Empty", (parent,), {})
    assert empty.CROPPED and not passing.CROPPED  # Its own code may expect whole frames.
    found = []
    for kind in (name, empty, passing):
        results = fit(kind, short_games, out=(out := tmp_path / str(len(found))), **SMALL)
        agent = pong_mcts.load_agent(out)
        found.append((results["accuracy"], type(agent), agent.temperature))
        assert_same_weights(out, tmp_path / "0")
    assert len(set(found)) == 1 and "temperature" not in capsys.readouterr().err


def test_a_subclass_of_impala_resumes_and_is_its_runs_own_player(short_games, tmp_path):
    class Mine(find_method("impala")):
        cloning: float = 0.5

    class Child(Mine):
        pass

    with pytest.raises(ZeroDivisionError):
        fit(Child, short_games, out=tmp_path, callback=stop_at(1), **SMALL)
    assert fit(Child, short_games, out=tmp_path, resume=True)["steps"] == 4
    run = Run.open(tmp_path)
    assert not run.player(Child).changes and run.player(Mine).changes


def test_a_weights_file_that_a_setting_names_is_part_of_the_runs_code(tmp_path):
    class Distilling(Counting):
        teachers: tuple[str, ...] = ()

    (teacher := tmp_path / "teacher.pt").write_text("first")
    train = partial(fit, Distilling, out=tmp_path / "run", resume=True)
    train(steps=5, teachers=[str(teacher)])
    train()
    teacher.write_text("second")
    with pytest.raises(UsageError, match=r"the file .*teacher\.pt"):
        train()


def test_a_resumed_run_takes_its_stored_settings(cli, small_tasks, tmp_path, monkeypatch):
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 2)
    settings = {"task": "replay", "seed": 3, "lr": 0.01, "context": 2, **SMALL}
    fit("dt", small_tasks, out=tmp_path / "whole", **settings)
    with pytest.raises(ZeroDivisionError):
        fit("dt", small_tasks, out=tmp_path / "broken", callback=stop_at(3), **settings)

    command = "train", "dt", small_tasks, "--out", tmp_path / "broken", "--resume"
    assert "started with seed=3" in cli(*command, "--seed", 0)[2]
    assert "started with context=2" in cli(*command, "--context", 4)[2]
    assert "started with method='dt'" in cli("train", "bc", *command[2:])[2]
    assert cli(*command, "--lr", 0.01)[0] == 0
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


def test_a_resumed_run_keeps_its_config_and_needs_init_only_at_first(
    all_players, tmp_path, monkeypatch
):
    monkeypatch.setattr("pong_mcts.train.method._SAVE_EVERY", 2)
    settings = {"config": "medium", "init": "policy-01", **SMALL}
    fit("bc", all_players, out=tmp_path / "whole", **settings)
    for out, last in (("early", 1), ("late", 3)):
        with pytest.raises(ZeroDivisionError):
            fit("bc", all_players, out=tmp_path / out, callback=stop_at(last), **settings)
    fit("bc", all_players, out=tmp_path / "late", resume=True)
    assert_same_weights(tmp_path / "late", tmp_path / "whole")
    with pytest.raises(UsageError, match="Give the same `init` again"):
        fit("bc", all_players, out=tmp_path / "early", resume=True)


def test_a_model_file_names_its_method_and_settings(short_games, tmp_path):
    fit("bcq", short_games, out=tmp_path, threshold=0.7, **SMALL)
    checkpoint = Checkpoint.read(tmp_path / "model.safetensors")
    assert (checkpoint.method, checkpoint.settings["threshold"]) == ("bcq", 0.7)
    assert pong_mcts.load_agent(checkpoint.path).network.threshold == 0.7

    write_tensors(bad := tmp_path / "bad", {"x": torch.ones(1)}, {"kind": "model", "settings": 3})
    with pytest.raises(CheckpointError, match="damaged header"):
        Checkpoint.read(bad)
    with pytest.raises(CheckpointError, match="not a model"):
        Checkpoint.read(tmp_path / "state.safetensors")


def test_settings_are_parsed_by_their_fields():
    words = ["--lr=1e-3", "--no-sparse-encoder", "--core", "gru", "--tuned"]
    wanted = {"learning_rate": 0.001, "sparse_encoder": False, "core": "gru", "tuned": True}
    assert parse_settings("bc", words) == wanted
    assert parse_values("bc", "core", "none,gru") == ["none", "gru"]
    assert parse_values("impala", "entropy", "0.5,[[0,1],[9,0]]") == [0.5, [[0, 1], [9, 0]]]


def test_the_first_format_kept_a_compiled_modules_names_and_still_loads(tmp_path):
    weights = Rows(3).state_dict()
    state = {f"own._orig_mod.{name}": value for name, value in weights.items()}
    header = {"format_version": 1, "kind": "custom policy", "own": "OptimizedModule"}
    write_tensors(tmp_path / "model.safetensors", state, header)
    pong_mcts.load_agent(tmp_path, network=(blank := Rows(3)))
    torch.testing.assert_close(blank.state_dict(), weights, rtol=0, atol=0)
