"""The columns that come from a player's network. No other part of `dataset` needs torch."""

from collections.abc import Callable, Collection
from itertools import count
from pathlib import Path

import numpy as np
import torch

from pong_mcts.errors import CheckpointError
from pong_mcts.game.log import GameLog
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.world_model import WorldModel, to_hidden_states
from pong_mcts.ops.stacks import stacks_of
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.torch_state import threads_for
from pong_mcts.spec import COURT


class Encoder:
    """The world model in the file `weights`, whose SHA-256 must be `agent`, as the logs say."""

    def __init__(self, weights: Path, agent: str) -> None:
        checkpoint = Checkpoint.read(weights)
        model = checkpoint.model() if sha256_file(weights) == agent else None
        if not isinstance(model, WorldModel):
            raise CheckpointError(
                f"{weights} is not the expert that played these games, so it cannot give their "
                f"hidden states. Give the weights whose SHA-256 is {agent}."
            )
        self.model = model

    def new_game(
        self, log: GameLog, columns: Collection[str]
    ) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """A function from each next stretch of a game's frames to its share of `columns`."""
        arrived: list[np.ndarray] = []
        stacked = stacks_of(arrived.pop() for _ in count())

        @torch.inference_mode()
        def encode(frames: np.ndarray) -> dict[str, np.ndarray]:
            arrived.append(np.ascontiguousarray(frames[COURT]))
            stacks, found = torch.from_numpy(next(stacked)), {}
            if "hidden_state" in columns:
                with threads_for([self.model], len(stacks)):
                    found["hidden_state"] = to_hidden_states(self.model.encoder(stacks)).numpy()
            if "prior" in columns or "action_values" in columns:
                found |= self._roots(log, stacks)
            return found

        return encode

    def _roots(self, log: GameLog, stacks: torch.Tensor) -> dict[str, np.ndarray]:
        from pong_mcts.agents.expert import Expert  # It imports Numba.
        from pong_mcts.search.mcts import root_action_values

        assert log.search is not None
        agent = Expert(self.model).with_simulations(log.search.simulations)
        tree, _ = agent.grow(stacks)
        found = {"prior": tree.priors[:, 0], "action_values": root_action_values(tree)}
        return {name: values.astype(np.float32) for name, values in found.items()}
