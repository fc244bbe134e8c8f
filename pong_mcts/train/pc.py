"""Procedure cloning: from pixels, predict the expert's search, then what it chose."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pong_mcts.batching.batch import Batch
from pong_mcts.cluster.ranks import ALONE, Ranks, join_ranks
from pong_mcts.errors import check_choice, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.procedure import LINE_END, ProcedureConfig, ProcedurePolicy
from pong_mcts.progress import say
from pong_mcts.train.games import LABELS, Data, Splits, targets_of
from pong_mcts.train.journal import Journal
from pong_mcts.train.optimiser import Muon, descend, learning_rate
from pong_mcts.train.run import RunSettings, check_run_folder, open_run, pick_device


@dataclass(frozen=True, kw_only=True)
class ProcedureSettings(RunSettings):
    """
    Attributes:
        procedure, depth: As in `ProcedureConfig`. If left out, the procedure is `search` where
            the data has a `search_path`, and otherwise `future`.
        labels, games, batch: As for cloning.
        latent_weight, line_weight: Of the hidden states' and the line's losses. The action's is 1.
    """

    procedure: str | None = None
    depth: int = 4
    labels: str = "search"
    games: int | None = None
    batch: int = 192
    latent_weight: float = 1.0
    line_weight: float = 0.5
    learning_rate: float = 4e-3
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        ProcedureConfig("search" if self.procedure is None else self.procedure, self.depth)
        check_choice("labels", self.labels, LABELS)
        check_count("batch", self.batch)


def train_pc(
    source: Data,
    out: StrPath,
    settings: ProcedureSettings,
    *,
    config: str | None = None,
    device: str = "cpu",
    resume: bool = False,
) -> dict[str, Any]:
    """As `train_bc`. The config is `default` if left out, or else the dataset's first."""
    out, where = Path(out).expanduser(), pick_device(device)
    ranks = join_ranks(where)
    check_run_folder(out, resume, ranks)
    splits = Splits(source, config, "default")
    splits.require(["hidden_state"], "Procedure cloning", "Use `default`, or `train bc`.")
    procedure = settings.procedure or ("search" if "search_path" in splits.columns else "future")
    if procedure == "search":
        splits.require(["search_path"], "The procedure `search`", "Use the procedure `future`.")
    elif settings.procedure is None:
        say("This data has no `search_path`, so the procedure is the next rows' hidden states.")
    settings = replace(settings, procedure=procedure)
    games = splits.games(
        settings.games,
        batch_size=settings.batch,
        window=1 if procedure == "search" else 1 + settings.depth,
        stride=1,
        hidden_states=True,
        seed=settings.seed,
        ranks=ranks,
    )
    recorded = {"method": "pc", **asdict(settings), "data": games.sha256}
    weights = {"action": 1.0, "latent": settings.latent_weight, "line": settings.line_weight}

    with open_run(out, recorded, resume, where, ranks) as results:
        torch.manual_seed(settings.seed)
        policy = ProcedurePolicy(ProcedureConfig(procedure, settings.depth))
        sample = next(games.batches(0, 1)).hidden_states
        assert sample is not None
        policy.calibrate(torch.cat(ranks.gather(sample[:, 0].clone())))
        optimiser = Muon(policy.to(where), settings.weight_decay)
        losses_on = ranks.joint(losses_of, policy)
        with Journal(
            out, "Procedure cloning", policy, optimiser, settings.steps, ranks=ranks
        ) as journal:
            for batch in games.batches(journal.done, settings.steps):
                losses = losses_on(batch.to(where), settings.labels, ranks)
                loss = torch.stack([weights[name] * part for name, part in losses.items()]).sum()
                rate = learning_rate(settings.learning_rate, journal.done, settings.steps)
                descend(optimiser, loss, rate)
                journal.record({name: part.item() for name, part in losses.items()})
        results |= {"steps": settings.steps, **games.results(policy, settings.labels)}
    return results


def losses_of(
    policy: ProcedurePolicy, batch: Batch, labels: str, ranks: Ranks = ALONE
) -> dict[str, Tensor]:
    """For the first step of each window. The steps after it are the `future` procedure."""
    assert batch.hidden_states is not None
    thoughts = policy.think(batch.observations[:, 0])
    latents = policy.standardise(batch.hidden_states)
    windows = latents.new_tensor(len(batch))
    share = windows / ranks.divisor(windows)  # A pass's last batch may be uneven among ranks.
    losses = {"action": share * F.cross_entropy(thoughts.logits, targets_of(batch, labels)[:, 0])}
    if policy.config.procedure == "future":
        errors = (thoughts.steps - latents[:, 1:].flip(1)).square().mean(dim=(2, 3))
        real = batch.mask[:, 1:].flip(1)  # A game may be shorter than the procedure.
        return losses | {"latent": errors.where(real, 0).sum() / ranks.divisor(real.sum())}

    assert batch.search_paths is not None
    line = batch.search_paths[:, 0, 1 : 1 + policy.config.depth].flip(1).long()
    return losses | {
        "latent": share * F.mse_loss(thoughts.root, latents[:, 0]),
        "line": share * F.cross_entropy(thoughts.steps.mT, line.where(line >= 0, LINE_END)),
    }
