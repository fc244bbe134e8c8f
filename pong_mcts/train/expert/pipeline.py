"""`train expert`: the stages in order, each resumable."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from pong_mcts.errors import UsageError
from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.runtime.ranks import join_ranks
from pong_mcts.runtime.threads import at_most_threads
from pong_mcts.train.expert.learn import DISTILLATION, SELF_PLAY, learn
from pong_mcts.train.expert.losses import WorldModelLearner
from pong_mcts.train.expert.teacher import DISCOUNT, train_teacher
from pong_mcts.train.optimiser import has_fast_bfloat16
from pong_mcts.train.run import open_run, pick_device, recorded_run
from pong_mcts.train.settings import (
    BatchSteps,
    Decay,
    NewtonSchulzSteps,
    Rate,
    Settings,
    SparseEncoder,
    Updates,
)

UPDATES = 14_000
TEACHER_STEPS = 6_000_000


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
    core: Literal["none"] = Field("none", description="Only none: this network is feed-forward.")
    batch: BatchSteps = Field(256, ge=2)
    learning_rate: Rate = Field(
        3e-3, description="The peak learning rate in distillation. Self-play uses a tenth of it."
    )
    weight_decay: Decay = 0.03
    newton_schulz_steps: NewtonSchulzSteps = 5
    sparse_encoder: SparseEncoder = False
    bfloat16: bool | None = Field(
        None, description="Train in bfloat16. By default, only on a CPU with instructions for it."
    )


def train_expert(
    out: Path, settings: ExpertSettings, *, device: str = "cpu", resume: bool = False
) -> dict[str, Any]:
    """Train a teacher and then an expert. Games and the teacher stay on the CPU."""
    steps, seed, where = settings.steps, settings.seed, pick_device(device)
    teacher_steps = settings.teacher_steps or TEACHER_STEPS * steps // UPDATES
    if join_ranks(where).size > 1:
        raise UsageError("The expert trains in one process. Start it without `torchrun`.")
    stored = recorded_run(out).get("settings", {})
    bfloat16 = stored.get("bfloat16", has_fast_bfloat16(where))
    if settings.bfloat16 is None:
        settings = settings.model_copy(update={"bfloat16": bfloat16})
    recorded = {"method": "expert", **settings.record(), "teacher_steps": teacher_steps}
    if stored and "bfloat16" not in stored:  # Format 1 did not record it.
        del recorded["bfloat16"]

    with (
        open_run(out, recorded, resume, where, kind=type(settings)) as results,
        at_most_threads(max(1, torch.get_num_threads() - 1)),  # The actor needs a core.
    ):
        teacher = train_teacher(out, teacher_steps, seed)
        torch.manual_seed(seed)
        config = WorldModelConfig(discount=DISCOUNT, sparse_encoder=settings.sparse_encoder)
        learner = WorldModelLearner(WorldModel(config)).to(where)
        self_play = -(-steps // 7)
        learn(learner, teacher, DISTILLATION, out, steps - self_play, seed, settings)
        learn(learner, teacher, SELF_PLAY, out, self_play, seed + 1, settings)
        save_model(out / MODEL_FILE, learner.model)
        results["steps"] = steps
    return results
