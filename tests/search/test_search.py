import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from worlds import ACTIONS, World, roots_of

from pong_mcts.errors import UsageError
from pong_mcts.search.mcts import Expansion, SearchSettings, search

seeds = st.integers(0, 2**31)


def search_worlds(worlds, **settings):
    return search(*roots_of(worlds), SearchSettings(**settings))


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_search_finds_what_enumeration_finds(depth):
    worlds = [World(seed, depth) for seed in range(12)]
    found = search_worlds(worlds, simulations=10_000, c_init=5.0)
    lured = 0
    for world, line, value in zip(worlds, found.lines, found.root_values, strict=True):
        returns = world.every_return()
        best = max(returns, key=returns.get)
        assert returns[tuple(line[:depth])] == pytest.approx(returns[best], abs=0.02)
        # A mean over all simulations, the exploring ones included, so each level costs a little.
        assert returns[best] - 0.15 * depth < value < returns[best] + 0.01
        lured += best[0] != world.at(())[2].argmax()
    assert lured >= 4  # So the prior alone would not have passed.


def literal_search(world, simulations, floor):
    """pUCT from its definition, on a dict of paths."""
    returns = {(): [world.at(())[3]]}
    seen = [returns[()][0]]

    def q(path):
        reward, discount, _, _ = world.at(path)
        return reward + discount * np.mean(returns[path])

    def score(path, action):
        child, count = (*path, action), len(returns[path])
        weight = math.sqrt(count) * (1.25 + math.log((count + 19653) / 19652))
        bonus = world.at(path)[2][action] * weight / (1 + len(returns.get(child, [])))
        value = q(child) if child in returns else np.mean(returns[path])
        return (value - min(seen)) / max(max(seen) - min(seen), floor) + bonus

    for _ in range(simulations):
        path = ()
        while path in returns:
            path = (*path, int(np.argmax([score(path, action) for action in range(ACTIONS)])))
        total = world.at(path)[3]
        for depth in range(len(path), -1, -1):
            returns.setdefault(path[:depth], []).append(total)
            if 0 < depth <= world.depth:  # Nothing below the end counts.
                seen.append(q(path[:depth]))
                reward, discount, _, _ = world.at(path[:depth])
                total = reward + discount * total
    return [len(returns.get((a,), [])) for a in range(ACTIONS)], np.mean(returns[()])


@given(seeds, st.integers(0, 25), st.sampled_from([0.01, 3.0]))
def test_search_follows_the_literal_rule(seed, simulations, floor):
    world = World(seed, 4)
    found = search_worlds([world], simulations=simulations, min_value_range=floor)
    counts, value = literal_search(world, simulations, floor)
    assert found.visit_counts[0].tolist() == counts
    assert sum(counts) == simulations
    assert found.root_values[0] == pytest.approx(value)
    assert counts[found.actions[0]] == max(counts)


@given(st.lists(seeds, min_size=2, max_size=5))
def test_rows_of_a_batch_do_not_affect_each_other(world_seeds):
    worlds = [World(seed, 1 + seed % 4) for seed in world_seeds]
    together = search_worlds(worlds, simulations=20)
    for row, world in enumerate(worlds):
        alone = search_worlds([world], simulations=20)
        np.testing.assert_equal([part[row] for part in together], [part[0] for part in alone])


def test_no_simulations_plays_the_prior():
    world = World(3, 2)
    found = search_worlds([world], simulations=0)
    assert found.actions[0] == world.at(())[2].argmax()
    assert found.lines == [[]]


def test_a_broken_model_is_refused():
    prior = np.full((1, 2), 0.5)
    broken = Expansion(np.zeros(1), np.ones(1), prior, np.array([np.nan]))
    with pytest.raises(UsageError, match="not finite"):
        search(prior, np.zeros(1), lambda *_: broken, SearchSettings(simulations=3))
