"""`train expert`: the stages in order, each resumable."""

from pathlib import Path
from typing import Any

import torch

from pong_mcts.cluster.ranks import join_ranks
from pong_mcts.errors import UsageError, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.checkpoint import MODEL_FILE, save_model
from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.spec import MAX_SEED
from pong_mcts.train.expert.learn import DISTILLATION, SELF_PLAY, learn
from pong_mcts.train.expert.losses import Learner
from pong_mcts.train.expert.ppo import DISCOUNT, train_teacher
from pong_mcts.train.run import MAX_UPDATES, open_run, pick_device, sparing_threads

UPDATES = 14_000
TEACHER_STEPS = 6_000_000


def train_expert(
    out: StrPath,
    *,
    steps: int = UPDATES,
    teacher_steps: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """Train a teacher and then an expert, into the folder `out`.

    Args:
        steps: Updates of the world model: six sevenths distillation, then self-play.
        teacher_steps: Game steps for the teacher; in proportion to `steps` if left out.
        device: For the world model's updates. Games and the teacher stay on the CPU.
    """
    check_count("steps", steps, 1, MAX_UPDATES)
    if teacher_steps is None:
        teacher_steps = TEACHER_STEPS * steps // UPDATES
    check_count("teacher_steps", teacher_steps)
    check_count("seed", seed, 0, MAX_SEED)
    out, where = Path(out).expanduser(), pick_device(device)
    if join_ranks(where).size > 1:
        raise UsageError("The expert trains in one process. Start it without `torchrun`.")
    settings = {"method": "expert", "steps": steps, "teacher_steps": teacher_steps, "seed": seed}

    with open_run(out, settings, resume, where) as results, sparing_threads(1):
        teacher = train_teacher(out, teacher_steps, seed)
        torch.manual_seed(seed)
        learner = Learner(WorldModel(WorldModelConfig(discount=DISCOUNT))).to(where)
        self_play = -(-steps // 7)
        learn(learner, teacher, DISTILLATION, out, steps - self_play, seed)
        learn(learner, teacher, SELF_PLAY, out, self_play, seed + 1)
        save_model(out / MODEL_FILE, learner.model)
        results["steps"] = steps
    return results
