"""A world model as the search's recurrent function: from a node and an action to the next node."""

import numpy as np
import torch
from torch import Tensor

from pong_mcts.nets.world_model import PREFIX_HORIZON, Latent, WorldModel
from pong_mcts.search.mcts import Expansion

# Below this probability that the rally is still on, dividing by it would only magnify noise.
MIN_ALIVE = 0.05


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


class ModelRollout:
    """The search's recurrent function. It keeps the state of every node, as `[N, B, ...]`."""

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
