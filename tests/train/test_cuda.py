import json
import warnings

import devices
import pytest
import torch
from releases import assert_same_weights
from running import started, torchrun

import pong_mcts
from pong_mcts.nets.policy import CORES, Policy, PolicyConfig
from pong_mcts.train.methods import METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


@pytest.fixture
def comparable(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with devices.comparable():
        yield


@pytest.fixture
def waits():
    """A list that gains a warning whenever the host waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        yield caught
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_resumes_and_plays_as_on_the_cpu(comparable, waits, short_games, method):
    first, second = devices.check_method(method, short_games, "cuda", waits.copy)
    assert len(waits) > len(second)  # Saving the checkpoint waits, so waits are noticed.
    assert [f"{wait.filename}:{wait.lineno}" for wait in second[len(first) :]] == []


def test_dropout_resumes_exactly(comparable, short_games):
    devices.check_dropout(short_games, "cuda")


def test_a_network_of_ones_own_plays_on_the_gpu(comparable, short_games):
    devices.check_own_network(short_games, "cuda")


def test_the_self_taught_agent_learns_as_on_the_cpu(comparable):
    devices.check_self_taught("cuda")


def test_a_rank_under_torchrun_trains_as_a_lone_process_does(cli, short_games, tmp_path):
    command = "train", "cql", short_games, "--steps", 3, "--batch", 8, "--device", "cuda", "--out"
    ranked = *torchrun(1), "-m", "pong_mcts", *command, tmp_path / "rank"
    with started(*ranked, log=tmp_path / "log") as process:
        assert process.wait(120) == 0, (tmp_path / "log").read_text()
    assert cli(*command, tmp_path / "alone")[0] == 0
    assert_same_weights(tmp_path / "rank", tmp_path / "alone", devices.ROUNDING)


@pytest.mark.parametrize("core", CORES)
def test_a_policy_gives_the_same_logits_and_gradients_as_on_the_cpu(comparable, short_games, core):
    torch.manual_seed(0)
    policy = Policy(PolicyConfig(core=core))
    torch.nn.init.normal_(policy.head.weight, std=0.1)
    found = []
    for device in ("cpu", "cuda"):
        batch = next(
            iter(pong_mcts.make_loader(short_games, batch_size=4, window=6, frame_stack=4))
        )
        batch = batch.to(device)
        logits, _ = policy.to(device)(batch.observations, batch.lengths)
        gradients = torch.autograd.grad(logits.square().mean(), list(policy.parameters()))
        found.append([part.cpu() for part in (logits, *gradients)])
    torch.testing.assert_close(*found, atol=2e-3, rtol=1e-2)


def test_a_pinned_batch_arrives_unchanged(short_games):
    batch = next(iter(pong_mcts.make_loader(short_games, batch_size=4, window=6, frame_stack=4)))
    pinned = batch.pin_memory()
    assert pinned.observations.is_pinned() and pinned.labels.target_ids.is_pinned()
    moved = pinned.to("cuda", non_blocking=True)
    assert moved.labels.target_ids.is_cuda
    assert torch.equal(moved.observations.cpu(), batch.observations)


@pytest.mark.parametrize(
    "command",
    [
        "bc DATA --core normal",
        "pc DATA",
        "pc DATA --procedure future",
        "impala DATA --core pytorch",
        "impala --online --core gru --workers 1",
        "expert --teacher-steps 1",
        "expert --teacher none --segment 2 --updates 2",
    ],
)
def test_a_run_trained_on_cuda_resumes_and_plays_on_the_cpu(cli, short_games, tmp_path, command):
    words = [short_games if word == "DATA" else word for word in command.split()]
    for _ in range(2):
        options = "--out", tmp_path, "--steps", 3, "--device", "cuda", "--resume"
        assert cli("train", *words, *options)[0] == 0
    assert json.loads((tmp_path / "run.json").read_text())["device"] == torch.cuda.get_device_name()
    assert pong_mcts.evaluate(pong_mcts.load_agent(tmp_path), 1, max_steps=5).lengths == [5]
