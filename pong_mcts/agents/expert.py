"""The searching agent: pUCT or Gumbel search in a world model's latent space."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pong_mcts.agents.imagination import Imagination
from pong_mcts.agents.quick_imagination import QuickImagination, Weights
from pong_mcts.game.play import Decision
from pong_mcts.nets.frames import court, skip_background, version_of
from pong_mcts.nets.world_model import FoldedModel, Latent, WorldModel
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import SearchResult, SearchSettings, result_of
from pong_mcts.search.tree import Tree
from pong_mcts.spec import NUM_ACTIONS

SEARCH = SearchSettings(simulations=50, min_value_range=0.03)
# By the name in a network's config.
SEARCHES = {"puct": SEARCH, "gumbel": GumbelSettings(simulations=16, min_value_range=0.15)}


class Planner:
    """Searches quickly in a model on the CPU. Make another after its weights change."""

    @torch.no_grad()
    def __init__(self, model: WorldModel) -> None:
        self.model = FoldedModel(model)
        self._weights = Weights.of(self.model)

    @torch.no_grad()
    def grow(self, root: Latent, settings: SearchSettings) -> tuple[Tree, np.ndarray]:
        """The trees from `root`, of `model.represent`, and the action chosen in each."""
        logits, values = self.model.predict(root)
        imagination = QuickImagination(self._weights, root, settings.simulations)
        return settings.grow(logits.softmax(1).numpy(), values.numpy(), imagination)


class Expert:
    """Plays the search's choice; with no simulations, the prior's favourite.

    Args:
        settings: If left out, those of the search that `model` was trained with.
    """

    def __init__(
        self, model: WorldModel, settings: SearchSettings = SEARCH, sha256: str = ""
    ) -> None:
        self.model, self.sha256 = model.eval(), sha256
        self.settings = SEARCHES[model.config.search] if settings is SEARCH else settings
        self._planner: tuple[object, Any] = None, None

    @torch.no_grad()
    def grow(self, courts: Tensor) -> tuple[Tree, np.ndarray]:
        """The trees from uint8 `[B, 4, 72, 96]`, and the action chosen in each."""
        model = self.model
        if model.config.search == "puct":  # Their games were released with this rounding.
            root = model.represent(courts)
            logits, values = model.predict(root)
            imagination = Imagination(model, root, self.settings.simulations)
            return self.settings.grow(logits.softmax(1).numpy(), values.numpy(), imagination)
        if self._planner[0] != (version := version_of(model.parameters())):
            self._planner = version, Planner(skip_background(deepcopy(model)))
        planner = self._planner[1]
        return planner.grow(planner.model.represent(courts), self.settings)

    def with_simulations(self, simulations: int) -> "Expert":
        return Expert(self.model, replace(self.settings, simulations=simulations), self.sha256)

    def think(self, courts: Tensor) -> SearchResult:
        """Search from uint8 `[B, 4, 72, 96]`."""
        return result_of(*self.grow(courts))

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        found = self.think(court(stacks))
        return Decision(np.eye(NUM_ACTIONS)[found.actions], search=found)
