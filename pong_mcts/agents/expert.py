"""The searching agent: pUCT or Gumbel search in a world model's latent space."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pong_mcts.game.agent import Agent, Decision
from pong_mcts.kernels.compiled import LANES
from pong_mcts.kernels.dense import MIN_ALIVE, Weights, expand
from pong_mcts.kernels.fast_paths import contents, is_eager_on_cpu
from pong_mcts.nets.frames import PATTERNS, court
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.world_model import (
    PREFIX_HORIZON,
    FoldedModel,
    Latent,
    WorldModel,
    can_fold,
    to_hidden_states,
)
from pong_mcts.runtime.torch_state import threads_for
from pong_mcts.search.mcts import (
    Expansion,
    GumbelSettings,
    Model,
    SearchResult,
    SearchSettings,
    Tree,
    result_of,
    root_action_values,
)
from pong_mcts.spec import HIDDEN_SHAPE, NUM_ACTIONS

SEARCH = SearchSettings(simulations=50, min_value_range=0.03)
# By the name in a network's config.
SEARCHES = {"puct": SEARCH, "gumbel": GumbelSettings(simulations=16, min_value_range=0.15)}
_TREES_IN_CACHE = 8  # Trees whose hidden states fit in the processor's cache together.


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


class ModelRollout:
    """A model as the search's recurrent function. It keeps every node's state, `[N, B, ...]`."""

    def __init__(self, model: WorldModel, root: Latent, simulations: int) -> None:
        self._model = model
        self._rows = np.arange(len(root.cells))
        self._states = [
            part.new_empty(simulations + 1, *part.shape)
            for part in (*root, model.blank_memory(root))
        ]
        self._store(0, *root, model.blank_memory(root))
        self._depths = np.zeros((simulations + 1, len(self._rows)), np.int64)
        # The probabilities that the value prefix is -1, 0 and +1.
        self._prefixes = np.zeros((*self._depths.shape, 3), np.float32)
        self._prefixes[0, :, 1] = 1

    def _store(self, node: int, *parts: Tensor) -> None:
        for states, part in zip(self._states, parts, strict=True):
            states[node] = part

    def __call__(self, parents: np.ndarray, actions: np.ndarray, leaf: int) -> Expansion:
        model = self._model
        device = self._states[0].device
        flat = torch.from_numpy(parents * len(self._rows) + self._rows).to(device)
        cells, features, memory = (s.flatten(0, 1).index_select(0, flat) for s in self._states)
        latent = model.dynamics(Latent(cells, features), torch.from_numpy(actions).to(device))
        prefix_logits, memory = model.value_prefix(latent, memory)
        logits, values = model.predict(latent)

        # The step's own reward and its probability of ending the rally, given that it is still on.
        prefix, before = to_numpy(prefix_logits.softmax(1)), self._prefixes[parents, self._rows]
        alive = np.maximum(before[:, 1], MIN_ALIVE)
        gained = prefix - before
        reward = ((gained[:, 2] - gained[:, 0]) / alive).clip(-1, 1)
        discount = model.config.discount * np.minimum(prefix[:, 1] / alive, 1)

        # Training never runs the LSTM past the horizon, so search resets it there too.
        self._depths[leaf] = self._depths[parents, self._rows] + 1
        reset = self._depths[leaf] % PREFIX_HORIZON == 0
        memory.masked_fill_(torch.from_numpy(reset[:, None]).to(device), 0)
        prefix[reset] = 0, 1, 0
        self._prefixes[leaf] = prefix
        self._store(leaf, *latent, memory)
        return Expansion(reward, discount, to_numpy(logits.softmax(1)), to_numpy(values))

    def hidden_states(self, model: WorldModel, courts: Tensor) -> np.ndarray:
        """Every node's, `[B, N, 64, 6, 6]`, after a search in `model` from `courts`."""
        cells = self._states[0].permute(1, 0, 3, 2).contiguous()
        return to_numpy(cells).reshape(len(courts), -1, *HIDDEN_SHAPE)


class CompiledRollout:
    """`ModelRollout` for a `FoldedModel`, compiled."""

    def __init__(self, weights: Weights, root: Latent, simulations: int) -> None:
        nodes, (rows, width) = simulations + 1, root.features.shape
        memory = len(weights.gates) - 1 - width
        self._weights = weights
        self._cells = np.empty((nodes, rows, width), np.float32)
        self._features = np.empty((nodes, rows, width + memory), np.float32)  # Then the LSTM's.
        # The LSTM's cell, the probabilities that the value prefix is -1, 0 and +1, and the depth.
        self._rest = np.zeros((nodes, rows, memory + 4), np.float32)
        # The inputs of the dynamics' last layer, and a 1 for its bias, summed from the root down.
        self._sums = np.empty((nodes, rows, width + 1), np.float32)
        self._cells[0], self._rest[0, :, -3], self._sums[0] = root.cells.numpy(), 1, 0
        self._features[0] = np.pad(root.features.numpy(), ((0, 0), (0, memory)))

    def __call__(self, parents: np.ndarray, actions: np.ndarray, leaf: int) -> Expansion:
        states = self._cells, self._features, self._rest, self._sums
        return Expansion(*expand(self._weights, *states, parents, actions, leaf))

    @torch.no_grad()
    def hidden_states(self, model: WorldModel, courts: Tensor) -> np.ndarray:
        """A node's state is the root's plus each step's residual, so it is linear in the sums."""
        last: Any = model.transition_out[-1]
        weight = torch.cat([last.weight, last.bias[:, None]], 1).unflatten(0, (PATTERNS, -1))
        weight, patterns = weight.transpose(0, 1).flatten(0, 1), model.write_patterns.T
        states = weight.new_empty(len(courts), len(self._sums), *HIDDEN_SHAPE)
        roots = to_hidden_states(model.encoder(courts))[:, None]
        parts = states, roots, torch.from_numpy(self._sums).transpose(0, 1)
        for out, root, sums in zip(*(part.split(_TREES_IN_CACHE) for part in parts), strict=True):
            changes = F.linear(sums.flatten(0, 1), weight).view(-1, PATTERNS)
            torch.mm(changes, patterns, out=out.view(len(changes), -1))
            out += root
        return states.numpy()


@torch.no_grad()
def packed_weights(folded: FoldedModel) -> Weights:
    model, mlp = folded.model, folded.model.readout.mlp
    lstm, heads = model.prefix_lstm, (model.policy_head, model.value_head, model.prefix_head)
    reading = torch.cat([head.weight for head in heads[:2]])
    linear = [
        model.transition_in.parameters(),
        model.transition_out[1].parameters(),
        (folded.weight, folded.bias),
        mlp[3].parameters(),
        (torch.cat([lstm.weight_ih, lstm.weight_hh], 1), lstm.bias_ih + lstm.bias_hh),
        (torch.block_diag(reading, heads[2].weight), torch.cat([head.bias for head in heads])),
    ]
    transition, inner, into_readout, second, gates, outputs = (_packed(*layer) for layer in linear)
    norms = torch.stack([torch.stack([*mlp[i].parameters()]) for i in (1, 4)]).numpy()
    embedding = model.action_embedding.weight.detach().numpy().copy()
    dynamics = embedding, transition, inner, into_readout, second, norms
    return Weights(*dynamics, gates, outputs, model.config.discount, PREFIX_HORIZON)


def _packed(weight: Tensor, bias: Tensor) -> np.ndarray:
    return F.pad(torch.cat([weight.T, bias[None]]), (0, -len(bias) % LANES)).contiguous().numpy()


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
        self.network, self._device = model, device_of(model)
        self.new_rollout: partial[Any] = partial(ModelRollout, model)
        if fast and _can_compile(model):
            self.model = FoldedModel(model)
            self.new_rollout = partial(CompiledRollout, packed_weights(self.model))

    @torch.no_grad()
    def represent(self, courts: Tensor) -> Latent:
        return self.model.represent(courts.to(self._device))

    @torch.no_grad()
    def grow(
        self, root: Latent, settings: SearchSettings, rollout: Model | None = None
    ) -> tuple[Tree, np.ndarray]:
        """The trees from `root`, which `represent` gave, and the action chosen in each.

        Args:
            rollout: From `new_rollout`, for a caller who wants the nodes' states afterwards.
        """
        logits, values = self.model.predict(root)
        predict = rollout or self.new_rollout(root, settings.simulations)

        def step(parents: np.ndarray, actions: np.ndarray, leaf: int) -> Expansion:
            reward, discount, prior, value = predict(parents, actions, leaf)
            return Expansion(reward, discount, self._pruned(prior), value)

        return settings.grow(self._pruned(to_numpy(logits.softmax(1))), to_numpy(values), step)

    def _pruned(self, priors: np.ndarray) -> np.ndarray:
        """`priors` `[B, A]`, without the actions below the model's threshold."""
        if not (threshold := self.model.config.threshold):
            return priors
        kept = priors * (priors >= threshold * priors.max(1, keepdims=True))
        return kept / kept.sum(1, keepdims=True)


class Expert(Agent):
    """Plays the search's choice. With no simulations, it plays the prior's top action.

    Args:
        settings: If left out, those of the search that `model` was trained with.
        plain_puct: Run pUCT in torch's own operations. That is several times slower, but the
            released games and their `details` rest on its floating-point error.
    """

    name, storable, takes_cropped = "Expert", True, True
    world_model: WorldModel
    search_settings: SearchSettings

    def __init__(
        self, model: WorldModel, settings: SearchSettings | None = None, *, plain_puct: bool = False
    ) -> None:
        self.model = self.network = self.world_model = model.eval()
        self.search_settings = settings or SEARCHES[model.config.search]
        self._plain = plain_puct and model.config.search == "puct"
        self._cached_planner: tuple[object, Any] = None, None

    def grow(self, courts: Tensor) -> tuple[Tree, np.ndarray]:
        """The trees from uint8 `[B, 4, 72, 96]`, and the action chosen in each."""
        return self._search(courts)[:2]

    def _search(self, courts: Tensor) -> tuple[Tree, np.ndarray, Callable[[], np.ndarray]]:
        """As `grow`, and a function that gives the nodes' hidden states."""
        with threads_for([self.model], len(courts)):
            planner, settings = self._planner(), self.search_settings
            rollout = planner.new_rollout(root := planner.represent(courts), settings.simulations)
            hidden_states = partial(rollout.hidden_states, planner.network, courts)
            return *planner.grow(root, settings, rollout), hidden_states

    def _planner(self) -> Planner:
        model = self.model
        if self._plain or not _can_compile(model):
            return Planner(model, fast=False)
        if self._cached_planner[0] != (key := (model.config, contents(model.parameters()))):
            sparse = deepcopy(model)
            sparse.encoder.sparse = True
            self._cached_planner = key, Planner(sparse)
        return self._cached_planner[1]

    def with_simulations(self, simulations: int) -> "Expert":
        agent = copy(self)
        agent.search_settings = replace(self.search_settings, simulations=simulations)
        return agent

    def think(self, courts: Tensor) -> SearchResult:
        """Search from uint8 `[B, 4, 72, 96]`."""
        return result_of(*self.grow(courts))

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        tree, actions, hidden_states = self._search(court(stacks))
        search = result_of(tree, actions)
        return Decision(
            np.eye(NUM_ACTIONS)[actions],
            search=search,
            q_values=np.where(search.visit_counts > 0, root_action_values(tree), np.nan),
            tree=tree,
            hidden_states=hidden_states,
        )
