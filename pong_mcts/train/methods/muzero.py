"""Offline MuZero: every target comes from searching the data again (arXiv 2104.06294)."""

from copy import deepcopy
from functools import partial, reduce

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from pong_mcts.agents.expert import Planner
from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.game.sighting import sight
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.ops.losses import Term
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import MAX_SIMULATIONS
from pong_mcts.spec import COURT
from pong_mcts.train.method import Method
from pong_mcts.train.self_taught.buffer import Segments
from pong_mcts.train.self_taught.learner import UNROLL, Learner
from pong_mcts.train.self_taught.targets import reanalyse
from pong_mcts.train.settings import Decay, Rate, Updates
from pong_mcts.train.value_method import Discount

_STARTS = 8  # The steps of a window that are learned from. Its others only give targets.


class OfflineMuZero(Method):
    """The self-taught agent's learner, with a dataset in place of its own games."""

    CONFIG = "mixed"
    COLUMNS = ("reward", "behaviour_logprob")
    TAKES_NETWORK = False

    steps: Updates = 1_500
    simulations: int = Field(16, ge=1, le=MAX_SIMULATIONS, description="Of each training search.")
    discount: Discount = 0.98
    temperature: None = Field(None, description="It has none: it plays by search.")
    learning_rate: Rate = 2.5e-3
    weight_decay: Decay = 0.03

    def loader(self) -> partial[Loader[Batch]]:
        size = self.windows_in_batch(_STARTS)
        return partial(make_loader, batch_size=size, window=_STARTS + UNROLL, stride=_STARTS)

    def network(self, own: nn.Module | None) -> Learner:
        return Learner(WorldModel(WorldModelConfig(128, discount=self.discount, search="gumbel")))

    def player(self, network: Learner) -> WorldModel:
        return network.average

    def logits(self, player: WorldModel, batch: Batch) -> Tensor:
        logits, _ = player.predict(player.represent(court(batch.observations)))
        return logits.unflatten(0, batch.actions.shape)

    def losses(self, network: Learner, batch: Batch, step: int) -> dict[str, Term]:
        batch, model = batch.to("cpu"), network.average
        planner = Planner(model if model.write_patterns.is_cpu else deepcopy(model).cpu())
        segments = segments_of(batch)
        search = GumbelSettings(self.simulations, min_value_range=0.2)
        # No window follows a game's last, so all of that one's steps are learned from.
        ends = [
            flag.any(1, True) for flag in (batch.terminated, batch.truncated) if flag is not None
        ]
        learned = reduce(torch.logical_or, ends, torch.arange(batch.mask.shape[1]) < _STARTS)
        starts = (batch.mask & learned).numpy().nonzero()
        return network.losses(segments, reanalyse(planner, segments, search), *starts)

    def after_update(self, network: Learner) -> None:
        network.update_average()


def segments_of(batch: Batch) -> Segments:
    """Windows as segments. Padding, and what follows a window, count as another game's start."""
    stacks, rewards, logprobs = batch.observations, batch.rewards, batch.labels.per_token_logprobs
    assert rewards is not None and logprobs is not None and batch.timesteps is not None
    frames = torch.cat([stacks[:, 0, :-1], stacks[:, :, -1], stacks[:, -1:, -1]], dim=1).numpy()
    return Segments(
        courts=np.ascontiguousarray(frames[COURT]),
        ages=np.pad(batch.timesteps.numpy(), ((0, 0), (0, 1))),
        sights=np.stack([sight(row[2:]) for row in frames]),
        actions=batch.actions.numpy(),
        chances=logprobs.exp().numpy(),
        rewards=rewards.numpy(),
    )
