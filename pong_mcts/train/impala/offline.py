"""IMPALA on a dataset, with the behaviour probabilities that it recorded."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from pong_mcts.batching.batch import Batch
from pong_mcts.cluster.ranks import join_ranks
from pong_mcts.errors import check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.frames import court
from pong_mcts.ops.schedule import Schedule
from pong_mcts.train.games import Data, Splits
from pong_mcts.train.impala.learner import DEFAULT_MODULE
from pong_mcts.train.impala.loss import Rollouts
from pong_mcts.train.impala.trainee import ImpalaSettings, Trainee
from pong_mcts.train.run import check_run_folder, open_run, pick_device

COLUMNS = "reward", "terminated", "behaviour_logprob"


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(ImpalaSettings):
    """
    Attributes:
        games: Train on only this many games, the first ones.
    """

    games: int | None = None
    rollout: int = 8
    rollouts: int = 24
    learning_rate: float = 4e-3
    weight_decay: float = 0.1
    entropy: Schedule = 0.0
    cloning: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.games is not None:
            check_count("games", self.games)


def train_offline(
    source: Data,
    out: StrPath,
    settings: OfflineSettings,
    *,
    config: str | None = None,
    init: StrPath | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """As `train_bc`. The config is `mixed` if left out, or else the dataset's first.

    Args:
        init: A cloned policy to start from, in place of random weights.
    """
    out, where = Path(out).expanduser(), pick_device(device)
    ranks = join_ranks(where)
    check_run_folder(out, resume, ranks)
    splits = Splits(source, config, "mixed")
    splits.require(COLUMNS, "Offline IMPALA", "Use data from `build` or `collect`, or `train bc`.")
    trainee = Trainee(settings, init, where, ranks)
    games = splits.games(
        settings.games,
        batch_size=settings.rollouts,
        window=settings.rollout + 1,  # The last step is bootstrapped from, and starts the next.
        stride=settings.rollout,
        seed=settings.seed,
        ranks=ranks,
    )
    recorded = {"method": "offline impala", **asdict(settings), **trainee.origin}

    with open_run(out, recorded | {"data": games.sha256}, resume, where, ranks) as results:
        with trainee.journal(out) as journal:
            for batch in games.batches(journal.done, settings.steps):
                trainee.move_schedules(journal.done)
                losses = trainee.learner.update(rollouts_of(batch).to(where))
                journal.record(losses[DEFAULT_MODULE])
        results |= {"steps": settings.steps, **games.results(trainee.policy, "search")}
    return results


def rollouts_of(batch: Batch) -> Rollouts:
    """Windows of `T + 1` steps as rollouts of `T`, in which each point ends an episode.

    The rows do not have the frame after a truncated game's last step, so that step is only
    bootstrapped from.
    """
    logprobs, rewards, over = batch.labels.per_token_logprobs, batch.rewards, batch.terminated
    assert logprobs is not None and rewards is not None and over is not None
    terminated = (over | (rewards != 0))[:, :-1]
    return Rollouts(
        observations=court(batch.observations).transpose(0, 1),
        actions=batch.actions[:, :-1].T,
        behaviour_logprobs=logprobs[:, :-1].T,
        rewards=rewards[:, :-1].T,
        terminated=terminated.T,
        mask=torch.logical_or(batch.mask[:, 1:], terminated).T,
    )
