"""IMPALA on its own play: actors play the next round while the learner learns the last."""

import math
import time
import uuid
from collections import deque
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from pong_mcts.cluster.ranks import join_ranks
from pong_mcts.errors import check_choice, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.ops.schedule import Schedule
from pong_mcts.processes import MAX_WORKERS
from pong_mcts.spec import PROTOCOLS
from pong_mcts.train.impala.actor import MAX_TABLES, rollouts_of
from pong_mcts.train.impala.learner import DEFAULT_MODULE, reduce_impala_results
from pong_mcts.train.impala.rounds import Rounds
from pong_mcts.train.impala.trainee import ImpalaSettings, Trainee
from pong_mcts.train.run import (
    check_run_folder,
    open_run,
    pick_device,
    recorded_run,
    sparing_threads,
)


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(ImpalaSettings):
    """
    Attributes:
        steps: Game steps, rounded up to whole rounds.
        tables: Games that are played side by side. A round is one rollout of each.
        passes: How often a round is learned from.
    """

    steps: int = 2_500_000
    protocol: str = "sticky"
    tables: int = 32
    passes: int = 2
    rollout: int = 16
    rollouts: int = 16
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    entropy: Schedule = ((0, 0.005), (400_000, 0.005), (1_200_000, 0.001), (2_500_000, 0.0002))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("protocol", self.protocol, PROTOCOLS)
        check_count("tables", self.tables, 1, MAX_TABLES)
        check_count("passes", self.passes)


# For a policy that plays already: larger steps or more exploration would undo what it knows.
FINE_TUNING: dict[str, Any] = {"learning_rate": 3e-4, "entropy": 0.001}


def _as_started(settings: OnlineSettings, out: Path) -> OnlineSettings:
    """A run from version 0.1 goes on with that version's defaults."""
    record = recorded_run(out)
    if record.get("versions", {}).get("pong-mcts") != "0.1.0":
        return settings
    kept: dict[str, Any] = {
        name: old
        for name, old in {"steps": 1_500_000, "entropy": 0.005}.items()
        if record["settings"].get(name) == old
        and getattr(settings, name) == getattr(OnlineSettings, name)
    }
    return replace(settings, **kept)


def train_online(
    out: StrPath,
    settings: OnlineSettings,
    *,
    init: StrPath | None = None,
    workers: int | None = None,
    device: str = "cpu",
    resume: bool = False,
    ray: str | None = None,
    store: str | None = None,
) -> dict[str, Any]:
    """Train into the folder `out`. A resumed run keeps its weights, but starts new games.

    Under `torchrun` the ranks share the games and each batch, and each has its own actors.

    Args:
        init: A cloned policy to start from, in place of random weights. See `FINE_TUNING`.
        workers: Actor processes; they share the games between them. With `store` it may be 0.
        ray: A Ray cluster's address, or `local`, to run the actors there.
        store: A MongoDB URL. Rollouts pass through a queue there, which `act` can also fill.
    """
    out, where = Path(out).expanduser(), pick_device(device)
    ranks = join_ranks(where)
    tables = ranks.share("games", settings.tables)
    rollouts = ranks.share("rollouts in a batch", settings.rollouts)
    if workers is not None:
        check_count("workers", workers, 1 if store is None or ray else 0, min(tables, MAX_WORKERS))
    check_run_folder(out, resume, ranks)
    settings = ranks.first_does(partial(_as_started, settings, out))
    run_id = ranks.first_does(lambda: recorded_run(out).get("id") or uuid.uuid4().hex)
    trainee = Trainee(settings, init, where, ranks)
    policy, round_steps = trainee.policy, settings.tables * settings.rollout
    recorded = {"method": "online impala", **asdict(settings), **trainee.origin}

    with (
        Rounds(run_id, recorded, policy.config, workers, ray, store, ranks) as rounds,
        open_run(out, recorded, resume, where, ranks, id=run_id) as results,
        sparing_threads(rounds.local_workers),
        trainee.journal(out, "step") as journal,
    ):
        began, first = time.monotonic(), journal.done
        rounds.deal([(settings.seed, first, ranks.rank * tables + i) for i in range(tables)])
        rng = np.random.default_rng([settings.seed, first])
        version = first // round_steps * settings.passes * math.ceil(tables / rollouts)
        returns: deque[float] = deque(maxlen=settings.tables)
        lags = []
        while journal.done < settings.steps:
            stretches = rounds.take(tables, weights_of(policy), version)
            trainee.move_schedules(journal.done)
            updates = []
            for _ in range(settings.passes):
                order = rng.permutation(tables)
                for start in range(0, tables, rollouts):
                    batch = [stretches[row] for row in order[start : start + rollouts]]
                    losses = trainee.learner.update(rollouts_of(batch, where))[DEFAULT_MODULE]
                    # A resumed learner may be behind the records that wait for it.
                    lag = fmean(max(0, version - stretch.version) for stretch in batch)
                    updates.append(losses | {"policy_lag": lag})
                    version += 1

            ended = [score for stretch in stretches for score in stretch.returns]
            returns.extend(chain(*ranks.gather(ended)))
            numbers = reduce_impala_results(updates)
            lags.append(numbers["policy_lag"])
            journal.record(({"return": fmean(returns)} if returns else {}) | numbers, round_steps)

        results |= {
            "steps": journal.done,
            "steps_per_second": round((journal.done - first) / (time.monotonic() - began)),
            "policy_lag": round(fmean(chain(*ranks.gather(lags or [0]))), 2),
            **rounds.finish(),
        }
    return results
