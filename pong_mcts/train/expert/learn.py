"""Training the world model: one process plays while this one learns from what was played."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.runtime.processes import Remote
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.train.curve import Curve
from pong_mcts.train.expert.losses import WEIGHTS, WorldModelLearner
from pong_mcts.train.expert.play import UNROLL, DaggerActor, ReplayBuffer, SelfPlayer, Unrolls
from pong_mcts.train.expert.teacher import Teacher
from pong_mcts.train.optimiser import Muon, descend, learning_rate
from pong_mcts.train.state import restore_state, save_state

if TYPE_CHECKING:
    from pong_mcts.train.expert.pipeline import ExpertSettings

REPLAY_FRAGMENTS = 120  # 246,000 frames, 1.7 GB


@dataclass(frozen=True)
class ModelStage:
    """One stage of the world model's training.

    Attributes:
        actor: Plays the fragments and gives them their targets.
        slowdown: What the run's learning rate is divided by.
        reanalyses: Whether it also renews the targets of an old fragment for each one it plays.
    """

    name: str
    actor: type[DaggerActor]
    slowdown: int
    updates_per_fragment: int
    reanalyses: bool


DISTILLATION = ModelStage("distillation", DaggerActor, 1, 12, reanalyses=False)
SELF_PLAY = ModelStage("self-play", SelfPlayer, 10, 16, reanalyses=True)


def learn(
    learner: WorldModelLearner,
    teacher: Teacher,
    stage: ModelStage,
    folder: Path,
    updates: int,
    seed: int,
    settings: "ExpertSettings",
) -> None:
    """Train for `updates` batches, going on from the stage's state in `folder` if that exists."""
    state_path = folder / f"{stage.name}.state.safetensors"
    model = learner.model
    optimiser = Muon(learner, settings.weight_decay, settings.newton_schulz_steps)
    device = next(learner.parameters()).device
    done = restore_state(state_path, learner, optimiser)
    if done >= updates:
        with Curve(folder, done, updates, name=stage.name):  # A kill may have cut off its plot.
            return

    rng, peak = np.random.default_rng([seed, done]), settings.learning_rate / stage.slowdown
    replay = ReplayBuffer(REPLAY_FRAGMENTS)
    means = dict.fromkeys(WEIGHTS, 0.0)
    with (
        Remote(stage.actor, weights_of(teacher), model.config, [seed, done, 1]) as actor,
        progress_bar(f"World model, {stage.name}", updates, "update", initial=done) as bar,
        Curve(folder, done, updates, name=stage.name) as curve,
    ):
        old: int | None = None
        actor.submit(weights_of(model), done / updates, None)
        for update in range(done, updates):
            if (update - done) % stage.updates_per_fragment == 0:
                fragment, renewed = actor.result()
                if old is not None:
                    replay.replace(old, renewed)
                replay.add(fragment)
                old = int(rng.integers(len(replay.fragments))) if stage.reanalyses else None
                stale = None if old is None else replay.fragments[old]
                actor.submit(weights_of(model), update / updates, stale)

            batch = Unrolls(*(part.to(device) for part in replay.sample(settings.batch, rng)))
            # Cached casts would go stale when the optimiser steps inside the block.
            with torch.autocast(device.type, torch.bfloat16, bool(settings.bfloat16), False):
                losses = learner.losses(batch, consistency_depth=1 + update % UNROLL)
                loss = torch.stack([WEIGHTS[name] * losses[name] for name in WEIGHTS]).sum()
                descend(
                    optimiser, loss, learning_rate(peak, update, updates), settings.max_grad_norm
                )

            numbers = {name: losses[name].item() for name in means}
            curve.add(update + 1, numbers)
            means = {name: 0.98 * means[name] + 0.02 * numbers[name] for name in means}
            bar.set_postfix(means, refresh=False)
            bar.update()
            if update % 200 == 199 or update == updates - 1:
                save_state(state_path, learner, optimiser, update + 1)
