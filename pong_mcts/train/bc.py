"""Behaviour cloning: from pixels, predict what the expert chose."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pong_mcts.batching.batch import Batch
from pong_mcts.cluster.ranks import ALONE, Ranks, join_ranks
from pong_mcts.errors import check_choice, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.policy import CORES, Policy, PolicyConfig
from pong_mcts.ops.losses import cloning_loss
from pong_mcts.train.games import LABELS, Data, Splits, targets_of
from pong_mcts.train.journal import Journal
from pong_mcts.train.optimiser import Muon, descend, learning_rate
from pong_mcts.train.run import RunSettings, check_run_folder, open_run, pick_device


@dataclass(frozen=True, kw_only=True)
class CloningSettings(RunSettings):
    """
    Attributes:
        core: `none`, or the recurrent encoder's type.
        labels: `search` learns the visit counts, which ignore the recorded noise, wherever the
            data has them; `action` learns the action that was taken.
        games: Train on only this many games, the first ones.
        batch: Labelled steps in an update.
        window, burn_in: For a recurrent core. Without one, steps are drawn singly.
    """

    core: str = "none"
    labels: str = "search"
    games: int | None = None
    batch: int = 192
    window: int = 8
    burn_in: int = 2
    learning_rate: float = 4e-3
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("core", self.core, CORES)
        check_choice("labels", self.labels, LABELS)
        check_count("window", self.window)
        check_count("batch", self.batch, self.window)


def train_bc(
    source: Data,
    out: StrPath,
    settings: CloningSettings,
    *,
    config: str | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """Clone `source`'s train split from random weights into the folder `out`.

    Under `torchrun` the ranks share each batch.

    Args:
        config: If left out, `light`, or else the dataset's first.

    Returns:
        The results that `run.json` also keeps.
    """
    out, where = Path(out).expanduser(), pick_device(device)
    ranks = join_ranks(where)
    check_run_folder(out, resume, ranks)
    window, burn_in = (1, 0) if settings.core == "none" else (settings.window, settings.burn_in)
    games = Splits(source, config, "light").games(
        settings.games,
        batch_size=settings.batch // window,
        window=window,
        burn_in=burn_in,
        seed=settings.seed,
        ranks=ranks,
    )
    recorded = {"method": "bc", **asdict(settings), "data": games.sha256}

    with open_run(out, recorded, resume, where, ranks) as results:
        torch.manual_seed(settings.seed)
        policy = Policy(PolicyConfig(core=settings.core)).to(where)
        optimiser = Muon(policy, settings.weight_decay)
        loss_on = ranks.joint(loss_of, policy)
        with Journal(out, "Cloning", policy, optimiser, settings.steps, ranks=ranks) as journal:
            for batch in games.batches(journal.done, settings.steps):
                loss = loss_on(batch.to(where), settings.labels, ranks)
                rate = learning_rate(settings.learning_rate, journal.done, settings.steps)
                descend(optimiser, loss, rate)
                journal.record({"loss": loss.item()})
        results |= {"steps": settings.steps, **games.results(policy, settings.labels)}
    return results


def loss_of(policy: Policy, batch: Batch, labels: str, ranks: Ranks = ALONE) -> Tensor:
    logits, _ = policy(batch.observations, batch.lengths)
    mask = batch.labels.assistant_mask.bool()
    return cloning_loss(logits, targets_of(batch, labels), mask, ranks.divisor(mask.sum()))
