"""What offline MuZero and the self-taught agent share: Reanalyse, and the losses of an unroll."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.agents.expert import Planner
from pong_mcts.nets.modules import send
from pong_mcts.nets.optimiser import soft_update
from pong_mcts.nets.world_model import PREFIX_HORIZON, FoldedModel, Latent, WorldModel, can_fold
from pong_mcts.ops.losses import Term
from pong_mcts.ops.returns import retrace
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import Tree
from pong_mcts.train.actor import Segments
from pong_mcts.train.method import Method
from pong_mcts.train.settings import BatchSteps, Decay, Rate

UNROLL = PREFIX_HORIZON
_ROOT_WEIGHT = 2.0  # Of the root's losses, relative to each unrolled step's.
_HUBER_DELTA = 0.1  # Of the auxiliary loss: two pixels of a position.
LAMBDA = 0.9  # Of Retrace(lambda) and TD(lambda).
# The prior's exponent in the improved policy. Below 1, the policy averages the results of
# recent searches instead of becoming deterministic.
PRIOR_EXPONENT = 0.8
_ENCODED_AT_ONCE, _SEARCHED_AT_ONCE = 256, 128
# Pixels in one unit of a position's target and of a speed's; and the middle of a frame.
_POSITION, _SPEED, _MIDDLE = 20.0, 5.0, 50.0
_TOO_FAST = 20  # Pixels in a step. Nothing moves so far: the ball was served again.


class Targets(NamedTuple):
    """`[B, T + 1, ...]`, for each observation of some `Segments`."""

    policies: Tensor  # [A]
    values: Tensor
    features: Tensor  # [width]: the readout of the real frames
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
    """Search from every observation with the current weights (arXiv 2104.06294).

    Args:
        correction: 1 gives Retrace(lambda) value targets for the search's policy, and 0 gives
            TD(lambda) targets for the policy that played.
    """
    model, shape = planner.model, segments.timesteps.shape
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
    arrays = {
        "policies": policies,
        "values": _values(segments, policies, action_values, model.config.discount, correction),
        "auxiliary": _auxiliary(segments),
        "priorities": np.ptp(action_values, axis=2),
    }
    tensors = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    return Targets(features=roots[1].unflatten(0, shape), **tensors)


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
    return retrace(rewards.T, discount * (rewards.T == 0), values.T, taken.T, traces.T).T.clip(
        -1, 1
    )


def _auxiliary(segments: Segments) -> np.ndarray:
    speeds = np.diff(segments.positions, axis=1)
    speeds[(np.abs(speeds) > _TOO_FAST) | (segments.timesteps == 0)[..., None]] = np.nan
    return np.concatenate(
        [(segments.positions[:, 1:] - _MIDDLE) / _POSITION, speeds / _SPEED], axis=2
    )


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


def unroll(
    model: WorldModel | FoldedModel, root: Latent, actions: Tensor, prefixes: Tensor
) -> tuple[Tensor, Tensor]:
    """Apply the dynamics to `root` along `actions` `[K, B]`.

    Returns:
        The features `[K + 1, B, width]` from the root on, and the cross-entropy `[K * B]` of each
        predicted value prefix against `prefixes` `[K, B]`, which are -1, 0 or 1.
    """
    latents, memory, prefix_logits = [root], model.blank_memory(root), []
    for action in actions:
        latents.append(model.dynamics(latents[-1], action))
        logits, memory = model.value_prefix(latents[-1], memory)
        prefix_logits.append(logits)
    classes = prefixes.flatten().long() + 1
    errors = F.cross_entropy(torch.cat(prefix_logits), classes, reduction="none")
    return torch.stack([latent.features for latent in latents]), errors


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

        visible, auxiliary = ~wanted.auxiliary.isnan(), wanted.auxiliary.nan_to_num()
        huber = F.smooth_l1_loss(
            network.auxiliary_head(features), auxiliary, beta=_HUBER_DELTA, reduction="none"
        )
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
            "auxiliary": _term((huber * visible).mean(2), weights, self.auxiliary_weight),
        }

    def after_update(self, network: MuZeroLearner) -> None:
        soft_update(network.ema, network.model, self.ema_rate)
