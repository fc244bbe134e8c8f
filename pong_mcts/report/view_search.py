"""Searches for the game page: the recorded one, and that of an agent with a world model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pong_mcts.agents.expert import Expert
from pong_mcts.analysis.trees import searcher_of
from pong_mcts.errors import DataError
from pong_mcts.nets.frames import stacks_at
from pong_mcts.report.view_game import Game
from pong_mcts.report.view_opinion import Opinion, choose_steps, one_hot, pack_trees, tree_bytes
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import result_of
from pong_mcts.search.tree import Tree, root_action_values, root_visits
from pong_mcts.spec import NUM_ACTIONS

MAX_NODES = 150_000  # In the trees of the recorded search. They take a few seconds to search again.
_STEPS_AT_ONCE, _NODES_AT_ONCE = 128, 8_000


class RecordedSearch:
    """The search of the game's own player. Rows hold no priors or trees, so it is run again.

    Attributes:
        marks: The steps at which another action was played, and at which it overruled the prior.
        notes: Why the page lacks the search, or a part of it.
    """

    def __init__(self, game: Game) -> None:
        self._game = game
        self._opinion: Opinion | None = None
        self._searcher: Expert | None = None
        self.marks: dict[str, list[int]] = {}
        self.notes: list[str] = []
        rows, log = game.rows, game.log
        if "visit_counts" not in rows or not rows["visit_counts"].any():
            self.notes.append(_why_no_search(game))
            return

        lines = [line.tolist() for line in rows["search_path"]]
        choices = np.array([line[0] if line else -1 for line in lines])
        columns = {"visits": rows["visit_counts"]}
        self._opinion = Opinion("", one_hot(choices), columns, rows["root_value"], lines=lines)
        self.marks["strayed"] = np.flatnonzero(choices != game.actions).tolist()
        try:
            assert log is not None
            self._searcher = searcher_of(game.source, log)
        except DataError:
            cause = "were not kept"
            if log is not None and log.created_at_steps is not None:
                cause = "changed as it learned"
            self.notes.append(
                f"The recorded search has no priors or trees: the weights that played it {cause}. "
                "To see an agent's search of these steps, use --agent."
            )
            return
        priors = _priors(self._searcher, game)
        self._opinion.columns = {"prior": priors} | columns
        self._opinion.notes.append(_description(self._searcher))
        self.marks["overruled"] = np.flatnonzero(priors.argmax(1) != choices).tolist()

    def contents(self) -> dict[str, Any] | None:
        return self._opinion.contents() if self._opinion else None

    def contents_with_trees(self, first: np.ndarray, room: int) -> dict[str, Any] | None:
        """With the trees that fit into `room` bytes, those of the steps `first` before others."""
        opinion, searcher, game = self._opinion, self._searcher, self._game
        if opinion is None or searcher is None:
            return self.contents()
        simulations = searcher.settings.simulations
        room -= len("null,") * game.steps  # The Q-values of steps without a tree.
        count = max(0, min(MAX_NODES // (simulations + 1), room // tree_bytes(simulations)))
        marked = [np.array(self.marks[name], int) for name in ("overruled", "strayed")]
        steps = choose_steps([first, *marked], game.steps, count)
        trees: dict[int, str] = {}
        if count:
            opinion.columns["q"] = np.full((game.steps, NUM_ACTIONS), np.nan)
        for batch, tree, _ in _searches(searcher, game, steps):
            trees.update(zip(batch.tolist(), pack_trees(tree), strict=True))
            opinion.columns["q"][batch] = _root_q_values(tree)
        return opinion.contents() | {"trees": trees}


def search_opinion(name: str, agent: Expert, game: Game) -> Opinion:
    """The agent's search from every step of the game."""
    priors, visits, q = np.empty((3, game.steps, NUM_ACTIONS))
    best, values = np.empty(priors.shape, bool), np.empty(game.steps)
    lines: list[list[int]] = []
    trees: list[str] = []
    with progress_bar("Searching", game.steps, "step") as bar:
        for batch, tree, actions in _searches(agent, game, np.arange(game.steps)):
            found = result_of(tree, actions)
            priors[batch], q[batch] = tree.priors[:, 0], _root_q_values(tree)
            visits[batch], values[batch] = found.visit_counts, found.root_values
            best[batch] = one_hot(actions)
            lines += found.lines
            trees += pack_trees(tree)
            bar.update(len(batch))
    if not agent.settings.simulations:
        note = "With no simulations, it plays the action with the highest prior."
        return Opinion(name, best, {"prior": priors}, values, "Value", notes=[note])
    columns = {"prior": priors, "visits": visits, "q": q}
    return Opinion(
        name, best, columns, values, lines=lines, trees=trees, notes=[_description(agent)]
    )


def _searches(
    agent: Expert, game: Game, steps: np.ndarray
) -> Iterator[tuple[np.ndarray, Tree, np.ndarray]]:
    """Batches of `steps`, each with its trees and the actions that they chose."""
    size = max(1, min(_STEPS_AT_ONCE, _NODES_AT_ONCE // (agent.settings.simulations + 1)))
    for first in range(0, len(steps), size):
        batch = steps[first : first + size]
        yield batch, *agent.grow(stacks_at(game.cropped, batch))


def _priors(agent: Expert, game: Game) -> np.ndarray:
    """`[T, A]`, from searches that stop at the root."""
    roots = _searches(agent.with_simulations(0), game, np.arange(game.steps))
    return np.concatenate([tree.priors[:, 0] for _, tree, _ in roots])


def _root_q_values(tree: Tree) -> np.ndarray:
    """`[B, A]`. An action that was never visited has no Q-value."""
    return np.where(root_visits(tree) > 0, root_action_values(tree), np.nan)


def _description(agent: Expert) -> str:
    size = f"with {agent.settings.simulations:,} simulations"
    if isinstance(agent.settings, GumbelSettings):
        return (
            f"Gumbel search {size}. Sequential halving decides the visit counts, so they say "
            "less about its preferences than the Q-values do."
        )
    return f"pUCT search {size}. It chooses the most visited action."


def _why_no_search(game: Game) -> str:
    if game.log is None:
        return "This data was imported, and has no search results."
    if game.log.search is None or not game.log.search.simulations:
        return "This game had no search: its player chose each action directly."
    return "This config leaves out the search. The configs default and light have it."
