"""`train expert`: the stages in order, each resumable."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.ranks import join_ranks
from pong_mcts.train.expert.learn import DISTILLATION, SELF_PLAY, learn
from pong_mcts.train.expert.losses import WorldModelLearner
from pong_mcts.train.expert.ppo import DISCOUNT, train_teacher
from pong_mcts.train.run import open_run, pick_device, sparing_threads
from pong_mcts.train.settings import BatchSteps, Decay, Rate, Settings, Updates

UPDATES = 14_000
TEACHER_STEPS = 6_000_000


class ExpertSettings(Settings):
    """The expert's settings. Six sevenths of the updates distil the teacher; self-play follows."""

    steps: Updates = Field(UPDATES, description="Updates; with no teacher, game steps.")
    teacher_steps: int | None = Field(
        None, ge=1, description="Game steps for the teacher. If left out, 6M, scaled with steps."
    )
    core: Literal["none"] = Field("none", description="Only none: this network is feed-forward.")
    batch: BatchSteps = Field(256, ge=2)
    learning_rate: Rate = Field(3e-3, description="Distillation's. Self-play takes a tenth.")
    weight_decay: Decay = 0.03


def train_expert(
    out: Path, settings: ExpertSettings, *, device: str = "cpu", resume: bool = False
) -> dict[str, Any]:
    """Train a teacher and then an expert. Games and the teacher stay on the CPU."""
    steps, seed, where = settings.steps, settings.seed, pick_device(device)
    teacher_steps = settings.teacher_steps or TEACHER_STEPS * steps // UPDATES
    if join_ranks(where).size > 1:
        raise UsageError("The expert trains in one process. Start it without `torchrun`.")
    recorded = {"method": "expert", **settings.record(), "teacher_steps": teacher_steps}

    with (
        open_run(out, recorded, resume, where, defaults=settings.defaults()) as results,
        sparing_threads(1),
    ):
        teacher = train_teacher(out, teacher_steps, seed)
        torch.manual_seed(seed)
        learner = WorldModelLearner(WorldModel(WorldModelConfig(discount=DISCOUNT))).to(where)
        self_play = -(-steps // 7)
        learn(learner, teacher, DISTILLATION, out, steps - self_play, seed, settings)
        learn(learner, teacher, SELF_PLAY, out, self_play, seed + 1, settings)
        save_model(out / MODEL_FILE, learner.model)
        results["steps"] = steps
    return results
