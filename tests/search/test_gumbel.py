import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from worlds import ACTIONS, World, roots_of

from pong_mcts.search.mcts import GumbelSettings, halving_schedule, result_of, search

seeds = st.integers(0, 2**31)


@pytest.mark.parametrize(("depth", "floor"), [(1, 0.01), (2, 0.01), (3, 5)])
def test_it_finds_what_enumeration_finds(depth, floor):
    worlds = [World(seed, depth) for seed in range(12)]
    # A small scale lets the nodes below the root try every action before they settle.
    found = search(*roots_of(worlds), GumbelSettings(1_000, c_visit=0, min_value_range=floor))
    lured = 0
    for world, line, action in zip(worlds, found.lines, found.actions, strict=True):
        returns = world.every_return()
        best = max(returns, key=returns.get)
        # Only the root's choice is promised: below it, an action that began badly may be dropped.
        kept = tuple(line[: depth if depth < 3 else 1])
        reached = max(value for path, value in returns.items() if path[: len(kept)] == kept)
        assert reached == pytest.approx(returns[best], abs=0.02 if depth < 3 else 0.11)
        assert line[0] == action
        lured += best[0] != world.at(())[2].argmax()
    assert lured >= 4  # So the prior alone would not have passed.


def test_the_halving_is_the_papers():
    # Figure 1 of the paper: 200 simulations visit 16, 8, 4 and 2 actions 3, 6, 12 and 25 times.
    visits = np.bincount(halving_schedule(16, 194))
    assert visits.tolist() == [16] * 3 + [8] * 6 + [4] * 12 + [2] * 25
    assert np.bincount(halving_schedule(6, 16)).tolist() == [6, 3, 2, 2, 2, 1]


def literal_search(world, simulations, floor):
    """From the paper's definitions, on a dict of paths."""
    returns = {(): [world.at(())[3]]}

    def counts(path):
        return np.array([len(returns.get((*path, a), [])) for a in range(ACTIONS)])

    def logits(path):
        _, _, prior, value = world.at(path)
        n, q = counts(path), np.zeros(ACTIONS)
        for a in np.flatnonzero(n):
            reward, discount, _, _ = world.at((*path, a))
            q[a] = reward + discount * np.mean(returns[(*path, a)])
        tried = np.average(q[n > 0], weights=prior[n > 0]) if n.any() else 0
        q[n == 0] = (value + n.sum() * tried) / (1 + n.sum())
        return np.log(prior) + (50 + n.max()) * 0.1 * (q - q.min()) / max(np.ptp(q), floor)

    def policy(path):
        return np.exp(logits(path)) / np.exp(logits(path)).sum()

    for running in halving_schedule(ACTIONS, simulations):
        path = (int(np.where(counts(()) == running, logits(()), -np.inf).argmax()),)
        while path in returns:
            path += (int((policy(path) - counts(path) / (1 + counts(path).sum())).argmax()),)
        total = world.at(path)[3]
        for depth in range(len(path), -1, -1):
            returns.setdefault(path[:depth], []).append(total)
            reward, discount, _, _ = world.at(path[:depth])
            total = reward + discount * total
    best = np.where(counts(()) == counts(()).max(), logits(()), -np.inf).argmax()
    return counts(()), best, policy(())


@given(st.lists(seeds, min_size=1, max_size=3), st.integers(0, 25), st.sampled_from([0.01, 3.0]))
def test_each_row_follows_the_literal_rule(world_seeds, simulations, floor):
    worlds, settings = (
        [World(seed, 4) for seed in world_seeds],
        GumbelSettings(simulations, min_value_range=floor),
    )
    tree, actions = settings.grow(*roots_of(worlds))
    found, weights = (
        result_of(tree, actions),
        tree.priors[:, 0] * np.exp(settings.completed(tree)[1]),
    )
    for row, world in enumerate(worlds):
        counts, best, policy = literal_search(world, simulations, floor)
        assert (found.visit_counts[row].tolist(), actions[row]) == (counts.tolist(), best)
        np.testing.assert_allclose(weights[row] / weights[row].sum(), policy)
