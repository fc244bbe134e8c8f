"""IMPALA on its own play: actors play the next round while the learner learns the last."""

import time
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from pong_mcts.errors import check_choice, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.checkpoint import weights_of
from pong_mcts.ops.schedule import Schedule
from pong_mcts.processes import Remote, default_workers
from pong_mcts.spec import PROTOCOLS
from pong_mcts.train.impala.actor import Actor, rollouts_of
from pong_mcts.train.impala.learner import DEFAULT_MODULE, reduce_impala_results
from pong_mcts.train.impala.trainee import ImpalaSettings, Trainee
from pong_mcts.train.journal import Journal
from pong_mcts.train.run import check_run_folder, open_run, pick_device, sparing_threads


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(ImpalaSettings):
    """
    Attributes:
        steps: Game steps, rounded up to whole rounds.
        tables: Games that are played side by side. A round is one rollout of each.
        passes: How often a round is learned from.
    """

    steps: int = 1_500_000
    protocol: str = "sticky"
    tables: int = 32
    passes: int = 2
    rollout: int = 16
    rollouts: int = 16
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    entropy: Schedule = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("protocol", self.protocol, PROTOCOLS)
        check_count("tables", self.tables, 1, 1024)
        check_count("passes", self.passes)


# For a policy that plays already: larger steps or more exploration would undo what it knows.
FINE_TUNING: dict[str, Any] = {"learning_rate": 3e-4, "entropy": 0.001}


def train_online(
    out: StrPath,
    settings: OnlineSettings,
    *,
    init: StrPath | None = None,
    workers: int | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """Train into the folder `out`. A resumed run keeps its weights, but starts new games.

    Args:
        init: A cloned policy to start from, in place of random weights. See `FINE_TUNING`.
        workers: Actor processes; they share the games between them.
    """
    out, where = Path(out).expanduser(), pick_device(device)
    workers = min(default_workers(), settings.tables) if workers is None else workers
    check_count("workers", workers, 1, settings.tables)
    check_run_folder(out, resume)
    trainee = Trainee(settings, init, where)
    policy, round_steps = trainee.policy, settings.tables * settings.rollout
    recorded = {"method": "online impala", **asdict(settings), **trainee.origin}

    with open_run(out, recorded, resume, where) as results, ExitStack() as stack:
        stack.enter_context(sparing_threads(workers))
        journal = stack.enter_context(
            Journal(
                out,
                "IMPALA",
                policy,
                trainee.optimiser,
                settings.steps,
                trained=trainee.module,
                unit="step",
            )
        )
        began, first = time.monotonic(), journal.done
        rng = np.random.default_rng([settings.seed, first])
        seeds = [(settings.seed, first, table) for table in range(settings.tables)]
        actors = [
            stack.enter_context(
                Remote(Actor, policy.config, share.tolist(), settings.rollout, settings.protocol)
            )
            for share in np.array_split(seeds, workers)
        ]

        def start_round() -> None:
            weights = weights_of(policy)
            for actor in actors:
                actor.submit(weights)

        returns: deque[float] = deque(maxlen=settings.tables)
        start_round()
        while journal.done < settings.steps:
            stretches = [stretch for actor in actors for stretch in actor.result()]
            start_round()
            trainee.move_schedules(journal.done)
            updates = []
            for _ in range(settings.passes):
                order = rng.permutation(settings.tables)
                for start in range(0, settings.tables, settings.rollouts):
                    rows = order[start : start + settings.rollouts]
                    batch = rollouts_of([stretches[row] for row in rows], where)
                    updates.append(trainee.learner.update(batch))

            returns.extend(score for stretch in stretches for score in stretch.returns)
            scores = {"return": fmean(returns)} if returns else {}
            journal.record(scores | reduce_impala_results(updates)[DEFAULT_MODULE], round_steps)

        speed = (journal.done - first) / (time.monotonic() - began)
        results |= {"steps": journal.done, "steps_per_second": round(speed)}
    return results
