"""The tree's share of search time, and whole searches against LightZero's C++ tree.

    pip install --no-deps LightZero==0.2.0
    python scripts/bench/search.py

Both trees drive the bundled expert through the same callback, from the same roots, on one thread.
"""

import time
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from itertools import islice
from pathlib import Path
from statistics import median
from types import ModuleType

import numpy as np
import torch
import typer
from timing import race

from pong_mcts.agents.expert import SEARCH, ModelRollout
from pong_mcts.game.log import read_logs
from pong_mcts.game.replay import replay
from pong_mcts.nets.checkpoint import load_model
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.search.mcts import Expansion, search
from pong_mcts.spec import EXPERT_WEIGHTS, FRAME_STACK, NUM_ACTIONS, RELEASE_LOGS


def import_lightzero_tree() -> ModuleType:
    """The compiled module alone: its package imports all of DI-engine."""
    package = find_spec("lzero")
    if package is None or package.origin is None:
        raise SystemExit("LightZero is missing. Run `pip install --no-deps LightZero==0.2.0`.")
    folder = Path(package.origin).parent / "mcts/ctree/ctree_efficientzero"
    spec = PathFinder.find_spec("ez_tree", [str(folder)])
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Searches:
    """
    Attributes:
        tree_shares: For each search of ours, the share of time spent outside the network.
    """

    def __init__(self, games: int) -> None:
        model = load_model(EXPERT_WEIGHTS)
        assert isinstance(model, WorldModel)
        self._model, self._peer = model, import_lightzero_tree()
        frames = [frame for frame, _ in islice(replay(read_logs(RELEASE_LOGS)[0]), 20 * games)]
        self._courts = court(np.stack(frames)).unflatten(0, (games, -1))[:, -FRAME_STACK:]
        self.tree_shares: list[float] = []

    def _roots(self) -> tuple[torch.Tensor, np.ndarray, ModelRollout]:
        root = self._model.represent(self._courts)
        logits, values = self._model.predict(root)
        return logits, values.numpy(), ModelRollout(self._model, root, SEARCH.simulations)

    def ours(self) -> None:
        logits, values, rollout = self._roots()
        in_network = []

        def timed(parents: np.ndarray, actions: np.ndarray, leaf: int) -> Expansion:
            began = time.perf_counter()
            expansion = rollout(parents, actions, leaf)
            in_network.append(time.perf_counter() - began)
            return expansion

        began = time.perf_counter()
        search(logits.softmax(1).numpy(), values, timed, SEARCH)
        self.tree_shares.append(1 - sum(in_network) / (time.perf_counter() - began))

    def lightzero(self) -> None:
        logits, _, rollout = self._roots()
        peer, games, discount = self._peer, len(logits), self._model.config.discount
        players, resets = [-1] * games, [1] * games  # With resets, a value prefix is a reward.
        roots = peer.Roots(games, [list(range(NUM_ACTIONS))] * games)
        roots.prepare_no_noise([0.0] * games, logits.tolist(), players)
        bounds = peer.MinMaxStatsList(games)
        bounds.set_delta(SEARCH.min_value_range)
        for leaf in range(1, SEARCH.simulations + 1):
            paths = peer.ResultsWrapper(num=games)
            parents, _, actions, turns = peer.batch_traverse(
                roots, int(SEARCH.c_base), SEARCH.c_init, discount, bounds, paths, players
            )
            found = rollout(np.array(parents), np.array(actions), leaf)
            outputs = found.reward.tolist(), found.value.tolist(), np.log(found.prior).tolist()
            peer.batch_backpropagate(leaf, discount, *outputs, bounds, paths, resets, turns)
        assert all(sum(counts) == SEARCH.simulations for counts in roots.get_distributions())


@torch.inference_mode()
def main(games: int = 32, rounds: int = 100) -> None:
    torch.set_num_threads(1)
    searches = Searches(games)
    ours, peer = race({"ours": searches.ours, "peer": searches.lightzero}, rounds).values()
    print(f"{games} games, {SEARCH.simulations} simulations")
    print(f"tree bookkeeping: {median(searches.tree_shares):.1%} of a search")
    print(f"ours {ours * 1e3:.1f} ms, LightZero's tree {peer * 1e3:.1f} ms: {peer / ours:.2f}x")


if __name__ == "__main__":
    typer.run(main)
