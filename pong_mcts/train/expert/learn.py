"""Training the world model: one process plays while this one learns from what was played."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.processes import Remote
from pong_mcts.progress import progress_bar
from pong_mcts.train.curve import Curve
from pong_mcts.train.expert.actor import Actor
from pong_mcts.train.expert.losses import WEIGHTS, Learner
from pong_mcts.train.expert.replay import UNROLL, Replay, Unrolls
from pong_mcts.train.expert.self_play import SelfPlayer
from pong_mcts.train.expert.teacher import Teacher
from pong_mcts.train.optimiser import Muon, descend, fast_precision, learning_rate
from pong_mcts.train.state import restore_state, save_state

BATCH = 256
REPLAY_STRETCHES = 120  # 246,000 frames, 1.7 GB
WEIGHT_DECAY = 0.03


@dataclass(frozen=True)
class Stage:
    """
    Attributes:
        actor: Plays the stretches and gives them their targets.
        reanalyses: Whether it also renews the targets of an old stretch for each one it plays.
    """

    name: str
    actor: type[Actor]
    learning_rate: float
    updates_per_stretch: int
    reanalyses: bool


DISTILLATION = Stage("distillation", Actor, 3e-3, 12, reanalyses=False)
SELF_PLAY = Stage("self-play", SelfPlayer, 3e-4, 16, reanalyses=True)


def learn(
    learner: Learner, teacher: Teacher, stage: Stage, folder: Path, updates: int, seed: int
) -> None:
    """Train for `updates` batches, going on from the stage's state in `folder` if that exists."""
    state_path = folder / f"{stage.name}.state.safetensors"
    model, optimiser = learner.model, Muon(learner, WEIGHT_DECAY)
    device = next(learner.parameters()).device
    done = restore_state(state_path, learner, optimiser)
    if done >= updates:
        return

    rng = np.random.default_rng([seed, done])
    replay = Replay(REPLAY_STRETCHES)
    means = dict.fromkeys(WEIGHTS, 0.0)
    with (
        Remote(stage.actor, weights_of(teacher), model.config, [seed, done, 1]) as actor,
        progress_bar(f"World model, {stage.name}", updates, "update", initial=done) as bar,
        Curve(folder, done, updates, name=stage.name) as curve,
    ):
        old: int | None = None
        actor.submit(weights_of(model), done / updates, None)
        for update in range(done, updates):
            if (update - done) % stage.updates_per_stretch == 0:
                stretch, renewed = actor.result()
                if old is not None:
                    replay.replace(old, renewed)
                replay.add(stretch)
                old = int(rng.integers(len(replay.stretches))) if stage.reanalyses else None
                stale = None if old is None else replay.stretches[old]
                actor.submit(weights_of(model), update / updates, stale)

            batch = Unrolls(*(part.to(device) for part in replay.sample(BATCH, rng)))
            with fast_precision(device):
                losses = learner.losses(batch, checked_depth=1 + update % UNROLL)
                loss = torch.stack([WEIGHTS[name] * losses[name] for name in WEIGHTS]).sum()
                descend(optimiser, loss, learning_rate(stage.learning_rate, update, updates))

            numbers = {name: losses[name].item() for name in means}
            curve.add(update + 1, numbers)
            means = {name: 0.98 * means[name] + 0.02 * numbers[name] for name in means}
            bar.set_postfix(means, refresh=False)
            bar.update()
            if update % 200 == 199 or update == updates - 1:
                save_state(state_path, learner, optimiser, update + 1)
