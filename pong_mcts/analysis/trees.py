"""`search_tree`: the full search tree of a row, recomputed by running the search again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import overload

import numpy as np
import torch

from pong_mcts.agents.policy import AnyPolicy
from pong_mcts.dataset.game import Game
from pong_mcts.dataset.games import Integers, logged_games
from pong_mcts.errors import CheckpointError, DataError, UsageError
from pong_mcts.game.agent import Agent, Followed, RecordedGame, follow
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import Latent, WorldModel, to_hidden_states
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath
from pong_mcts.search.mcts import edges, root_visits

MAX_NODES = 200_000  # In one call. Their hidden states take 1.8 GB.
_STEPS_AT_ONCE, _NODES_AT_ONCE = 128, 8_000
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
    rows, shape = logged_games(source).rows(episode_id, step)
    if len(shape) > 1:
        raise UsageError("episode_id and step must be whole numbers, or flat lists of them.")
    steps: dict[Game, set[int]] = {}
    for row in rows:
        steps.setdefault(row.game, set()).add(row.step)
    if agent is None:
        searchers = {game: player_of(game, simulations) for game in steps}
    else:
        searchers = dict.fromkeys(steps, searcher := open_agent(agent, simulations=simulations))
        if searcher.world_model is None:
            raise UsageError(
                f"The agent {searcher.name!r:.80} has no world model of ours, so it has no search "
                "tree. Use `expert`, `self-taught`, `medium` or a run that trained a world model."
            )
    if sum(tree_size(searchers[row.game]) for row in rows) > MAX_NODES:
        raise UsageError(f"These trees would have over {MAX_NODES:,} nodes. Ask for fewer at once.")

    trees: dict[tuple[int, int], SearchTree] = {}
    for game, searcher in searchers.items():
        for found in searches(searcher, game, np.array(sorted(steps[game]))):
            places = [(game.id, step) for step in found.steps.tolist()]
            trees.update(zip(places, _trees(searcher.world_model, found), strict=True))
    wanted = [trees[row.game.id, row.step] for row in rows]
    return wanted if shape else wanted[0]


def player_of(game: Game, simulations: int | None = None) -> Agent:
    """The searching agent that played `game`; by default, with the simulations that it had."""
    if (log := game.log) is None or log.search is None or not log.search.simulations:
        raise DataError(f"Game {game.id} was played with no search, so it has no trees. {_WAY_OUT}")
    if game.weights is None:
        raise DataError(f"Game {game.id} has no trees: {why_no_weights(game)}. {_WAY_OUT}")
    agent = open_agent(game.weights)
    if agent.sha256 != log.agent:
        raise CheckpointError(
            f"{game.weights} is not the agent that played game {game.id}, whose SHA-256 is "
            f"{log.agent}. Build or copy the dataset again."
        )
    return agent.with_simulations(log.search.simulations if simulations is None else simulations)


def why_no_weights(game: Game) -> str:
    learned = game.log is not None and game.log.created_at_steps is not None
    return f"the weights that played it {'changed as it learned' if learned else 'were not kept'}"


def tree_size(agent: Agent) -> int:
    """The nodes in each of its trees, the root included."""
    return 1 + (agent.search_settings.simulations if agent.search_settings else 0)


def searches(
    agent: Agent, game: RecordedGame, steps: np.ndarray | None = None
) -> Iterator[Followed]:
    """`follow`, in batches whose trees take little memory."""
    return follow(
        agent, game, steps, max(1, min(_STEPS_AT_ONCE, _NODES_AT_ONCE // tree_size(agent)))
    )


@torch.no_grad()
def _trees(model: WorldModel | None, found: Followed) -> list[SearchTree]:
    """The batch's trees, with the hidden states that `model` gives their nodes."""
    tree = found.decision.tree
    assert model is not None and tree is not None
    (parents, actions), rows = edges(tree), torch.arange(len(found.steps))
    root = model.represent(court(found.stacks))
    states = [part.new_empty(parents.shape[1], *part.shape) for part in root]
    for node in range(parents.shape[1]):
        latent = root
        if node:
            before = Latent(*(part[parents[:, node], rows] for part in states))
            latent = model.dynamics(before, torch.from_numpy(actions[:, node]))
        states[0][node], states[1][node] = latent
    hidden = [to_hidden_states(cells).numpy() for cells in states[0].unbind(1)]
    columns = parents, actions, tree.visits, tree.value_sums / tree.visits, tree.rewards
    rest = tree.discounts, tree.priors, hidden, root_visits(tree)
    return [SearchTree(*row) for row in zip(*columns, *rest, strict=True)]
