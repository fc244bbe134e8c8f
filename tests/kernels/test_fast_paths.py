"""A fast path gives the plain path's answer, however the network is changed or called."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import pong_mcts
from pong_mcts.errors import PongError
from pong_mcts.nets.policy import Policy, PolicyConfig


def pair(core="none"):
    """A policy with the sparse encoder, and a function that gives the plain path's logits."""
    torch.manual_seed(0)
    policy = Policy(PolicyConfig(core, 16, sparse_encoder=True))
    nn.init.normal_(policy.head.weight)

    def plain(frames):
        (copy := deepcopy(policy)).encoder.sparse = False
        return copy(frames)[0]

    return policy, plain


def frames(seed=0, batch=2):
    made = torch.full((batch, 3, 4, 96, 96, 3), 72, dtype=torch.uint8)
    made[torch.rand(made.shape, generator=torch.manual_seed(seed)) < 0.001] = 236
    return made


def fused_adam(policy):
    policy(frames())[0].square().sum().backward()
    torch.optim.Adam(policy.parameters(), 0.05, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: [w.data.copy_(w + 0.05 * torch.randn_like(w)) for w in policy.parameters()],
        lambda policy: policy.encoder.middle.bias.detach().numpy().fill(0.3),
        lambda policy: setattr(policy.encoder.last.weight, "data", -policy.encoder.last.weight),
        lambda policy: policy.encoder.middle.register_forward_hook(lambda m, i, out: out + 1),
        lambda policy: nn.utils.parametrizations.orthogonal(policy.readout.mlp[0]),
        lambda policy: setattr(
            policy.encoder, "last", nn.Sequential(policy.encoder.last, nn.Tanh())
        ),
        fused_adam,
    ],
)
def test_the_next_call_sees_a_change(change):
    policy, plain = pair()
    with torch.no_grad():
        before = policy(frames())[0]
    change(policy)
    with torch.no_grad():
        torch.testing.assert_close(policy(frames())[0], plain(frames()), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(policy(frames())[0], before, atol=1e-3)


def test_float_frames_are_read_as_numbers_or_refused():
    policy, plain = pair()
    try:
        found = policy(frames().float())[0]
    except PongError as error:
        assert "uint8" in str(error)
    else:
        torch.testing.assert_close(found, plain(frames()), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("core", ["none", "normal"])
def test_an_export_and_a_trace_are_right_on_other_frames(core):
    policy, plain = pair(core)

    class Logits(nn.ModuleList):
        def forward(self, observations):
            return self[0](observations)[0]

    module = Logits([policy]).eval()
    for made in (
        torch.export.export(module, (frames(),)).module(),
        torch.jit.trace(module, frames()),
    ):
        torch.testing.assert_close(made(frames(1)), plain(frames(1)), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_an_onnx_export_is_right_on_other_frames():
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
    policy, plain = pair()
    model = torch.onnx.export(policy.eval(), (frames(),), verbose=False).model_proto
    found = evaluator(model).run(None, {model.graph.input[0].name: frames(1).numpy()})[0]
    torch.testing.assert_close(torch.tensor(found), plain(frames(1)), atol=1e-4, rtol=1e-4)


def test_the_padding_of_a_search_path_leaves_a_latent_state_as_it_is():
    model = pong_mcts.load_agent("expert").world_model
    root = model.from_hidden_states(torch.rand(2, 64, 6, 6))
    moved, real = (model.dynamics(root, torch.tensor(actions)) for actions in ([3, -1], [3, 0]))
    assert torch.equal(moved.cells[0], real.cells[0]) and torch.equal(moved.cells[1], root.cells[1])
    assert not torch.equal(real.cells[1], root.cells[1])
