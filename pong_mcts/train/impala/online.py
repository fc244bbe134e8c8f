"""IMPALA on its own play: actors play the next round while the learner learns the last."""

import math
import time
import uuid
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import Field

from pong_mcts.errors import check_choice, check_count
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.nets.policy import Policy
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.runtime.ranks import join_ranks
from pong_mcts.runtime.seeding import seeded
from pong_mcts.runtime.threads import threads_for
from pong_mcts.train.impala.actor import MAX_PARALLEL_GAMES, rollouts_of
from pong_mcts.train.impala.feed import FragmentFeed
from pong_mcts.train.impala.learner import DEFAULT_MODULE, ImpalaLearner, reduce_impala_results
from pong_mcts.train.impala.settings import CloningWeight, Entropy, ImpalaSettings, Rollout
from pong_mcts.train.logger import RunLogger
from pong_mcts.train.migration import as_started
from pong_mcts.train.optimiser import Muon
from pong_mcts.train.run import (
    check_run_folder,
    open_run,
    pick_device,
    recorded_run,
)
from pong_mcts.train.settings import BatchSteps, Decay, NewtonSchulzSteps, Rate, Updates

# For a policy that plays already: larger steps or more exploration would undo what it knows.
_FINE_TUNING = {"learning_rate": 3e-4, "entropy": 0.001}


class OnlineSettings(ImpalaSettings):
    """Online IMPALA's settings. A round is one rollout of each game that is being played."""

    steps: Updates = Field(2_500_000, description="Game steps, rounded up to whole rounds.")
    protocol: str = Field("sticky", description="The protocol of the training games.")
    num_envs: int = Field(
        32, ge=1, le=MAX_PARALLEL_GAMES, description="The number of games played in parallel."
    )
    passes: int = Field(2, ge=1, description="Epochs over each round's rollouts.")
    late_discount: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Raise the discount to this value, between 20% and 50% of the run.",
    )
    rollout: Rollout = 16
    batch: BatchSteps = 256
    learning_rate: Rate = 1e-3
    weight_decay: Decay = 0.01
    entropy: Entropy = ((0, 0.005), (400_000, 0.005), (1_200_000, 0.001), (2_500_000, 0.0002))
    cloning: CloningWeight = 0.0
    newton_schulz_steps: NewtonSchulzSteps = 5

    def __init__(self, **given: Any) -> None:
        super().__init__(**(given if given.get("init") is None else _FINE_TUNING | given))
        check_choice("protocol", self.protocol, PROTOCOLS)

    def discount_at(self, step: int) -> float:
        """A short horizon learns sooner to return the ball; a longer one then plays more safely."""
        late = self.discount if self.late_discount is None else self.late_discount
        return float(np.interp(step / self.steps, [0.2, 0.5], [self.discount, late]))


def train_online(
    out: StrPath,
    settings: OnlineSettings,
    *,
    workers: int | None = None,
    device: str = "cpu",
    resume: bool = False,
    ray: str | None = None,
    store: str | None = None,
) -> dict[str, Any]:
    """Train into the folder `out`. A resumed run keeps its weights, but starts new games.

    Under `torchrun` the ranks share the games and each batch, and each has its own actors.

    Args:
        workers: Actor processes; they share the games between them. With `store` it may be 0.
        ray: A Ray cluster's address, or `local`, to run the actors there.
        store: A MongoDB URL. Rollouts pass through a queue there, which `act` can also fill.
    """
    out, where = Path(out).expanduser(), pick_device(device)
    ranks = join_ranks(where)
    num_envs = ranks.share("games", settings.num_envs)
    rollouts = ranks.share("rollouts in a batch", settings.rollouts)
    if workers is not None:
        check_count(
            "workers", workers, 1 if store is None or ray else 0, min(num_envs, MAX_WORKERS)
        )
    check_run_folder(out, resume, ranks)
    record = ranks.first_does(partial(recorded_run, out))
    settings = as_started(settings, record, settings.model_fields_set)
    run_id = ranks.first_does(lambda: record.get("id") or uuid.uuid4().hex)
    with seeded(settings.seed):
        network = settings.network(None).to(where)
    policy, round_steps = network.policy, settings.num_envs * settings.rollout
    assert isinstance(policy, Policy)
    optimiser = Muon(network, settings.weight_decay, settings.newton_schulz_steps)
    learner = ImpalaLearner(network, settings.hyperparameters(), lambda _: optimiser, ranks)
    recorded = {"method": "online impala", **settings.record()}

    with (
        FragmentFeed(run_id, recorded, policy.config, workers, ray, store, ranks) as feed,
        open_run(out, recorded, resume, where, ranks, kind=type(settings), id=run_id) as results,
        threads_for([network], settings.batch),
        RunLogger(out, "IMPALA", policy, network, optimiser, settings.steps, ranks, "step") as log,
    ):
        began, first = time.monotonic(), log.done
        feed.assign([(settings.seed, first, ranks.rank * num_envs + i) for i in range(num_envs)])
        rng = np.random.default_rng([settings.seed, first])
        version = first // round_steps * settings.passes * math.ceil(num_envs / rollouts)
        returns: deque[float] = deque(maxlen=settings.num_envs)
        lags = []
        while log.done < settings.steps:
            fragments = feed.take(num_envs, weights_of(policy), version)
            learner.additional_update_for_module(module_id=DEFAULT_MODULE, timestep=log.done)
            learner.hps = replace(learner.hps, discount_factor=settings.discount_at(log.done))
            updates = []
            for _ in range(settings.passes):
                order = rng.permutation(num_envs)
                for start in range(0, num_envs, rollouts):
                    batch = [fragments[row] for row in order[start : start + rollouts]]
                    losses = learner.update(rollouts_of(batch, where))[DEFAULT_MODULE]
                    # A resumed learner may be behind the records that wait for it.
                    lag = fmean(max(0, version - fragment.version) for fragment in batch)
                    updates.append(losses | {"policy_lag": lag})
                    version += 1

            ended = [score for fragment in fragments for score in fragment.returns]
            returns.extend(chain(*ranks.gather(ended)))
            numbers = reduce_impala_results(updates)
            lags.append(numbers["policy_lag"])
            log.record(({"return": fmean(returns)} if returns else {}) | numbers, round_steps)

        results |= {
            "steps": log.done,
            "steps_per_second": round((log.done - first) / (time.monotonic() - began)),
            "policy_lag": round(fmean(chain(*ranks.gather(lags or [0]))), 2),
            **feed.finish(),
        }
    return results
