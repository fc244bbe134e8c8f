"""MuZero with Reanalyse (Schrittwieser et al., arXiv 2104.06294), and its offline form.

Every target comes from searching the steps again with the current weights.
"""

import math
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, NamedTuple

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
from pong_mcts.nets.modules import send
from pong_mcts.nets.optimiser import soft_update
from pong_mcts.nets.world_model import (
    PREFIX_HORIZON,
    FoldedModel,
    Latent,
    WorldModel,
    WorldModelConfig,
    can_fold,
)
from pong_mcts.ops.losses import Term
from pong_mcts.ops.returns import retrace
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.search.mcts import MAX_SIMULATIONS, GumbelSettings, Tree
from pong_mcts.spec import COURT, NUM_ACTIONS
from pong_mcts.train.actor import EARLIER, Segments
from pong_mcts.train.method import Method
from pong_mcts.train.settings import BatchSteps, Decay, Discount, Rate, Updates

UNROLL = PREFIX_HORIZON
_ROOT_WEIGHT = 2.0  # Of the root's losses, relative to each unrolled step's.
_HUBER_DELTA = 0.1  # Of the auxiliary loss: two pixels of a position.
LAMBDA = 0.9  # Of Retrace(lambda) and TD(lambda).
# The prior's exponent in the improved policy. Below 1, the policy averages the results of
# recent searches instead of becoming deterministic.
PRIOR_EXPONENT = 0.8
_STEPS_PER_UNROLL = 16  # Steps that an offline round reanalyses, for each unroll of one update.
_ENCODED_AT_ONCE, _SEARCHED_AT_ONCE = 256, 128
# Pixels in one unit of a position's target and of a speed's; and the middle of a frame.
_POSITION, _SPEED, _MIDDLE = 20.0, 5.0, 50.0
_TOO_FAST = 20  # Pixels in a step. Nothing moves so far: the ball was served again.


class Targets(NamedTuple):
    """`[B, T + 1, ...]`, for each observation of some `Segments`."""

    features: Tensor  # [width]: the readout of the real frames
    policies: Tensor  # [A]
    values: Tensor
    auxiliary: Tensor  # [8]: positions and speeds, NaN where they do not show
    priorities: Tensor  # max Q - min Q


def improved_policy(tree: Tree, search: GumbelSettings) -> tuple[np.ndarray, np.ndarray]:
    """`[B, A]` each: the policy that the search finds at the roots, and their action values."""
    action_values, sigma_q = search.completed(tree)
    weights = np.maximum(tree.priors[:, 0], 1e-12) ** PRIOR_EXPONENT * np.exp(sigma_q)
    return weights / weights.sum(1, keepdims=True), action_values


@torch.no_grad()
def reanalyse(
    planner: Planner, segments: Segments, search: GumbelSettings, correction: float = 1
) -> Targets:
    """Search from every observation with the planner's weights.

    Args:
        correction: 1 gives Retrace(lambda) value targets for the search's policy, and 0 gives
            TD(lambda) targets for the policy that played.
    """
    shape = segments.timesteps.shape
    rows, steps = np.indices(shape).reshape(2, -1)
    pieces = [
        planner.represent(segments.stacks(*(a[i : i + _ENCODED_AT_ONCE] for a in (rows, steps))))
        for i in range(0, len(rows), _ENCODED_AT_ONCE)
    ]
    roots = [torch.cat(parts) for parts in zip(*pieces, strict=True)]
    found = [
        improved_policy(planner.grow(Latent(*root), search)[0], search)
        for root in zip(*(part.split(_SEARCHED_AT_ONCE) for part in roots), strict=True)
    ]
    policies, action_values = (
        np.concatenate(parts).reshape(*shape, -1) for parts in zip(*found, strict=True)
    )
    values = _values(segments, policies, action_values, planner.model.config.discount, correction)
    auxiliary = auxiliary_targets(segments.positions, segments.timesteps)
    arrays = policies, values, auxiliary, np.ptp(action_values, axis=2)
    features = roots[1].unflatten(0, shape)
    return Targets(features, *(torch.from_numpy(array).float() for array in arrays))


def _values(
    segments: Segments,
    policies: np.ndarray,
    action_values: np.ndarray,
    discount: float,
    correction: float,
) -> np.ndarray:
    """A value stops at the next point. A game that was cut off bootstraps from its last step."""
    target_probs, taken = (
        np.take_along_axis(array[:, :-1], segments.actions[..., None], axis=2)[..., 0]
        for array in (policies, action_values)
    )
    rewards, values = segments.rewards, (policies * action_values).sum(2)
    known = (segments.timesteps[:, 1:] > 0) | (rewards != 0)
    ratios = correction * np.minimum(target_probs / segments.behaviour_probs, 1) + (1 - correction)
    if correction < 1:  # Retrace measures a return against its action's value, TD against V.
        taken = taken + (1 - correction) / ratios * (values[:, :-1] - taken)
    traces = LAMBDA * known * ratios
    returns = retrace(rewards.T, discount * (rewards.T == 0), values.T, taken.T, traces.T)
    return returns.T.clip(-1, 1)


def auxiliary_targets(positions: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
    """Scaled positions and speeds `[B, T, 8]`, from positions that start one step earlier."""
    speeds = np.diff(positions, axis=1)
    speeds[(np.abs(speeds) > _TOO_FAST) | (timesteps == 0)[..., None]] = np.nan
    return np.concatenate([(positions[:, 1:] - _MIDDLE) / _POSITION, speeds / _SPEED], axis=2)


def auxiliary_errors(predicted: Tensor, targets: Tensor) -> Tensor:
    """Huber's loss, averaged over the last axis. A target that is NaN adds nothing."""
    huber = F.smooth_l1_loss(predicted, targets.nan_to_num(), beta=_HUBER_DELTA, reduction="none")
    return (huber * ~targets.isnan()).mean(-1)


class MuZeroLearner(nn.Module):
    """`model`, which is trained, and an auxiliary head that only training uses.

    Attributes:
        ema: The exponential moving average of `model`'s weights. It acts, makes the targets and is
            saved, because one update's noise in a value is larger than most gaps between actions.
    """

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.model, self.ema = model, deepcopy(model).requires_grad_(False)
        self.auxiliary_head = nn.Linear(model.config.width, 8)

    def forward(self, stacks: Tensor) -> Tensor:
        """The logits `[B, A]` of the prior that search starts from."""
        return self.ema.predict(self.ema.represent(stacks))[0]


def unroll(
    model: WorldModel | FoldedModel, root: Latent, actions: Tensor, prefixes: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the dynamics to `root` along `actions` `[K, B]`.

    Returns:
        The features `[K + 1, B, width]` from the root on, and the cross-entropy `[K * B]` of each
        predicted value prefix against `prefixes` `[K, B]`, which are -1, 0 or 1.
    """
    features, logits = model.unroll(root, actions)
    return features, F.cross_entropy(logits, prefixes.flatten().long() + 1, reduction="none")


def _term(errors: Tensor, weights: Tensor, weight: float) -> Term:
    total = weights.sum()
    return Term((errors.flatten() * weights.flatten()).sum() / total.clamp(min=1), total, weight)


def sample_steps(
    targets: Targets, count: int, rng: np.random.Generator, real: np.ndarray | bool = True
) -> tuple[np.ndarray, ...]:
    """Prioritised sampling of `real` steps: half uniformly, half in proportion to max Q - min Q.

    In most of a rally no action matters. Priorities depend on the state alone, so they bias no
    target and need no importance weights.
    """
    priorities = targets.priorities[:, :-1].double().numpy()
    weights = ((priorities + priorities.mean(where=real) + 1e-9) * real).ravel()
    places = rng.choice(len(weights), count, p=weights / weights.sum())
    return np.unravel_index(places, priorities.shape)


class MuZero(Method):
    """MuZero's networks and losses. A subclass says where the segments of play come from."""

    TAKES_NETWORK = False

    batch: BatchSteps = 256
    learning_rate: Rate = 2.5e-3
    weight_decay: Decay = 0.03
    policy_weight: float = Field(1.0, ge=0, description="The weight of the policy loss.")
    value_weight: float = Field(10.0, ge=0, description="The weight of the value loss.")
    prefix_weight: float = Field(2.0, ge=0, description="The weight of the value-prefix loss.")
    consistency_weight: float = Field(2.0, ge=0, description="The weight of the consistency loss.")
    auxiliary_weight: float = Field(
        3.0,
        ge=0,
        description="The weight of an auxiliary loss on the objects' positions and speeds.",
    )
    ema_rate: float = Field(
        0.03, gt=0, le=1, description="The rate of the weights' exponential moving average."
    )
    temperature: None = Field(None, description="It has none: it plays by search.")

    def player(self, network: MuZeroLearner) -> WorldModel:
        return network.ema

    def losses(self, network: MuZeroLearner, batch: Any, step: int) -> dict[str, Term]:
        """Unroll the model along the actions that were played.

        Args:
            batch: `Segments`, their `Targets`, and the rows `[n]` and steps `[n]` to start from.
        """
        segments, targets, rows, steps = batch
        device, last = network.auxiliary_head.weight.device, segments.actions.shape[1]
        reached = steps + np.arange(UNROLL + 1)[:, None]
        left = np.minimum(reached[:-1], last - 1)
        actions, rewards = (
            send(array[rows, left], device) for array in (segments.actions, segments.rewards)
        )
        at = rows, np.minimum(reached, last)
        wanted = Targets(*(send(part.numpy()[at], device) for part in targets))
        same_game = (reached <= last) & (
            segments.timesteps[at] == segments.timesteps[rows, steps] + reached - steps
        )
        real = send(same_game, device)
        prefixes = (rewards * real[:-1]).cumsum(0).clamp(-1, 1)
        # Search stops at a point, so only the prefix has to be right after one.
        alive = real & F.pad(prefixes == 0, (0, 0, 1, 0), value=True)

        model = FoldedModel(network.model) if can_fold(network.model) else network.model
        root = model.represent(send(segments.stacks(rows, steps).numpy(), device))
        features, prefix = unroll(model, root, actions, prefixes)
        logits, values = model.predict(root._replace(features=features.flatten(0, 1)))

        auxiliary = auxiliary_errors(network.auxiliary_head(features), wanted.auxiliary)
        policy = F.cross_entropy(logits, wanted.policies.flatten(0, 1), reduction="none")
        weights = alive.float()
        weights[0] *= _ROOT_WEIGHT
        # A layer norm fixes the features' scale, so they cannot collapse towards zero.
        consistency = F.mse_loss(features[1:], wanted.features[1:], reduction="none").mean(2)
        value = (values - wanted.values.flatten()).square()
        return {
            "policy": _term(policy, weights, self.policy_weight),
            "value": _term(value, weights, self.value_weight),
            "prefix": _term(prefix, real[1:] | (prefixes != 0), self.prefix_weight),
            "consistency": _term(consistency, weights[1:], self.consistency_weight),
            "auxiliary": _term(auxiliary, weights, self.auxiliary_weight),
        }

    def after_update(self, network: MuZeroLearner) -> None:
        soft_update(network.ema, network.model, self.ema_rate)


class Reanalysed(NamedTuple):
    """A round's windows, with what search makes of them."""

    segments: Segments
    targets: Targets
    real: np.ndarray  # bool [B, T], false on padding


class OfflineMuZero(MuZero):
    """The MuZero learner, with a dataset in place of its own games.

    Nothing corrects an offline model about actions that the data lacks, and search is drawn to its
    errors there. So the prior partly clones the data, and `threshold` keeps search to the actions
    that the prior finds likely. The defaults follow the data. If its player explores, search is
    free. If its player hardly loses a point, the prior only clones, and search stays close to it.
    """

    CONFIG = "mixed"
    COLUMNS = ("reward", "behaviour_logprob")
    ROUND = 25
    EXPLORING_DEFAULTS: ClassVar = {"window": 64, "threshold": 0.0, "correction": 1.0}
    EXPERT_DEFAULTS: ClassVar = {
        "window": 4,
        "cloning": 1.0,
        "threshold": 0.8,
        "simulations": 8,
        "policy_weight": 10.0,
        "value_weight": 3.0,
        "learning_rate": 4e-3,
        "weight_decay": 0.1,
    }

    steps: Updates = 3_000
    simulations: int = Field(
        16, ge=1, le=MAX_SIMULATIONS, description="Simulations in each Reanalyse search."
    )
    discount: Discount = 0.98
    correction: float = Field(
        0.5, ge=0, le=1, description="1 gives Retrace(lambda) value targets, and 0 TD(lambda)."
    )
    cloning: float = Field(
        0.5, ge=0, le=1, description="The share of the data's action in a policy target."
    )
    threshold: float = Field(
        0.1,
        ge=0,
        le=1,
        description="As in BCQ, search rules out an action whose prior is below this share of the "
        "largest.",
    )
    window: int = Field(
        16,
        ge=4,
        le=256,
        description="Consecutive steps that are reanalysed together. Short windows make a round's "
        "samples less correlated, and long ones let value targets look further ahead.",
    )

    def loader(self) -> partial[Loader[Batch]]:
        size, rest = divmod(self.batch * _STEPS_PER_UNROLL, self.window)
        if rest:
            raise UsageError(
                f"A round of {_STEPS_PER_UNROLL} x batch = {self.batch * _STEPS_PER_UNROLL} steps "
                f"must be a multiple of window, which is {self.window}. Change either one."
            )
        windows = partial(make_unstacked_loader, window=self.window, stride=self.window // 4)
        # A pass's last few windows would get a whole round of updates.
        return partial(windows, batch_size=size, drop_last=True)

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
        logits, _ = player.predict(player.represent(batch.observations))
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
    rewards, logprobs = batch.rewards, batch.labels.per_token_logprobs
    assert rewards is not None and logprobs is not None and batch.timesteps is not None
    if batch.points is None or not torch.equal(rewards, rewards.sign() * batch.points):
        raise DataError(
            "muzero predicts rewards of -1 or 1 at a point and 0 elsewhere, but this data's "
            "`reward` has others. Use the game's own rewards, or another method."
        )
    frames = batch.observations.numpy().squeeze(2)
    labelled = batch.labels.assistant_mask.bool().numpy()
    rows = np.arange(len(batch))[:, None]
    steps = labelled.argmax(1)[:, None] + np.arange(frames.shape[1] - EARLIER)
    # A segment's frames are one long stack at its last step, whose frame stands in for the next.
    last = steps[:, -1]
    shown = np.column_stack([stack_rows(last, last, frames.shape[1]), last])
    positions = np.full((*frames.shape[:2], 4), np.nan, np.float32)
    if with_positions:
        positions = np.stack([*map(object_positions, frames)])
    segments = Segments(
        courts=np.ascontiguousarray(frames[COURT][rows, shown]),
        timesteps=np.pad(batch.timesteps.numpy()[rows, steps], ((0, 0), (0, 1))),
        positions=positions[rows, shown[:, EARLIER - 1 :]],
        actions=batch.actions.numpy()[rows, steps],
        behaviour_probs=logprobs.exp().numpy()[rows, steps],
        rewards=rewards.numpy()[rows, steps],
    )
    return segments, labelled[rows, steps]
