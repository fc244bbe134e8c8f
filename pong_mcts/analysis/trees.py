"""`search_tree`: the full search tree of a row, recomputed by running the search again."""

from dataclasses import dataclass
from itertools import islice
from typing import overload

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.expert import Expert
from pong_mcts.agents.load import AnyPolicy, load_agent
from pong_mcts.dataset.bundled import bundled_players
from pong_mcts.dataset.logged_games import Integers, LoggedGames
from pong_mcts.dataset.manifest import weights_files
from pong_mcts.dataset.source import Source
from pong_mcts.dataset.write.encoder import Encoder
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.log import GameLog
from pong_mcts.game.replay import replay
from pong_mcts.nets.frames import stacks_at
from pong_mcts.nets.world_model import Latent, to_hidden_states
from pong_mcts.runtime.files import StrPath
from pong_mcts.search.tree import Tree, edges, root_visits
from pong_mcts.spec import COURT

MAX_NODES = 200_000  # In one call. Their hidden states take 1.8 GB.
_NODES_AT_ONCE = 8_000
_WAY_OUT = "`search_tree` can search from its rows with another `agent`, such as `expert`."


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
    source: StrPath | None,
    episode_id: int,
    step: int,
    simulations: int | None = None,
    *,
    agent: AnyPolicy | None = None,
) -> SearchTree: ...


@overload
def search_tree(
    source: StrPath | None,
    episode_id: Integers,
    step: Integers,
    simulations: int | None = None,
    *,
    agent: AnyPolicy | None = None,
) -> SearchTree | list[SearchTree]: ...


def search_tree(
    source: StrPath | None,
    episode_id: Integers,
    step: Integers,
    simulations: int | None = None,
    *,
    agent: AnyPolicy | None = None,
) -> SearchTree | list[SearchTree]:
    """Search from a row and return the tree. Lists of ids or steps give a list of trees.

    Each game is replayed once, up to its last requested step, so ask for many rows in one call.

    Args:
        source: A dataset folder, a Hub id, or `None` for the bundled release, which is not built.
        simulations: By default, as many as were recorded, which gives the row's `visit_counts`.
            With `agent`, the default is that agent's own number.
        agent: The agent that searches, such as `expert` or a run with a world model. By default it
            is the game's own player, which must have searched.
    """
    games = LoggedGames(source)
    rows, shape = games.rows(episode_id, step)
    if len(shape) > 1:
        raise UsageError("episode_id and step must be whole numbers, or flat lists of them.")
    places: dict[GameLog, list[int]] = {}
    for place, row in enumerate(rows):
        places.setdefault(row.log, []).append(place)
    if agent is None:
        searchers = {log: searcher_of(games.source, log, simulations) for log in places}
    else:
        searchers = dict.fromkeys(places, _load_searcher(agent, simulations))
    if sum(1 + searchers[row.log].settings.simulations for row in rows) > MAX_NODES:
        raise UsageError(f"These trees would have over {MAX_NODES:,} nodes. Ask for fewer at once.")

    trees: dict[int, SearchTree] = {}
    for log, searcher in searchers.items():
        steps = np.array([rows[place].step for place in places[log]])
        seen = islice(replay(log), steps.max() + 1)
        cropped = np.stack([frame[COURT].copy() for frame, _ in seen])
        size = max(1, _NODES_AT_ONCE // (1 + searcher.settings.simulations))
        for first in range(0, len(steps), size):
            batch = _trees(searcher, stacks_at(cropped, steps[first : first + size]))
            trees.update(zip(places[log][first : first + size], batch, strict=True))
    return [trees[place] for place in range(len(rows))] if shape else trees[0]


def _load_searcher(agent: AnyPolicy, simulations: int | None) -> Expert:
    searcher = load_agent(agent, simulations=simulations)
    if not isinstance(searcher, Expert):
        raise UsageError(
            f"The agent {agent!r:.80} has no world model of ours, so it has no search tree. Use "
            "`expert`, `self-taught`, `medium` or a run that trained a world model."
        )
    return searcher


def searcher_of(source: Source | None, log: GameLog, simulations: int | None = None) -> Expert:
    """The agent that played `log`, from the bundled weights or else the dataset's."""
    episode, weights = log.plan.episode_id, bundled_players().get(log.agent)
    if log.search is None or not (recorded := log.search.simulations):
        raise DataError(f"Game {episode} was played with no search, so it has no trees. {_WAY_OUT}")
    if weights is None and log.agent and source is not None:
        weights = source.path(weights_files(source.logs())[log.agent])
    if weights is None:
        cause = "changed as it learned" if log.created_at_steps is not None else "were not kept"
        raise DataError(
            f"Game {episode} has no trees: the weights that played it {cause}. {_WAY_OUT}"
        )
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
