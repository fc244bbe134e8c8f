"""The searching agent: pUCT or Gumbel search in a world model's latent space."""

from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.compiled_rollout import CompiledRollout, Weights
from pong_mcts.agents.model_rollout import ModelRollout, to_numpy
from pong_mcts.game.play import Agent, Decision
from pong_mcts.nets.fast_paths import contents, is_eager_on_cpu
from pong_mcts.nets.frames import court
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.world_model import FoldedModel, Latent, WorldModel, can_fold
from pong_mcts.runtime.threads import threads_for
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import (
    SearchResult,
    SearchSettings,
    pruned,
    result_of,
    with_pruned_priors,
)
from pong_mcts.search.tree import Tree, root_action_values, root_visits
from pong_mcts.spec import NUM_ACTIONS

SEARCH = SearchSettings(simulations=50, min_value_range=0.03)
# By the name in a network's config.
SEARCHES = {"puct": SEARCH, "gumbel": GumbelSettings(simulations=16, min_value_range=0.15)}


def _can_compile(model: WorldModel) -> bool:
    weight = model.write_patterns
    return is_eager_on_cpu(weight) and weight.dtype == torch.float32 and can_fold(model)


class Planner:
    """Searches in a model whose weights stay as they are. Make another after they change.

    Args:
        fast: Use the folded model and the compiled recurrent function, where they apply.
    """

    @torch.no_grad()
    def __init__(self, model: WorldModel, fast: bool = True) -> None:
        self.model: WorldModel | FoldedModel = model
        self._device = device_of(model)
        self._rollout: partial[Any] = partial(ModelRollout, model)
        if fast and _can_compile(model):
            self.model = FoldedModel(model)
            self._rollout = partial(CompiledRollout, Weights.of(self.model))

    @torch.no_grad()
    def represent(self, courts: Tensor) -> Latent:
        return self.model.represent(courts.to(self._device))

    @torch.no_grad()
    def grow(self, root: Latent, settings: SearchSettings) -> tuple[Tree, np.ndarray]:
        """The trees from `root`, which `represent` gave, and the action chosen in each."""
        logits, values = self.model.predict(root)
        priors, rollout = to_numpy(logits.softmax(1)), self._rollout(root, settings.simulations)
        if threshold := self.model.config.threshold:
            priors, rollout = pruned(priors, threshold), with_pruned_priors(rollout, threshold)
        return settings.grow(priors, to_numpy(values), rollout)


class Expert(Agent):
    """Plays the search's choice. With no simulations, it plays the prior's top action.

    Args:
        settings: If left out, those of the search that `model` was trained with.
    """

    name, storable, takes_cropped = "Expert", True, True
    search_settings: SearchSettings

    def __init__(
        self, model: WorldModel, settings: SearchSettings | None = None, sha256: str = ""
    ) -> None:
        self.model = self.network = self.world_model = model.eval()
        self.search_settings, self.sha256 = settings or SEARCHES[model.config.search], sha256
        self.settings = self.search_settings
        self._cached_planner: tuple[object, Any] = None, None

    def grow(self, courts: Tensor) -> tuple[Tree, np.ndarray]:
        """The trees from uint8 `[B, 4, 72, 96]`, and the action chosen in each."""
        with threads_for([self.model], len(courts)):
            planner = self._planner()
            return planner.grow(planner.represent(courts), self.search_settings)

    def _planner(self) -> Planner:
        model = self.model
        # The released pUCT games rest on the plain path's floating-point error.
        if model.config.search == "puct" or not _can_compile(model):
            return Planner(model, fast=False)
        if self._cached_planner[0] != (key := (model.config, contents(model.parameters()))):
            sparse = deepcopy(model)
            sparse.encoder.sparse = True
            self._cached_planner = key, Planner(sparse)
        return self._cached_planner[1]

    def with_simulations(self, simulations: int) -> "Expert":
        agent = copy(self)
        agent.search_settings = replace(self.search_settings, simulations=simulations)
        agent.settings = agent.search_settings
        return agent

    def think(self, courts: Tensor) -> SearchResult:
        """Search from uint8 `[B, 4, 72, 96]`."""
        return result_of(*self.grow(courts))

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        tree, actions = self.grow(court(stacks))
        return Decision(
            np.eye(NUM_ACTIONS)[actions],
            search=result_of(tree, actions),
            q_values=np.where(root_visits(tree) > 0, root_action_values(tree), np.nan),
            tree=tree,
        )
