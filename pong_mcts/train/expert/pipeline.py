"""`train expert`: the world model's losses and its two stages, and all four stages in order."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from pong_mcts.nets.checkpoint import save_model, weights_of
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.optimiser import has_fast_bfloat16
from pong_mcts.nets.world_model import Latent, WorldModel, WorldModelConfig
from pong_mcts.ops.losses import Term
from pong_mcts.runtime.processes import Remote
from pong_mcts.runtime.ranks import ALONE
from pong_mcts.runtime.torch_state import at_most_threads, seeded
from pong_mcts.spec import FRAME_STACK, MAX_SEED, MODEL_FILE
from pong_mcts.train.expert.play import DaggerActor, ReplayBuffer, SelfPlayer, Unrolls
from pong_mcts.train.expert.teacher import DISCOUNT, FEATURES, Teacher, TeacherDrills, TeacherGames
from pong_mcts.train.loop import train
from pong_mcts.train.method import Method, Training, Update
from pong_mcts.train.methods.muzero import UNROLL, unroll
from pong_mcts.train.settings import (
    BatchSteps,
    Decay,
    NewtonSchulzSteps,
    Rate,
    Settings,
    SparseEncoder,
    Updates,
)
from pong_mcts.train.stage import Stage

UPDATES = 14_000
TEACHER_STEPS = 6_000_000
REPLAY_FRAGMENTS = 120  # 246,000 frames, 1.7 GB
WEIGHTS = {"policy": 1.0, "value": 4.0, "prefix": 1.0, "consistency": 0.5, "positions": 2.0}


class ExpertSettings(Settings):
    """The expert's settings. Six sevenths of the updates distil the teacher; self-play follows."""

    steps: Updates = Field(
        UPDATES, description="The number of updates, or of game steps with no teacher."
    )
    teacher_steps: int | None = Field(
        None,
        ge=1,
        description="The teacher's game steps. By default 6M, scaled in proportion to --steps.",
    )
    batch: BatchSteps = Field(256, ge=2, le=65_536)
    learning_rate: Rate = Field(
        3e-3, description="The peak learning rate in distillation. Self-play uses a tenth of it."
    )
    weight_decay: Decay = 0.03
    newton_schulz_steps: NewtonSchulzSteps = 5
    sparse_encoder: SparseEncoder = False
    bfloat16: bool | None = Field(
        None, description="Train in bfloat16. By default, only on a CPU with instructions for it."
    )

    def for_device(self, device: torch.device) -> Self:
        """These settings, with those filled in that were left out."""
        teacher_steps = self.teacher_steps or TEACHER_STEPS * self.steps // UPDATES
        bfloat16 = has_fast_bfloat16(device) if self.bfloat16 is None else self.bfloat16
        return self.model_copy(update={"teacher_steps": teacher_steps, "bfloat16": bfloat16})


class WorldModelLearner(nn.Module):
    """A world model with the consistency predictor and an auxiliary head for positions."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self.model = model
        self.predictor = nn.Linear(model.config.width, model.config.width)
        self.position_head = nn.Linear(model.config.width, FEATURES)

    def errors(self, latent: Latent, batch: Unrolls, at: tuple[slice, ...]) -> dict[str, Tensor]:
        """The heads' errors `[n]`, against the `n` targets at the depths and rows `at`."""
        logits, values = self.model.predict(latent)
        policies, returns, features = (
            part[at].flatten(0, 1) for part in (batch.policies, batch.values, batch.features)
        )
        positions = self.position_head(latent.features)
        return {
            "policy": F.kl_div(logits.log_softmax(1), policies, reduction="none").sum(1),
            "value": (values - returns).square(),
            "positions": F.smooth_l1_loss(positions, features, beta=0.1, reduction="none").mean(1),
        }


class Distillation(Method):
    """The world model learns the teacher's outputs. One process plays while this one learns.

    Attributes:
        ACTOR: Plays the fragments and gives them their targets.
        REANALYSES: Whether it also renews the targets of an old fragment for each one it plays.
        teacher: The teacher's weights.
    """

    CONFIG = None
    ACTOR: ClassVar[type[DaggerActor]] = DaggerActor
    REANALYSES: ClassVar[bool] = False
    UPDATES_PER_FRAGMENT: ClassVar[int] = 12

    bfloat16: bool
    teacher: dict[str, Any] = Field(exclude=True, repr=False)

    def save_interval(self) -> int:
        return 200

    def batches(self, training: Training) -> Iterator[Unrolls]:
        model, first = training.network.model, training.step
        if first >= self.steps:
            return
        rng, replay = np.random.default_rng([self.seed, first]), ReplayBuffer(REPLAY_FRAGMENTS)
        with Remote(self.ACTOR, self.teacher, model.config, [self.seed, first, 1]) as actor:
            old: int | None = None
            actor.submit(weights_of(model), first / self.steps, None)
            for step in range(first, self.steps):
                if (step - first) % self.UPDATES_PER_FRAGMENT == 0:
                    fragment, renewed = actor.result()
                    if old is not None:
                        replay.replace(old, renewed)
                    replay.add(fragment)
                    old = int(rng.integers(len(replay.fragments))) if self.REANALYSES else None
                    stale = None if old is None else replay.fragments[old]
                    actor.submit(weights_of(model), step / self.steps, stale)
                yield Unrolls(
                    *(part.to(training.device) for part in replay.sample(self.batch, rng))
                )

    def updater(self, training: Training) -> Update:
        # Cached casts would go stale when the optimiser steps.
        cast = torch.autocast(training.device.type, torch.bfloat16, self.bfloat16, False)
        update: Update = cast(super().updater(training))
        return update

    def losses(self, network: WorldModelLearner, batch: Unrolls, step: int) -> dict[str, Term]:
        model = network.model
        root = model.represent(batch.courts[:, :FRAME_STACK])
        # Half of the batch is enough for the dynamics, which see each sample five times.
        half = slice(len(batch.courts) // 2)
        prefixes = batch.rewards[:UNROLL, half].cumsum(0).clamp(-1, 1)
        start = Latent(*(part[half] for part in root))
        features, prefix = unroll(model, start, batch.actions[:UNROLL, half], prefixes)

        at_root = network.errors(root, batch, np.s_[:1, :])
        later = start._replace(features=features[1:].flatten(0, 1))
        unrolled = network.errors(later, batch, np.s_[1:, half])
        # Search stops counting at a point, so a value has to assume that none was scored.
        unrolled["value"] = unrolled["value"] * (prefixes == 0).flatten()
        # The root weighs as much as all unrolled steps together.
        losses = {name: at_root[name].mean() + unrolled[name].mean() for name in at_root}

        depth = 1 + step % UNROLL  # Only one: encoding real frames is most of an update's work.
        with torch.no_grad():
            real = model.represent(batch.courts[half, depth : depth + FRAME_STACK])
        similarity = F.cosine_similarity(network.predictor(features[depth]), real.features)
        losses |= {"prefix": prefix.mean(), "consistency": 1 - similarity.mean()}
        return {name: Term(losses[name], self.batch, weight) for name, weight in WEIGHTS.items()}


class SelfPlay(Distillation):
    """The model's own search plays, and makes half of each target."""

    ACTOR = SelfPlayer
    REANALYSES = True
    UPDATES_PER_FRAGMENT = 16


def train_expert(settings: ExpertSettings, run: Stage, device: torch.device) -> dict[str, Any]:
    """Train a teacher and then an expert. Games and the teacher stay on the CPU.

    Args:
        settings: As `for_device` gives them.
    """
    steps, teacher_steps, seed = settings.steps, settings.teacher_steps, settings.seed
    assert teacher_steps is not None
    next_seed = (seed + 1) % MAX_SEED  # For the second stage of each network.
    with seeded(seed):
        teacher = Teacher()
    with seeded(seed):
        config = WorldModelConfig(discount=DISCOUNT, sparse_encoder=settings.sparse_encoder)
        learner = WorldModelLearner(WorldModel(config)).to(device)

    def train_stage(name: str, method: Method, network: nn.Module) -> None:
        optimiser, where = method.optimiser(network), device_of(network)
        training = Training(network, optimiser, run.stage(name), ALONE, where)
        train(method, training, f"Expert, {name}", save=lambda folder: None)

    with at_most_threads(max(1, torch.get_num_threads() - 1)):  # The actor needs a core.
        in_games, in_drills = -(-teacher_steps // 3), -(-teacher_steps * 2 // 3)
        train_stage("teacher-games", TeacherGames(steps=in_games, seed=seed), teacher)
        train_stage("teacher-drills", TeacherDrills(steps=in_drills, seed=next_seed), teacher)

        shared = settings.model_dump(include={*Distillation.model_fields} - {"steps", "seed"})
        shared["teacher"], self_play = weights_of(teacher), -(-steps // 7)
        if steps > self_play:
            distillation = Distillation(steps=steps - self_play, seed=seed, **shared)
            train_stage("distillation", distillation, learner)
        shared["learning_rate"] /= 10
        train_stage("self-play", SelfPlay(steps=self_play, seed=next_seed, **shared), learner)
    save_model(run.folder / MODEL_FILE, learner.model)
    return {"steps": steps}
