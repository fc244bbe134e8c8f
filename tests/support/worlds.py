"""Small games to search in, whose best action sequences can be enumerated."""

import functools
import itertools

import numpy as np

from pong_mcts.search.mcts import Expansion

ACTIONS, DISCOUNT = 3, 0.9


class World:
    """A game of `depth` moves whose rewards, priors and value guesses are fixed by a seed."""

    def __init__(self, seed, depth):
        self.seed, self.depth = seed, depth
        self._draw = functools.cache(self._draw)

    def at(self, path):
        """Reward, discount, prior and value on reaching `path`."""
        return self._draw(path[: self.depth + 1])

    def _draw(self, path):
        rng = np.random.default_rng([self.seed, len(path), *path])
        reward = rng.uniform(-1, 1) if 0 < len(path) <= self.depth else 0.0
        discount = DISCOUNT if len(path) < self.depth else 0.0
        return reward, discount, rng.dirichlet([8] * ACTIONS), rng.uniform(-0.5, 0.5)

    def every_return(self):
        return {
            path: sum(DISCOUNT**t * self.at(path[: t + 1])[0] for t in range(self.depth))
            for path in itertools.product(range(ACTIONS), repeat=self.depth)
        }


def roots_of(worlds):
    """The priors, values and model that a search takes."""
    paths = [{0: ()} for _ in worlds]

    def model(parents, actions, leaf):
        for known, parent, action in zip(paths, parents, actions, strict=True):
            known[leaf] = (*known[parent], int(action))
        found = [world.at(known[leaf]) for world, known in zip(worlds, paths, strict=True)]
        return Expansion(*map(np.array, zip(*found, strict=True)))

    _, _, priors, values = map(np.array, zip(*(world.at(()) for world in worlds), strict=True))
    return priors, values, model
