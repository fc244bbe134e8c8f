"""Offline MuZero: every target comes from searching the data again (arXiv 2104.06294)."""

import math
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.agents.expert import Planner
from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.objects import object_positions
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.ops.losses import Term
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import MAX_SIMULATIONS
from pong_mcts.spec import COURT, FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.actor import Segments
from pong_mcts.train.muzero import MuZero, MuZeroLearner, Targets, reanalyse, sample_steps
from pong_mcts.train.settings import Discount, Updates

_STEPS_PER_UNROLL = 16  # Steps that a round reanalyses, for each unroll of one update.


class Reanalysed(NamedTuple):
    """A round's windows, with what search makes of them."""

    segments: Segments
    targets: Targets
    real: np.ndarray  # bool [B, T], false on padding


class OfflineMuZero(MuZero):
    """The MuZero learner, with a dataset in place of its own games.

    Nothing corrects an offline model about actions that the data lacks, and search is drawn to its
    errors there. So the prior learns the data's actions beside the search's, and `threshold` can
    keep search to the actions that the prior finds likely.
    """

    CONFIG = "mixed"
    COLUMNS = ("reward", "behaviour_logprob")
    ROUND = 25

    steps: Updates = 3_000
    simulations: int = Field(
        16, ge=1, le=MAX_SIMULATIONS, description="Simulations in each Reanalyse search."
    )
    discount: Discount = 0.98
    correction: float = Field(
        1.0, ge=0, le=1, description="1 gives Retrace(lambda) value targets, and 0 TD(lambda)."
    )
    cloning: float = Field(
        0.5, ge=0, le=1, description="The share of the data's action in a policy target."
    )
    threshold: float = Field(
        0.0,
        ge=0,
        le=1,
        description="As in BCQ, search rules out an action whose prior is below this share of the "
        "largest. Use it on data that seldom explores.",
    )
    window: int = Field(
        64,
        ge=4,
        le=256,
        description="Consecutive steps that are reanalysed together. Short windows make a round's "
        "samples less correlated, and long ones let value targets look further ahead.",
    )

    @property
    def _windows(self) -> int:
        """The number of windows in a round."""
        windows, rest = divmod(self.batch * _STEPS_PER_UNROLL, self.window)
        if rest:
            raise UsageError(
                f"A round of {_STEPS_PER_UNROLL} x batch = {self.batch * _STEPS_PER_UNROLL} steps "
                f"must be a multiple of window, which is {self.window}. Change either one."
            )
        return windows

    def loader(self) -> partial[Loader[Batch]]:
        windows = partial(make_unstacked_loader, window=self.window, stride=self.window // 4)
        # A pass's last few windows would get a whole round of updates.
        return partial(windows, batch_size=self._windows, drop_last=True)

    def network(self, own: nn.Module | None) -> MuZeroLearner:
        config = WorldModelConfig(
            width=128,
            discount=self.discount,
            search="gumbel",
            sparse_encoder=self.sparse_encoder,
            threshold=self.threshold,
        )
        return MuZeroLearner(WorldModel(config))

    def logits(self, player: WorldModel, batch: Batch) -> Tensor:
        logits, _ = player.predict(player.represent(court(batch.observations)))
        return logits.unflatten(0, batch.actions.shape)

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return batch  # Search runs on the CPU. `losses` moves only the steps that it samples.

    def prepare(self, network: MuZeroLearner, batch: Batch) -> Reanalysed:
        model = network.ema
        planner = Planner(model if model.write_patterns.is_cpu else deepcopy(model).cpu())
        segments, real = segments_of(batch, with_positions=self.auxiliary_weight > 0)
        search = GumbelSettings(self.simulations, min_value_range=0.2)
        targets = reanalyse(planner, segments, search, self.correction)
        played = F.one_hot(torch.from_numpy(segments.actions), NUM_ACTIONS).float()
        targets.policies[:, :-1].lerp_(played, self.cloning)
        return Reanalysed(segments, targets, real)

    def losses(self, network: MuZeroLearner, batch: Reanalysed, step: int) -> dict[str, Term]:
        segments, targets, real = batch
        count = math.ceil(len(real) * self.window / _STEPS_PER_UNROLL)
        places = sample_steps(targets, count, np.random.default_rng([self.seed, step]), real)
        return super().losses(network, (segments, targets, *places), step)


def make_unstacked_loader(source: Any, *, frame_stack: int, **options: Any) -> Loader[Batch]:
    """Windows of single frames. The earlier frames of a window's first stack are its burn-in.

    A round's stacks would take four times the memory, and loading them a fifth of its time.
    """
    return make_loader(source, frame_stack=1, burn_in=frame_stack - 1, **options)


def segments_of(batch: Batch, with_positions: bool = True) -> tuple[Segments, np.ndarray]:
    """Windows as segments without their burn-in, and the mask `[B, T]` of the real steps.

    Padding, and what follows a window, count as another game's start.
    """
    stacks, rewards, logprobs = batch.observations, batch.rewards, batch.labels.per_token_logprobs
    assert rewards is not None and logprobs is not None and batch.timesteps is not None
    if batch.points is None or not torch.equal(rewards, rewards.sign() * batch.points):
        raise DataError(
            "muzero predicts rewards of -1 or 1 at a point and 0 elsewhere, but this data's "
            "`reward` has others. Use the game's own rewards, or another method."
        )
    earlier, labelled = stacks.shape[2] - 1, batch.labels.assistant_mask.bool().numpy()
    frames = stacks[:, :, -1]
    if earlier:  # A subclass may load stacks.
        frames = torch.cat([stacks[:, 0, :-1], frames], dim=1)
    length = frames.shape[1] - (FRAME_STACK - 1)
    rows, burn_in = np.arange(len(batch))[:, None], labelled.argmax(1)[:, None]
    steps = rows, burn_in + np.arange(length)
    # A game's first frame stands in for those before it, and a window's last for the next.
    offsets = np.arange(1 - FRAME_STACK, length + 1).clip(max=length - 1)
    shown = (earlier + burn_in + offsets).clip(0)
    positions = np.full((*frames.shape[:2], 4), np.nan, np.float32)
    if with_positions:
        positions = np.stack([*map(object_positions, frames.numpy())])
    segments = Segments(
        courts=np.ascontiguousarray(frames.numpy()[COURT])[rows, shown],
        timesteps=np.pad(batch.timesteps.numpy()[steps], ((0, 0), (0, 1))),
        positions=positions[rows, shown[:, 2:]],
        actions=batch.actions.numpy()[steps],
        behaviour_probs=logprobs.exp().numpy()[steps],
        rewards=rewards.numpy()[steps],
    )
    return segments, labelled[steps]
