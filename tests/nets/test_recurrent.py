import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import reference
from torch.testing import assert_close

from pong_mcts import GRU, LSTM, get_lstm, is_sequence, sequence_mask
from pong_mcts.errors import UsageError

KINDS = ["normal", "pytorch", "gru"]


def make(kind, layers=2, **options):
    torch.manual_seed(0)
    return get_lstm(kind, 3, 4, layers, **options).double()


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("kind", "name", "layers"),
    [
        ("normal", "lstm_normal_ln", 2),
        ("hpc", "lstm_normal_ln", 2),
        ("pytorch", "lstm_pytorch", 2),
        ("gru", "gru", 1),
    ],
)
def test_outputs_and_gradients_match_upstream(kind, name, layers):
    case = reference(name)
    module = get_lstm(kind, 5, 8, layers, seq_len=7, batch_size=3)
    weights = {k.removeprefix("state_dict."): v for k, v in case.items() if "state_dict." in k}
    module.load_state_dict(weights, strict=True)
    inputs = case["inputs"].requires_grad_()
    output, state = module(inputs, {"c": case["c0"], "h": case["h0"]}, list_next_state=False)
    (output.sum() + state["c"].sum()).backward()

    for key, found in {"output": output, **state}.items():
        assert_close(found, case[key], atol=1e-5, rtol=1e-5)
    assert_close(inputs.grad, case["grad_inputs"], atol=2e-4, rtol=2e-4)
    for key, weight in module.named_parameters():
        assert_close(weight.grad, case[f"grad.{key}"], atol=2e-4, rtol=2e-4)


def test_an_lstm_without_norm_is_torchs_with_the_gates_reordered():
    ours, theirs = LSTM(3, 4, 1).double(), torch.nn.LSTM(3, 4).double()
    order = [*range(8), *range(12, 16), *range(8, 12)]
    with torch.no_grad():
        theirs.weight_ih_l0.copy_(ours.wx[0].T[order])
        theirs.weight_hh_l0.copy_(ours.wh[0].T[order])
        theirs.bias_ih_l0.copy_(ours.bias[0, order])
        theirs.bias_hh_l0.zero_()
    assert_close(ours(noise(6, 2, 3), None)[0], theirs(noise(6, 2, 3))[0])


def literal(lstm, x):
    h = c = x.new_zeros(x.shape[1], lstm.hidden_size)
    outputs = []
    for step in x:
        gates = lstm.norm[0](step @ lstm.wx[0]) + lstm.norm[1](h @ lstm.wh[0]) + lstm.bias[0]
        write, keep, show, candidate = gates.chunk(4, dim=1)
        c = keep.sigmoid() * c + write.sigmoid() * candidate.tanh()
        outputs.append(h := show.sigmoid() * c.tanh())
    return torch.stack(outputs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_every_way_of_differentiating_gives_the_literal_formulas_answer():
    lstm, x = make("normal", 1), noise(6, 2, 3).requires_grad_()
    weights = list(lstm.parameters())
    for weight in weights:
        weight.data += 0.3 * torch.randn_like(weight)

    def in_two_calls(x):
        first, state = lstm(x[:3])
        return torch.cat([first, lstm(x[3:], state)[0]])

    def derivatives(outputs):
        def loss(x):
            return outputs(x).square().sum()

        (slope,) = torch.autograd.grad(loss(x), x, create_graph=True)
        with torch.autograd.forward_ad.dual_level():
            dual = loss(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
            forward = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return (
            torch.autograd.grad(loss(x), [x, *weights]),
            torch.autograd.grad(loss(x), weights, create_graph=True),
            torch.autograd.grad(slope.square().sum(), weights),
            torch.func.grad(loss)(x),
            torch.vmap(loss)(torch.stack([x, -x])),
            forward,
        )

    assert_close(derivatives(in_two_calls), derivatives(lambda x: literal(lstm, x)))
    compiled = torch.compile(lambda x: lstm(x)[0], backend="aot_eager")
    assert_close(
        *(
            torch.autograd.grad(y.square().sum(), weights)
            for y in (compiled(x[:2]), literal(lstm, x[:2]))
        )
    )


def test_a_deep_gru_is_torchs():
    ours, theirs = GRU(3, 4, 2).double(), torch.nn.GRU(3, 4, 2).double()
    for name, weight in ours.named_parameters():
        target = f"{name.removeprefix('upper.0.')}_l{int('upper' in name)}"
        getattr(theirs, target).data.copy_(weight)
    output, state = ours(noise(6, 2, 3), None, False)
    assert_close((output, state["h"]), theirs(noise(6, 2, 3)))
    assert_close(state["c"], state["h"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in KINDS] + [("normal", {"norm_type": n}) for n in (None, "BN", "BN1")],
)
def test_a_whole_sequence_equals_stepping_through_it(kind, options):
    whole, stepped = make(kind, **options), make(kind, **options)
    inputs, start = noise(5, 3, 3), {"h": noise(2, 3, 4), "c": noise(2, 3, 4)}
    output, last = whole(inputs, start)
    state, outputs = start, []
    for step in inputs.split(1):
        one, state = stepped(step, state)
        outputs.append(one)
    assert_close((output, last), (torch.cat(outputs), state))
    output.square().sum().backward()
    torch.cat(outputs).square().sum().backward()
    assert_close([p.grad for p in whole.parameters()], [p.grad for p in stepped.parameters()])


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.lists(st.booleans(), max_size=6), min_size=1, max_size=4))
def test_padding_and_earlier_games_never_leak(kind, resets_by_row):
    module, rows = make(kind), len(resets_by_row)
    lengths = [len(row) for row in resets_by_row]
    resets = torch.tensor([row + [True] * (6 - len(row)) for row in resets_by_row]).T
    inputs, start = noise(6, rows, 3), [(noise(2, 1, 4), -noise(2, 1, 4))] * rows
    inputs[~sequence_mask(lengths, 6, pad_to_max_len=True).T] = torch.nan
    output, last = module(inputs, start, lengths=torch.tensor(lengths), resets=resets)

    for b, row in enumerate(resets_by_row):
        state = [dict(zip("hc", start[b], strict=True))]
        for t, reset in enumerate(row):
            one, state = module(inputs[t : t + 1, b : b + 1], None if reset else state)
            assert_close(output[t, b], one[0, 0])
        assert_close(last[b], state[0])
        assert not output[len(row) :, b].any()
    if any(lengths):
        output.sum().backward()
        assert all(weight.grad.isfinite().all() for weight in module.parameters())


def test_gradients_through_padding_and_resets_are_the_numerical_ones():
    module, resets = make("normal"), torch.tensor([[0, 0], [0, 0], [1, 0], [0, 0]]).bool()

    def run(inputs, wh):
        options = {"lengths": [4, 2], "resets": resets}
        return torch.func.functional_call(module, {"wh.0": wh}, (inputs, None), options)[0]

    start = noise(4, 2, 3).requires_grad_(), module.wh[0].detach().requires_grad_()
    assert torch.autograd.gradcheck(run, start)


def test_padding_stays_out_of_batch_statistics():
    padded = make("normal", norm_type="BN")
    plain, inputs = copy.deepcopy(padded), noise(4, 3, 3)
    output, _ = padded(inputs, None, lengths=[4, 3, 0])
    assert_close(output[:3, :2], plain(inputs[:3, :2], None)[0])
    assert output.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_every_form_of_state_means_the_same(kind):
    module, inputs, h, c = make(kind), noise(2, 3, 3), noise(2, 3, 4), -noise(2, 3, 4)
    h[:, 0] = c[:, 0] = 0
    mixed = (None, {"c": c[:, 1:2], "h": h[:, 1:2]}, [h[:, 2:], c[:, 2:]])
    output, state = module(inputs, {"h": h, "c": c}, list_next_state=False)
    again, states = module(inputs, mixed)
    assert_close(again, output)
    assert_close(states[1], {"h": state["h"][:, 1:2], "c": state["c"][:, 1:2]})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prev_state": [None] * 2}, RuntimeError, "2 entries for a batch of 3"),
        ({"prev_state": noise(2, 3, 4)}, TypeError, "got Tensor"),
        ({"prev_state": dict.fromkeys("hc", noise(3, 3, 4))}, RuntimeError, r"\[2, 3, 4\]"),
        ({"prev_state": {"h": noise(2, 3, 4)}}, ValueError, "keys"),
        ({"inputs": noise(3, 3)}, ValueError, r"\[T, B, 3\]"),
        ({"inputs": noise(2, 0, 3)}, ValueError, "empty"),
        ({"lengths": [1, -1, 1]}, ValueError, "negative"),
        ({"lengths": [1, 9, 1]}, ValueError, "up to 9"),
        ({"lengths": [1]}, ValueError, "1 entries"),
        ({"resets": torch.zeros(3, 2)}, ValueError, "resets"),
    ],
)
def test_bad_arguments_are_named(kind, arguments, error, message):
    with pytest.raises(error, match=message):
        make(kind)(**{"inputs": noise(2, 3, 3), "prev_state": None} | arguments)


def test_dropout_acts_between_layers_and_only_in_training():
    deep, shallow, inputs = (
        make("normal", dropout=0.5),
        make("normal", 1, dropout=0.5),
        noise(3, 2, 3),
    )
    assert not torch.equal(deep(inputs)[0], deep(inputs)[0])
    assert torch.equal(deep.eval()(inputs)[0], deep(inputs)[0])
    assert torch.equal(shallow(inputs)[0], shallow(inputs)[0])


@given(st.lists(st.integers(0, 9), max_size=6), st.none() | st.integers(0, 12), st.booleans())
def test_sequence_mask_matches_its_definition(lengths, max_len, as_column):
    tensor = torch.tensor(lengths, dtype=torch.int64)
    tensor = tensor[:, None] if as_column else tensor
    width = min(max(lengths, default=0), 99 if max_len is None else max_len)
    mask = sequence_mask(tensor, max_len)
    assert (mask.dtype, mask.shape) == (torch.bool, (len(lengths), width))
    assert mask.tolist() == [[t < n for t in range(width)] for n in lengths]
    if max_len is not None:
        padded = sequence_mask(tensor, max_len, pad_to_max_len=True)
        assert padded.tolist() == [[t < n for t in range(max_len)] for n in lengths]


@pytest.mark.parametrize(
    ("lengths", "message"), [([[1, 2, 3]], "shape"), ([2, -1], "negative"), ([1.5], "whole")]
)
def test_sequence_mask_refuses_bad_lengths(lengths, message):
    with pytest.raises(UsageError, match=message):
        sequence_mask(torch.tensor(lengths))


def test_is_sequence():
    candidates = [], (1,), "ab", {}, torch.zeros(2), None
    assert list(map(is_sequence, candidates)) == [True, True, False, False, False, False]
