"""The columns that come from a player's network. No other part of writing needs torch."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from pong_mcts.errors import CheckpointError
from pong_mcts.game.log import GameLog
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, to_hidden_states
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.torch_state import threads_for
from pong_mcts.spec import FRAME_STACK


class Encoder:
    """The network in `weights`, which must be the one that played `logs`."""

    def __init__(self, weights: Path, logs: Sequence[GameLog]) -> None:
        checkpoint, digest = Checkpoint.read(weights), sha256_file(weights)
        if checkpoint.architecture != "world model" or any(log.agent != digest for log in logs):
            raise CheckpointError(
                f"{weights} is not the expert that played these games, so it cannot give their "
                f"hidden states. Give the weights whose SHA-256 is {logs[0].agent}."
            )
        self.model: WorldModel = checkpoint.model()

    def new_game(
        self, log: GameLog, columns: Collection[str]
    ) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
        """A function from each next stretch of a game's frames to its share of `columns`."""
        history = None

        @torch.inference_mode()
        def encode(frames: np.ndarray) -> dict[str, np.ndarray]:
            nonlocal history
            courts, found = court(frames), {}
            before = courts[:1].repeat(FRAME_STACK - 1, 1, 1) if history is None else history
            courts = torch.cat([before, courts])
            history = courts[1 - FRAME_STACK :]
            stacks = courts.unfold(0, FRAME_STACK, 1).permute(0, 3, 1, 2)
            if "hidden_state" in columns:
                with threads_for([self.model], len(stacks)):
                    found["hidden_state"] = to_hidden_states(self.model.encoder(stacks)).numpy()
            if "prior" in columns:
                found |= self._roots(log, stacks)
            return found

        return encode

    def _roots(self, log: GameLog, stacks: torch.Tensor) -> dict[str, np.ndarray]:
        from pong_mcts.agents.expert import Expert  # It imports Numba.
        from pong_mcts.search.tree import root_action_values

        assert log.search is not None
        agent = Expert(self.model).with_simulations(log.search.simulations)
        tree, _ = agent.grow(stacks)
        found = {"prior": tree.priors[:, 0], "action_values": root_action_values(tree)}
        return {name: values.astype(np.float32) for name, values in found.items()}
