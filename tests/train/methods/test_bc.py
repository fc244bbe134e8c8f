import json
import math
import pickle

import datasets
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import pong_mcts
from pong_mcts.errors import CheckpointError
from pong_mcts.nets.checkpoint import save_model
from pong_mcts.nets.optimiser import orthogonalise
from pong_mcts.nets.policy import CORES, Policy, PolicyConfig
from pong_mcts.ops.losses import cloning_loss


def test_the_loss_is_the_mean_surprise_over_real_steps():
    logits = torch.tensor([[[0.0, 1.0], [2.0, 0.0]], [[1.0, 1.0], [math.nan, math.nan]]])
    mask = torch.tensor([[True, True], [True, False]])
    chances = [math.e / (1 + math.e), 1 / (1 + math.e**2), 0.5]
    actions = torch.tensor([[1, 1], [0, -100]])
    assert cloning_loss(logits, actions, mask) == pytest.approx(-np.log(chances).mean())
    assert cloning_loss(logits, actions, mask & False) == 0


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_orthogonalising_keeps_the_singular_vectors(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalise(matrix) @ right.T
    torch.testing.assert_close(middle, middle.diag().diag(), atol=1e-4, rtol=0)
    assert middle.diag().min() > 0.6 and middle.diag().max() < 1.25


@pytest.mark.slow
def test_cloning_learns_what_carries_over_to_a_held_out_game(whole_games, tmp_path):
    rows = pong_mcts.load(whole_games, "light")
    first = rows["episode_id"][:].count(0)
    parts = {"train": range(first), "validation": range(first, len(rows))}
    splits = datasets.DatasetDict({name: rows.select(part) for name, part in parts.items()})
    results = pong_mcts.fit("bc", splits, out=tmp_path, steps=150, batch=64)
    assert (results["train_games"], results["held_out_games"]) == ([0], [1])

    agent, right, labels = pong_mcts.load_agent(tmp_path, temperature=0), [], []
    options = {"window": 1, "frame_stack": 4, "episodes": [1]}
    for batch in pong_mcts.make_loader(whole_games, config="light", batch_size=256, **options):
        chosen = agent.act(batch.observations[:, 0].numpy(), None).probabilities.argmax(axis=1)
        labels += batch.visit_counts[:, 0].argmax(1).tolist()
        right += (chosen == labels[-len(batch) :]).tolist()
    assert results["accuracy"] == pytest.approx(np.mean(right), abs=0.002)
    assert results["accuracy"] > np.bincount(labels).max() / len(labels) + 0.1


@pytest.mark.parametrize("core", CORES)
def test_each_core_trains_and_plays_as_it_was_trained(cli, short_games, tmp_path, core):
    options = "--steps", 3, "--core", core, "--json"
    code, out, _ = cli("train", "bc", short_games, "--out", tmp_path, *options)
    assert (code, json.loads(out)["held_out_games"]) == (0, [8])

    agent = pong_mcts.load_agent(tmp_path, temperature=1)
    assert agent.policy.config.core == core
    loader = pong_mcts.make_loader(short_games, batch_size=2, window=5, frame_stack=4)
    stacks, memories, stepped = next(iter(loader)).observations, [None, None], []
    for t in range(5):
        probabilities, memories, *_ = agent.act(stacks[:, t].numpy(), memories)
        stepped.append(probabilities)
    whole = agent.policy(stacks)[0].softmax(-1).detach()
    np.testing.assert_allclose(np.stack(stepped, axis=1), whole, atol=1e-5)


def change_header(path, **changes):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["pong_mcts"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"pong_mcts": json.dumps(header | changes)})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The checkpoint was unpickled.",)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-10]), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes()[:-4] + b"1234"), "checksum"),
        (lambda p: p.write_bytes(b""), "damaged"),
        (lambda p: p.write_bytes(pickle.dumps(Trap())), "not a safetensors"),
        (lambda p: p.unlink(), "no checkpoint"),
        (lambda p: save_file({"w": torch.zeros(1)}, p), "does not describe"),
        (lambda p: change_header(p, format_version=4), "format 4.*Upgrade"),
        (lambda p: change_header(p, config={"width": 7}), "does not fit"),
        (lambda p: change_header(p, config={"width": 10**9}), "4,096"),
        (lambda p: change_header(p, kind="training state"), "not a model"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, harm, message):
    save_model(tmp_path / "model.safetensors", Policy(PolicyConfig(width=8)))
    assert pong_mcts.load_agent(tmp_path).policy.config.width == 8
    harm(tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        pong_mcts.load_agent(tmp_path)
