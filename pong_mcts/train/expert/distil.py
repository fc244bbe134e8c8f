"""The warm start: the world model learns the teacher's policy and value from pixels."""

from pathlib import Path

import numpy as np
import torch

from pong_mcts.nets.world_model import WorldModel, WorldModelConfig
from pong_mcts.processes import Remote
from pong_mcts.progress import progress_bar
from pong_mcts.train.expert.actor import Actor, weights_of
from pong_mcts.train.expert.losses import WEIGHTS, Learner
from pong_mcts.train.expert.ppo import DISCOUNT
from pong_mcts.train.expert.replay import UNROLL, Replay, Unrolls
from pong_mcts.train.expert.teacher import Teacher
from pong_mcts.train.optimiser import Muon, descend, learning_rate
from pong_mcts.train.state import restore_state, save_state

BATCH = 256
UPDATES_PER_STRETCH = 12
REPLAY_STRETCHES = 120  # 246,000 frames, 1.7 GB
LEARNING_RATE, WEIGHT_DECAY = 3e-3, 0.03
TEACHER_PLAYS_UNTIL = 0.2  # of the run


def distil(
    teacher: Teacher, state_path: Path, updates: int, seed: int, device: torch.device
) -> WorldModel:
    """Train for `updates` batches, going on from `state_path` if it exists.

    One process plays the next stretch while this one learns from the earlier ones.
    """
    torch.manual_seed(seed)
    learner = Learner(WorldModel(WorldModelConfig(discount=DISCOUNT))).to(device)
    model, optimiser = learner.model, Muon(learner, WEIGHT_DECAY)
    done = restore_state(state_path, learner, optimiser)
    if done >= updates:
        return model

    rng = np.random.default_rng([seed, done])
    replay = Replay(REPLAY_STRETCHES)
    means = dict.fromkeys(WEIGHTS, 0.0)
    with (
        Remote(Actor, weights_of(teacher), model.config, [seed, done, 1]) as actor,
        progress_bar("World model", updates, "update", initial=done) as bar,
    ):
        actor.submit(weights_of(model), 1.0)
        for update in range(done, updates):
            if (update - done) % UPDATES_PER_STRETCH == 0:
                stretch = actor.result()
                actor.submit(weights_of(model), 1 - update / updates / TEACHER_PLAYS_UNTIL)
                replay.add(stretch)

            batch = Unrolls(*(part.to(device) for part in replay.sample(BATCH, rng)))
            losses = learner.losses(batch, checked_depth=1 + update % UNROLL)
            loss = torch.stack([WEIGHTS[name] * losses[name] for name in WEIGHTS]).sum()
            descend(optimiser, loss, learning_rate(LEARNING_RATE, update, updates))

            means = {name: 0.98 * means[name] + 0.02 * losses[name].item() for name in means}
            bar.set_postfix(means, refresh=False)
            bar.update()
            if update % 200 == 199 or update == updates - 1:
                save_state(state_path, learner, optimiser, update + 1)
    return model
