import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from worlds import World, roots_of

import pong_mcts
from pong_mcts import Decision, mcts
from pong_mcts.errors import UsageError
from pong_mcts.search.mcts import GumbelSettings, SearchSettings, search

RULES = {"puct": SearchSettings, "gumbel": GumbelSettings}
Pair = namedtuple("Pair", "path depth")
CONTAINERS = {
    "tuple": (lambda path, depth: (path, depth), lambda state: state),
    "namedtuple": (Pair, lambda state: (state.path, state.depth)),
    "nested": (
        lambda path, depth: {"path": path, "more": [None, {"depth": depth}]},
        lambda state: (state["path"], state["more"][1]["depth"]),
    ),
}


@given(
    st.lists(st.integers(0, 2**31), min_size=1, max_size=3),
    st.integers(0, 20),
    st.sampled_from([*RULES]),
    st.sampled_from([np.asarray, torch.as_tensor]),
    st.sampled_from([*CONTAINERS]),
)
def test_any_kind_of_state_gives_the_plain_search(seeds, simulations, rule, convert, container):
    """The plain search is held to the papers' rules by the other tests of this folder."""
    worlds, (pack, unpack) = [World(seed, 4) for seed in seeds], CONTAINERS[container]

    def recurrent_fn(state, action):
        path, depth = unpack(state)
        assert type(action) is type(path) and not torch.is_grad_enabled()
        path[range(len(worlds)), depth] = action  # In place, which must not reach the tree.
        depth += 1
        paths = [tuple(row[:n]) for row, n in zip(path.tolist(), depth.tolist(), strict=True)]
        outputs = zip(*map(World.at, worlds, paths), strict=True)
        return *(convert(np.array(output)) for output in outputs), pack(path, depth)

    priors, values, model = roots_of(worlds)
    root = pack(convert(np.zeros((len(worlds), 21), int)), convert(np.zeros(len(worlds), int)))
    found = mcts(
        convert(priors), convert(values), root, recurrent_fn, simulations=simulations, rule=rule
    )
    np.testing.assert_equal(found, search(priors, values, model, RULES[rule](simulations)))
    assert not unpack(root)[1].any()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("actions", [1, 2, 16])
def test_it_finds_the_best_of_any_number_of_actions(rule, actions):
    prior, best = np.full((actions, actions), 1 / actions), np.arange(actions)

    def bandit(state, action):
        return action == state, 0, prior, np.zeros(actions), state

    found = mcts(prior, np.zeros(actions), best, bandit, simulations=400, rule=rule)
    assert found.actions.tolist() == best.tolist()
    assert found.visit_counts.shape == prior.shape and (found.visit_counts.sum(1) == 400).all()


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_an_integer_root_does_not_round_the_states_below_it(convert):
    def walk(state, action):
        return state, 1, [[1.0]], [0.0], state + 0.5

    # The three returns are 0, 0 + 0.5 and 0 + 0.5 + 1, and the root's own value is 0.
    assert mcts([[1.0]], [0.0], convert([0]), walk, simulations=3).root_values == [2 / 4]


def test_a_network_in_bfloat16_with_gradients_is_read():
    layer = torch.nn.Linear(3, 3).bfloat16()

    def model(state, action):
        state = layer(state)
        return state[:, 0], 0.9, state.softmax(1), state[:, 1], state

    _, _, prior, value, state = model(torch.ones(2, 3).bfloat16(), None)
    assert mcts(prior, value, state, model, simulations=5).visit_counts.sum() == 10


def random_model(seed, actions=5, unit=1.0, masked=0.0, ends=0.0, at_the_end=None):
    """Arguments of `mcts` for a table of 30 states. It fails if asked for an impossible move."""
    rng = np.random.default_rng(seed)
    allowed = rng.random((30, actions)) >= masked
    allowed[np.arange(30), rng.integers(actions, size=30)] = True
    priors = allowed / allowed.sum(1, keepdims=True)  # Even priors and few rewards make many ties.
    rewards, values = unit * rng.integers(3, size=allowed.shape), unit * rng.integers(2, size=30)
    following, is_end = rng.integers(30, size=allowed.shape), rng.random(30) < ends
    is_end[:4] = False
    if at_the_end is not None:
        priors[is_end] = values[is_end] = at_the_end

    def step(state, action):
        assert allowed[state, action].all() and not is_end[state].any()
        reached = following[state, action]
        discount = 0.9 * ~is_end[reached]
        return rewards[state, action], discount, priors[reached], values[reached], reached

    return priors[:4], values[:4], np.arange(4), step


@pytest.mark.parametrize("rule", RULES)
@given(seed=st.integers(0, 999), actions=st.sampled_from([2, 5, 40]))
def test_masks_ends_and_units_are_respected(rule, seed, actions):
    def searched(**changes):
        model = random_model(seed, actions, masked=0.5, ends=0.3, **changes)
        return mcts(*model, simulations=30, rule=rule)

    found = searched()
    assert not found.visit_counts[found.prior == 0].any()
    assert (found.prior[range(4), found.actions] > 0).all()
    for garbage in (0, np.nan):
        np.testing.assert_equal(searched(at_the_end=garbage), found)
    for unit in (1e-40, 0.003, 7e9):
        scaled = searched(unit=unit)
        assert (scaled.visit_counts == found.visit_counts).all() and scaled.lines == found.lines
        np.testing.assert_allclose(scaled.root_values / unit, found.root_values)


@pytest.mark.parametrize("rule", RULES)
def test_an_episode_of_one_move_is_a_bandit(rule):
    prior = [[0.8, 0.2]]
    found = mcts(prior, [100], None, lambda _, a: (100 + a, 0, prior, [5], None), rule=rule)
    assert found.lines == [[1]] and found.action_values.tolist() == [[100, 101]]


def test_halving_starts_from_the_best_sixteen_allowed_actions():
    prior = np.tile(np.arange(82.0), (2, 1))
    prior[1, :78] = 0
    prior /= prior.sum(1, keepdims=True)
    found = mcts(
        prior, [0, 0], None, lambda *_: (0, 1, prior, [0, 0], None), simulations=64, rule="gumbel"
    )
    assert found.visit_counts[0].tolist() == [0] * 66 + [1] * 8 + [3] * 4 + [7] * 2 + [15] * 2
    assert found.visit_counts[1].tolist() == [0] * 78 + [8, 8, 24, 24]


def test_objects_are_not_shared_between_nodes_rows_or_with_the_caller():
    uniform, zeros, kept = np.full((2, 2), 0.5), np.zeros(2), np.array([{}, {}])

    def walk(position, action):
        position = position + 2 * action - 1
        return position == 3, 0.9 * (position != 3), uniform, zeros, position

    def walk_in_place(states, actions):
        for state, output, action in zip(states, kept, actions, strict=True):
            state["moves"].append(2 * action - 1)
            output.update(state)
        position = np.array([sum(state["moves"]) for state in states])
        return position == 3, 0.9 * (position != 3), uniform, zeros, kept

    root = {"moves": []}
    found = mcts(uniform, zeros, np.array([root, root]), walk_in_place)
    np.testing.assert_equal(found, mcts(uniform, zeros, np.zeros(2), walk))
    assert root == {"moves": []}


GOOD = {"reward": [0, 0], "discount": 1, "prior": [[0.5] * 2] * 2, "value": [0, 0]}


@pytest.mark.parametrize(
    ("arguments", "outputs", "message"),
    [
        ({"rule": "uct"}, {}, "Unknown rule 'uct'"),
        ({"simulations": -1}, {}, "simulations must be"),
        ({"prior": [0.5, 0.5]}, {}, r"shape \[2\], expected \[B, A\]"),
        ({"prior": [[2, -1]] * 2}, {}, "softmax"),
        ({"prior": np.ones((2, 10**4)), "simulations": 10**4}, {}, "fewer roots"),
        ({"value": [[0], [0]]}, {}, r"value has shape \[2, 1\], expected \[2\]"),
        ({"state": {"h": np.zeros(3)}}, {}, r"state\['h'\] has shape \[3\]"),
        ({"state": ["a", "b"]}, {}, r"state\[0\] is of type str"),
        ({"state": np.array([threading.Lock()] * 2)}, {}, "state cannot be copied"),
        ({"recurrent_fn": lambda *_: (1, 2)}, {}, "returned 2 values"),
        ({}, {"prior": [[0, 0]] * 2}, "`recurrent_fn`'s prior must hold probabilities"),
        ({}, {"reward": [0, np.nan]}, "reward must be finite"),
        ({}, {"discount": [1]}, "discount has shape"),
        ({}, {"state": np.zeros((2, 1))}, r"next state of .*\[2, 1\]"),
        ({}, {"state": torch.zeros(2)}, "next state of .*tensor"),
    ],
)
def test_mistakes_are_named(arguments, outputs, message):
    answer = (*(GOOD | {"state": np.zeros(2)} | outputs).values(),)
    given = {"prior": GOOD["prior"], "value": [0, 0], "state": np.zeros(2)}
    with pytest.raises(UsageError, match=message):
        mcts(**given | {"recurrent_fn": lambda *_: answer} | arguments)


@pytest.mark.parametrize(
    "state", [np.broadcast_to(0.0, (2, 10**12)), torch.zeros(1).expand(2, 10**12)]
)
def test_states_that_cannot_fit_in_memory_are_refused(state):
    with pytest.raises(UsageError, match="Keeping state for 10,001 nodes"):
        mcts(GOOD["prior"], [0, 0], state, lambda *_: None, simulations=10_000)


class Searcher:
    """It searches a model whose best action depends on the frames."""

    def __init__(self, actions=6):
        self.actions, self.searches = actions, []

    def act(self, stacks, memories):
        prior, zeros = np.full((len(stacks), self.actions), 1 / self.actions), np.zeros(len(stacks))
        best = stacks.sum(axis=(1, 2, 3, 4)) % self.actions
        found = mcts(prior, zeros, best, lambda s, a: (a == s, 0, prior, zeros, s), simulations=12)
        self.searches.append(found)
        return Decision(np.eye(6)[found.actions], search=found)


def test_collect_keeps_the_search_of_an_agent_built_on_it(tmp_path):
    pong_mcts.collect(tmp_path / "a", 1, agent=(agent := Searcher()), max_steps=40, workers=1)
    rows = pong_mcts.load(tmp_path / "a")
    assert rows["visit_counts"][:] == [found.visit_counts[0].tolist() for found in agent.searches]
    paths = [[action for action in path if action >= 0] for path in rows["search_path"]]
    assert paths == [found.lines[0] for found in agent.searches]
    assert len({path[0] for path in rows["search_path"]}) > 1
    assert pong_mcts.verify(tmp_path / "a", workers=1).ok
    with pytest.raises(UsageError, match=r"6 actions. Got visit counts of shape \[1, 3\]"):
        pong_mcts.collect(tmp_path / "b", 1, agent=Searcher(3), max_steps=4, workers=1)
