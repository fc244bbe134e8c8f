"""Controls for the experiment on hidden states: `pc` with another target in their place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.batching.batch import Batch
from pong_mcts.game.objects import object_positions
from pong_mcts.nets.frames import FrameEncoder, court
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.torch_state import seeded
from pong_mcts.spec import FRAME_STACK, HIDDEN_SHAPE
from pong_mcts.train.methods.muzero import auxiliary_errors, auxiliary_targets
from pong_mcts.train.methods.pc import ProcedureCloning, ProcedurePolicy

_ENCODER_SEEDS = 1000  # Added to a run's seed, so that the target is not the policy's own start.


@cache
def _untrained_encoder(seed: int, device: torch.device) -> FrameEncoder:
    with seeded(_ENCODER_SEEDS + seed):
        return FrameEncoder(FRAME_STACK).requires_grad_(False).to(device)


class RandomFeatures(ProcedureCloning):
    """The target is the map of an untrained encoder, which has the expert's architecture."""

    CROPPED = True

    def _relabelled(self, batch: Batch) -> Batch:
        cells = _untrained_encoder(self.seed, batch.observations.device)(court(batch.observations))
        return replace(batch, hidden_states=cells.mT.reshape(-1, 1, *HIDDEN_SHAPE))

    def calibrate(self, network: ProcedurePolicy, batches: Sequence[Any]) -> None:
        super().calibrate(network, [*map(self._relabelled, batches)])

    def prepare(self, network: ProcedurePolicy, batch: Batch) -> Batch:
        return self._relabelled(batch)


class ObjectPositions(ProcedureCloning):
    """The target is that of `muzero`'s auxiliary loss: the objects' positions and speeds.

    A linear head predicts them from the policy's MLP, since a cell of the map sees only a part of
    the court.
    """

    def network(self, own: nn.Module | None) -> Any:
        return nn.ModuleDict({"policy": super().network(own), "head": nn.Linear(self.width, 8)})

    def player(self, network: Any) -> ProcedurePolicy:
        return network.policy

    def calibrate(self, network: Any, batches: Sequence[Any]) -> None:
        """The targets have a fixed scale."""

    def to_device(self, batch: Batch, device: torch.device) -> tuple[Batch, Tensor]:
        assert batch.timesteps is not None
        last_two = batch.observations[:, 0, -2:].flatten(0, 1).numpy()
        positions = np.reshape(object_positions(last_two), (len(batch), 2, -1))
        targets = torch.from_numpy(auxiliary_targets(positions, batch.timesteps.numpy())[:, 0])
        cropped = replace(batch, observations=court(batch.observations).contiguous())
        return cropped.to(device), targets.to(device)

    def losses(self, network: Any, batch: Any, step: int) -> dict[str, Term]:
        steps, targets = batch
        thoughts = network.policy.think(steps.observations[:, 0])
        action = F.cross_entropy(thoughts.logits, self.targets(steps)[:, 0])
        errors = auxiliary_errors(network.head(network.policy.readout(thoughts.root)), targets)
        return {
            "action": Term(action, len(steps)),
            "positions": Term(errors.mean(), len(steps), self.latent_weight),
        }
