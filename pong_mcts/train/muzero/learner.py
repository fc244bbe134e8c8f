"""MuZero's networks, and their losses over an unroll of the dynamics."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.nets.modules import send
from pong_mcts.nets.world_model import PREFIX_HORIZON, FoldedModel, WorldModel, can_fold
from pong_mcts.ops.losses import Term
from pong_mcts.train.muzero.segments import Segments
from pong_mcts.train.muzero.settings import MuZeroSettings
from pong_mcts.train.muzero.targets import Targets
from pong_mcts.train.optimiser import soft_update

UNROLL = PREFIX_HORIZON
_ROOT_WEIGHT = 2.0  # Of the root's losses, relative to each unrolled step's.
_HUBER_DELTA = 0.1  # Of the auxiliary loss: two pixels of a position.
_FORMAT_1 = {"average": "ema", "motion_head": "auxiliary_head"}


class MuZeroLearner(nn.Module):
    """`model`, which is trained, and an auxiliary head that only training uses.

    Attributes:
        ema: The exponential moving average of `model`'s weights. It acts, makes the targets and is
            saved, because one update's noise in a value is larger than most gaps between actions.
    """

    def __init__(self, model: WorldModel, settings: MuZeroSettings) -> None:
        super().__init__()
        self.model, self.ema = model, deepcopy(model).requires_grad_(False)
        self.auxiliary_head = nn.Linear(model.config.width, 8)
        self.settings = settings

    def load_state_dict(self, state_dict: Any, *args: Any, **options: Any) -> Any:
        parts = ((*key.partition("."), value) for key, value in state_dict.items())
        renamed = {_FORMAT_1.get(head, head) + dot + rest: v for head, dot, rest, v in parts}
        return super().load_state_dict(renamed, *args, **options)

    def update_ema(self) -> None:
        soft_update(self.ema, self.model, self.settings.ema_rate)

    def losses(
        self, segments: Segments, targets: Targets, rows: np.ndarray, steps: np.ndarray
    ) -> dict[str, Term]:
        """Unroll the model from the steps `rows`, `steps` `[n]`, along the actions played."""
        device, last = self.auxiliary_head.weight.device, segments.actions.shape[1]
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

        model = FoldedModel(self.model) if can_fold(self.model) else self.model
        latents = [model.represent(send(segments.stacks(rows, steps).numpy(), device))]
        memory, prefix_logits = model.blank_memory(latents[0]), []
        for action in actions:
            latents.append(model.dynamics(latents[-1], action))
            logits, memory = model.value_prefix(latents[-1], memory)
            prefix_logits.append(logits)
        features = torch.stack([latent.features for latent in latents])
        logits, values = model.predict(latents[0]._replace(features=features.flatten(0, 1)))

        visible, auxiliary = ~wanted.auxiliary.isnan(), wanted.auxiliary.nan_to_num()
        huber = F.smooth_l1_loss(
            self.auxiliary_head(features), auxiliary, beta=_HUBER_DELTA, reduction="none"
        )
        policy = F.cross_entropy(logits, wanted.policies.flatten(0, 1), reduction="none")
        prefix = F.cross_entropy(
            torch.cat(prefix_logits), prefixes.flatten().long() + 1, reduction="none"
        )
        weights = alive.float()
        weights[0] *= _ROOT_WEIGHT
        errors = {
            "policy": (policy, weights),
            "value": ((values - wanted.values.flatten()).square(), weights),
            "prefix": (prefix, real[1:] | (prefixes != 0)),
            "consistency": (_squared_error(features[1:], wanted.features[1:]), weights[1:]),
            "auxiliary": ((huber * visible).mean(2), weights),
        }
        return {
            name: _weighted(*error, getattr(self.settings, f"{name}_weight"))
            for name, error in errors.items()
        }


def _squared_error(predicted: Tensor, real: Tensor) -> Tensor:
    """A layer norm fixes the features' scale, so they cannot collapse towards zero."""
    return F.mse_loss(predicted, real, reduction="none").mean(2)


def _weighted(errors: Tensor, weights: Tensor, weight: float) -> Term:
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
