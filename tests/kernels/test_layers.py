from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pong_mcts.kernels.fast_paths import causal_attention, linear, through
from pong_mcts.nets.world_model import FoldedModel, WorldModel, WorldModelConfig


def with_gradients(function, *inputs):
    out = function(*inputs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0), dtype=out.dtype)
    return out, *torch.autograd.grad(out, inputs, weights)


@pytest.mark.parametrize("rows", [(3,), (200,), (20, 11)])
def test_a_linear_layer_is_torchs(rows):
    torch.manual_seed(0)
    shapes = (*rows, 130), (150, 130), (150,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, wanted = with_gradients(linear, *inputs), with_gradients(F.linear, *inputs)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_linear_layer_takes_whatever_torchs_does():
    torch.manual_seed(0)
    shapes = (20, 11, 130), (150, 130), (300,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    for bias in (lambda b: b[:150], lambda b: b[::2], lambda b: b[:1].expand(150), lambda b: b[:1]):
        found, wanted = (
            with_gradients(lambda x, w, b, f=f, part=bias: f(x, w, part(b)).mul_(2), *inputs)
            for f in (linear, F.linear)
        )
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(inputs[0], inputs[1][:, 1:])


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_scripted_layer_is_called():
    layer, inputs = torch.nn.Linear(4, 3), torch.randn(200, 4)
    torch.testing.assert_close(through(torch.jit.script(layer), inputs), layer(inputs))


@pytest.mark.parametrize("places", [slice(None), slice(1, None, 3)])
@pytest.mark.parametrize("size", [8, 32])
def test_attention_is_the_softmax_over_earlier_tokens(places, size):
    def literal(queries, memory):
        keys, values = (part.unflatten(2, (2, size)) for part in memory.chunk(2, 2))
        scores = torch.einsum("bqhd,bthd->bhqt", queries.unflatten(2, (2, size)), keys) / size**0.5
        later = torch.arange(8) > torch.arange(8)[places, None]
        shares = scores.masked_fill(later, -torch.inf).softmax(3)
        return torch.einsum("bhqt,bthd->bqhd", shares, values).flatten(2)

    torch.manual_seed(0)
    queries = torch.randn(3, 8, 2 * size, requires_grad=True)[:, places]
    memory = torch.randn(3, 8, 4 * size, requires_grad=True)
    attend, wanted = partial(causal_attention, places=places, heads=2), (literal, queries, memory)
    for way in (attend, partial(checkpoint, attend, use_reentrant=False)):
        torch.testing.assert_close(with_gradients(way, queries, memory), with_gradients(*wanted))


def test_a_folded_model_unrolls_as_the_model_does():
    torch.manual_seed(0)
    model = WorldModel(WorldModelConfig(width=12)).double()
    courts, actions = torch.randint(60, 90, (3, 4, 72, 96)).byte(), torch.randint(6, (4, 3))
    heads = "policy_head", "value_head"
    weights = [w for name, w in model.named_parameters() if not name.startswith(heads)]

    def unrolled(way):
        outputs = way.unroll(way.represent(courts), actions)
        return with_gradients(lambda *_: torch.cat([x.flatten() for x in outputs]), *weights)

    torch.testing.assert_close(unrolled(FoldedModel(model)), unrolled(model))
