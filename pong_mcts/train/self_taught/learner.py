"""The self-taught agent's networks, and their losses over an unroll of the dynamics."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.nets.world_model import PREFIX_HORIZON, FoldedModel, WorldModel
from pong_mcts.ops.losses import Term
from pong_mcts.train.optimiser import follow
from pong_mcts.train.self_taught.buffer import Segments
from pong_mcts.train.self_taught.targets import Targets

UNROLL = PREFIX_HORIZON
WEIGHTS = {"policy": 1.0, "value": 10.0, "prefix": 2.0, "consistency": 2.0, "motion": 3.0}
_AVERAGING = 0.03  # The share of each update's weights in the average.
_ROOT = 2.0  # What the real step weighs against each imagined one.


class Learner(nn.Module):
    """`model`, which is trained, with a head that only training uses.

    Attributes:
        average: The mean of `model`'s recent weights. It acts, makes the targets and is saved: one
            update's noise in a value is larger than most gaps between actions.
    """

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.model, self.average = model, deepcopy(model).requires_grad_(False)
        self.motion_head = nn.Linear(model.config.width, 8)

    def update_average(self) -> None:
        follow(self.average, self.model, _AVERAGING)

    def losses(
        self, segments: Segments, targets: Targets, rows: np.ndarray, steps: np.ndarray
    ) -> dict[str, Term]:
        """From the places `rows`, `steps` `[n]`, along the actions that were played."""
        device, last = self.motion_head.weight.device, segments.actions.shape[1]
        reached = steps + np.arange(UNROLL + 1)[:, None]
        left = np.minimum(reached[:-1], last - 1)
        actions, rewards = (
            torch.from_numpy(array[rows, left]).to(device)
            for array in (segments.actions, segments.rewards)
        )
        at = rows, np.minimum(reached, last)
        wanted = Targets(*(torch.from_numpy(part.numpy()[at]).to(device) for part in targets))
        same_game = (reached <= last) & (
            segments.ages[at] == segments.ages[rows, steps] + reached - steps
        )
        real = torch.from_numpy(same_game).to(device)
        prefixes = (rewards * real[:-1]).cumsum(0).clamp(-1, 1)
        # Search stops at a point, so only the prefix has to be right after one.
        alive = real & F.pad(prefixes == 0, (0, 0, 1, 0), value=True)

        model = FoldedModel(self.model)
        latents = [model.represent(segments.stacks(rows, steps).to(device))]
        memory, prefix_logits = model.blank_memory(latents[0]), []
        for action in actions:
            latents.append(model.dynamics(latents[-1], action))
            logits, memory = model.value_prefix(latents[-1], memory)
            prefix_logits.append(logits)
        features = torch.stack([latent.features for latent in latents])
        logits, values = model.predict(latents[0]._replace(features=features.flatten(0, 1)))

        shown, motion = ~wanted.motion.isnan(), wanted.motion.nan_to_num()
        misses = F.smooth_l1_loss(self.motion_head(features), motion, beta=0.1, reduction="none")
        policy = F.cross_entropy(logits, wanted.policies.flatten(0, 1), reduction="none")
        prefix = F.cross_entropy(
            torch.cat(prefix_logits), prefixes.flatten().long() + 1, reduction="none"
        )
        weights = alive.float()
        weights[0] *= _ROOT
        errors = {
            "policy": (policy, weights),
            "value": ((values - wanted.values.flatten()).square(), weights),
            "prefix": (prefix, real[1:] | (prefixes != 0)),
            "consistency": (_unlikeness(features[1:], wanted.features[1:]), weights[1:]),
            "motion": ((misses * shown).mean(2), weights),
        }
        return {name: _weighted(*errors[name], weight) for name, weight in WEIGHTS.items()}


def _unlikeness(imagined: Tensor, real: Tensor) -> Tensor:
    """The squared error. A layer norm holds the features' scale, so they cannot just shrink."""
    return F.mse_loss(imagined, real, reduction="none").mean(2)


def _weighted(errors: Tensor, shares: Tensor, weight: float) -> Term:
    total = shares.sum()
    return Term((errors.flatten() * shares.flatten()).sum() / total.clamp(min=1), total, weight)


def draw_places(
    targets: Targets, count: int, rng: np.random.Generator, real: np.ndarray | bool = True
) -> tuple[np.ndarray, ...]:
    """Rows and steps to learn from, of the `real` ones: half evenly, and half by their stakes.

    Most of a rally is waiting. The stakes depend on the state alone, so they bias no target.
    """
    stakes = targets.stakes[:, :-1].double().numpy()
    shares = ((stakes + stakes.mean(where=real) + 1e-9) * real).ravel()
    places = rng.choice(len(shares), count, p=shares / shares.sum())
    return np.unravel_index(places, stakes.shape)
