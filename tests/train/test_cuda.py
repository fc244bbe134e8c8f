import json

import pytest
import torch

import pong_mcts
from pong_mcts.nets.policy import CORES, Policy, PolicyConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


@pytest.mark.parametrize("core", CORES)
def test_a_policy_gives_the_same_logits_and_gradients_as_on_the_cpu(short_games, core, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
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
