"""`search_tree`: the full search tree of a row, recomputed by running the search again."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import overload

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.expert import Expert
from pong_mcts.dataset.bundled import bundled_games, bundled_players
from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.manifest import weights_files
from pong_mcts.dataset.source import Source, find_source
from pong_mcts.dataset.write.encoder import Encoder
from pong_mcts.errors import DataError, UsageError, check_count
from pong_mcts.game.log import GameLog
from pong_mcts.game.replay import replay
from pong_mcts.nets.frames import stacks_at
from pong_mcts.nets.world_model import Latent, to_hidden_states
from pong_mcts.runtime.files import StrPath
from pong_mcts.search.tree import Tree, edges, root_visits
from pong_mcts.spec import COURT

MAX_NODES = 200_000  # In one call. Their hidden states take 1.8 GB.
_NODES_AT_ONCE = 8_000


@dataclass(frozen=True, eq=False)
class SearchTree:
    """One search, with an entry for each of `N` nodes in the order of expansion: the root first.

    Attributes:
        parents, actions: int64 `[N]`, the edge into each node; -1 at the root.
        visits: int64 `[N]`, the node's own evaluation included.
        values: `[N]`, the mean of the node's own value and the returns backed up through it.
        rewards, discounts: `[N]`, predicted for that edge. An action's Q-value is
            `rewards + discounts * values`.
        priors: `[N, 6]` probabilities.
        hidden_states: float32 `[N, 64, 6, 6]`. The root's encodes the row's frames, and the
            dynamics network predicts the others.
        visit_counts: int64 `[6]`, of the root's actions.
    """

    parents: np.ndarray
    actions: np.ndarray
    visits: np.ndarray
    values: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    priors: np.ndarray
    hidden_states: np.ndarray
    visit_counts: np.ndarray


@overload
def search_tree(
    source: StrPath | None, episode_id: int, step: int, simulations: int | None = None
) -> SearchTree: ...


@overload
def search_tree(
    source: StrPath | None,
    episode_id: int | Sequence[int] | np.ndarray,
    step: int | Sequence[int] | np.ndarray,
    simulations: int | None = None,
) -> SearchTree | list[SearchTree]: ...


def search_tree(
    source: StrPath | None,
    episode_id: int | Sequence[int] | np.ndarray,
    step: int | Sequence[int] | np.ndarray,
    simulations: int | None = None,
) -> SearchTree | list[SearchTree]:
    """Search again from a row. With lists of ids or steps, a list of trees in their order.

    Each game is replayed once, as far as it is asked for, so ask for many rows in one call.

    Args:
        source: A dataset folder, a Hub id, or `None` for the bundled release, which is not built.
        simulations: If left out, as many as were recorded, which gives the row's `visit_counts`.
    """
    try:
        ids, steps = np.broadcast_arrays(episode_id, step)
    except ValueError:
        raise UsageError("episode_id and step must be numbers, or lists of one length.") from None
    if ids.ndim > 1 or (ids.size and {ids.dtype.kind, steps.dtype.kind} - {"i", "u"}):
        raise UsageError("episode_id and step must be whole numbers, or flat lists of them.")
    found = None if source is None else find_source(source)
    logs = bundled_games(list(CONFIGS)) if found is None else found.logs()
    games = {log.plan.episode_id: log for log in logs}
    jobs = []
    for episode in np.unique(ids).tolist():
        if episode not in games:
            cause = f"It has {len(games)} games" if games else "Imported data has no game logs"
            raise UsageError(f"This data has no logged game {episode}. {cause}.")
        rows = np.flatnonzero(ids == episode)
        for asked in (steps.flat[rows].min(), steps.flat[rows].max()):
            check_count(f"A step of game {episode}", int(asked), 0, len(games[episode]) - 1)
        jobs.append((games[episode], rows, searcher_of(found, games[episode], simulations)))
    if sum(len(rows) * (1 + agent.settings.simulations) for _, rows, agent in jobs) > MAX_NODES:
        raise UsageError(f"These trees would have over {MAX_NODES:,} nodes. Ask for fewer at once.")

    trees: dict[int, SearchTree] = {}
    for log, rows, agent in jobs:
        seen = islice(replay(log), int(steps.flat[rows].max()) + 1)
        cropped = np.stack([frame[COURT].copy() for frame, _ in seen])
        size = max(1, _NODES_AT_ONCE // (1 + agent.settings.simulations))
        for part in np.split(rows, range(size, len(rows), size)):
            stacks = stacks_at(cropped, steps.flat[part].astype(np.int64))
            trees.update(zip(part.tolist(), _trees(agent, stacks), strict=True))
    return [trees[row] for row in range(ids.size)] if ids.ndim else trees[0]


def searcher_of(source: Source | None, log: GameLog, simulations: int | None = None) -> Expert:
    """The agent that played `log`, from the bundled weights or else the dataset's."""
    episode, weights = log.plan.episode_id, bundled_players().get(log.agent)
    if log.search is None or not (recorded := log.search.simulations):
        raise DataError(f"Game {episode} was played with no search, so it has no trees.")
    if weights is None and log.agent and source is not None:
        weights = source.path(weights_files(source.logs())[log.agent])
    if weights is None:
        cause = "changed as it learned" if log.created_at_steps is not None else "were not kept"
        raise DataError(f"Game {episode} has no trees: the weights that played it {cause}.")
    agent = Expert(Encoder(weights, [log]).model)
    return agent.with_simulations(recorded if simulations is None else simulations)


@torch.no_grad()
def _trees(agent: Expert, stacks: Tensor) -> list[SearchTree]:
    tree: Tree = agent.grow(stacks)[0]
    (parents, actions), rows = edges(tree), torch.arange(len(stacks))
    root = agent.model.represent(stacks)
    states = [part.new_empty(parents.shape[1], *part.shape) for part in root]
    for node in range(parents.shape[1]):
        latent = root
        if node:
            before = Latent(*(part[parents[:, node], rows] for part in states))
            latent = agent.model.dynamics(before, torch.from_numpy(actions[:, node]))
        states[0][node], states[1][node] = latent
    hidden = [to_hidden_states(cells).numpy() for cells in states[0].unbind(1)]
    columns = parents, actions, tree.visits, tree.value_sums / tree.visits, tree.rewards
    rest = tree.discounts, tree.priors, hidden, root_visits(tree)
    return [SearchTree(*row) for row in zip(*columns, *rest, strict=True)]
