"""Offline MuZero: every target comes from searching the data again (arXiv 2104.06294)."""

import math
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.agents.expert import Planner
from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.game.sighting import sight
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.ops.losses import Term
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import MAX_SIMULATIONS
from pong_mcts.spec import COURT, NUM_ACTIONS
from pong_mcts.train.method import Method
from pong_mcts.train.self_taught.buffer import Segments
from pong_mcts.train.self_taught.learner import Learner, draw_places
from pong_mcts.train.self_taught.targets import Targets, reanalyse
from pong_mcts.train.settings import BatchSteps, Decay, Rate, Updates
from pong_mcts.train.value_method import Discount

_WINDOW = 64
_PER_WINDOW = 4  # Of an update's unrolls.


class Reanalysed(NamedTuple):
    """A round's windows, with what search makes of them."""

    segments: Segments
    targets: Targets
    real: np.ndarray  # bool [B, T], false on padding


class OfflineMuZero(Method):
    """The self-taught agent's learner, with a dataset in place of its own games.

    Nothing corrects an offline model about actions that the data lacks, and search is drawn to its
    errors there. So the prior learns the data's actions beside the search's.
    """

    CONFIG = "mixed"
    COLUMNS = ("reward", "behaviour_logprob")
    TAKES_NETWORK = False
    ROUND = 25

    steps: Updates = 3_000
    batch: BatchSteps = 256
    simulations: int = Field(16, ge=1, le=MAX_SIMULATIONS, description="Of each training search.")
    discount: Discount = 0.98
    correction: float = Field(
        1.0, ge=0, le=1, description="The share of Retrace, beside TD(lambda), in a value target."
    )
    cloning: float = Field(
        0.5, ge=0, le=1, description="The share of the data's action in a policy target."
    )
    temperature: None = Field(None, description="It has none: it plays by search.")
    learning_rate: Rate = 2.5e-3
    weight_decay: Decay = 0.03

    @property
    def _windows(self) -> int:
        return self.windows_in_batch(_PER_WINDOW)

    def loader(self) -> partial[Loader[Batch]]:
        windows = partial(make_loader, window=_WINDOW, stride=_WINDOW // 4)
        # A pass's last few windows would get a whole round of updates.
        return partial(windows, batch_size=self._windows, drop_last=True)

    def network(self, own: nn.Module | None) -> Learner:
        return Learner(WorldModel(WorldModelConfig(128, discount=self.discount, search="gumbel")))

    def player(self, network: Learner) -> WorldModel:
        return network.average

    def logits(self, player: WorldModel, batch: Batch) -> Tensor:
        logits, _ = player.predict(player.represent(court(batch.observations)))
        return logits.unflatten(0, batch.actions.shape)

    def prepare(self, network: Learner, batch: Batch) -> Reanalysed:
        batch, model = batch.to("cpu"), network.average
        planner = Planner(model if model.write_patterns.is_cpu else deepcopy(model).cpu())
        segments, search = segments_of(batch), GumbelSettings(self.simulations, min_value_range=0.2)
        targets = reanalyse(planner, segments, search, self.correction)
        played = F.one_hot(batch.actions, NUM_ACTIONS).float()
        targets.policies[:, :-1].lerp_(played, self.cloning)
        return Reanalysed(segments, targets, batch.mask.numpy())

    def losses(self, network: Learner, batch: Reanalysed, step: int) -> dict[str, Term]:
        segments, targets, real = batch
        count = math.ceil(self.batch * len(real) / self._windows)  # A rank has only its share.
        places = draw_places(targets, count, np.random.default_rng([self.seed, step]), real)
        return network.losses(segments, targets, *places)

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
