"""The world model's losses over an unroll of its dynamics."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.nets.world_model import Latent, WorldModel
from pong_mcts.spec import FRAME_STACK
from pong_mcts.train.expert.play import UNROLL, Unrolls
from pong_mcts.train.expert.teacher import FEATURES

WEIGHTS = {"policy": 1.0, "value": 4.0, "prefix": 1.0, "consistency": 0.5, "positions": 2.0}


class WorldModelLearner(nn.Module):
    """A world model with the consistency predictor and an auxiliary head for positions."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.model = model
        self.predictor = nn.Linear(model.config.width, model.config.width)
        self.position_head = nn.Linear(model.config.width, FEATURES)

    def losses(self, batch: Unrolls, consistency_depth: int) -> dict[str, Tensor]:
        """Scalars, keyed as `WEIGHTS` is.

        Args:
            consistency_depth: The one step, from 1 to `UNROLL`, that gets the consistency loss.
                Encoding real frames is the most expensive part of an update.
        """
        model = self.model
        root = model.represent(batch.courts[:, :FRAME_STACK])
        at_root = self._errors(root, batch, 0)

        # Half of the batch is enough for the dynamics, which see each sample five times.
        half = len(batch.courts) // 2
        latent = Latent(*(part[:half] for part in root))
        memory = model.blank_memory(latent)
        prefixes = batch.rewards[:UNROLL, :half].cumsum(0).clamp(-1, 1)
        unrolled = []
        for depth, prefix in enumerate(prefixes, start=1):
            latent = model.dynamics(latent, batch.actions[depth - 1, :half])
            logits, memory = model.value_prefix(latent, memory)
            errors = self._errors(latent, batch, depth)
            # Search stops counting at a point, so a value has to assume that none was scored.
            errors["value"] = errors["value"] * (prefix == 0)
            errors["prefix"] = F.cross_entropy(logits, prefix.long() + 1)
            unrolled.append(errors)
            if depth == consistency_depth:
                with torch.no_grad():
                    real = model.represent(batch.courts[:half, depth : depth + FRAME_STACK])
                similarity = F.cosine_similarity(self.predictor(latent.features), real.features)

        # The root weighs as much as all unrolled steps together.
        losses = {name: torch.stack([e[name] for e in unrolled]).mean() for name in unrolled[0]}
        losses |= {name: losses[name] + errors.mean() for name, errors in at_root.items()}
        return losses | {"consistency": 1 - similarity.mean()}

    def _errors(self, latent: Latent, batch: Unrolls, depth: int) -> dict[str, Tensor]:
        """`[rows]` each, against the targets at `depth` of the batch's first rows."""
        logits, values = self.model.predict(latent)
        at = depth, slice(len(values))
        positions = self.position_head(latent.features), batch.features[at]
        return {
            "policy": F.kl_div(logits.log_softmax(1), batch.policies[at], reduction="none").sum(1),
            "value": (values - batch.values[at]).square(),
            "positions": F.smooth_l1_loss(*positions, beta=0.1, reduction="none").mean(1),
        }
