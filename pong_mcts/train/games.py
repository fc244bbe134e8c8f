"""The games that an offline run trains on, and the ones that it is measured on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, TypeAlias

import datasets
import torch
from torch import Tensor

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.cluster.ranks import ALONE, Ranks
from pong_mcts.dataset.source import info
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.files import StrPath
from pong_mcts.nets.policy import Policy
from pong_mcts.nets.procedure import ProcedurePolicy
from pong_mcts.progress import say
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS

# A dataset folder, a Hub id, the splits from `load_dataset`, or `None` for the bundled release.
Data: TypeAlias = StrPath | datasets.DatasetDict | None
LABELS = "search", "action"


@dataclass(frozen=True)
class Games:
    train: Loader
    held_out: Loader | None

    @property
    def sha256(self) -> str:
        return self.train.state_dict()["data"]

    def batches(self, done: int, total: int) -> Iterator[Batch]:
        """A run's batches from number `done` on, pass after pass."""
        self.train.seek(done)
        return islice(chain.from_iterable(repeat(self.train)), total - done)

    def results(self, policy: Policy | ProcedurePolicy, labels: str) -> dict[str, Any]:
        return {
            "accuracy": accuracy(policy, self.held_out, labels) if self.held_out else None,
            "train_games": self.train.episode_ids,
            "held_out_games": self.held_out.episode_ids if self.held_out else [],
        }


class Splits:
    """One config of a dataset, before any of it is read.

    Args:
        config: If left out, `preferred`, or else the dataset's first.

    Attributes:
        columns: The config's columns.
    """

    def __init__(self, source: Data, config: str | None, preferred: str) -> None:
        self._splits: dict[str, Any]
        if isinstance(source, datasets.DatasetDict):
            self._splits, self._config = dict(source), config or preferred
            check_choice("split", "train", self._splits)
            self.columns: list[str] = source["train"].column_names
        else:
            configs = info(source)["configs"]
            self._config = config or (preferred if preferred in configs else next(iter(configs)))
            check_choice("config", self._config, configs)
            self._splits = dict.fromkeys(configs[self._config]["splits"], source)
            check_choice("split", "train", self._splits)
            self.columns = configs[self._config]["columns"]

    def require(self, columns: Sequence[str], method: str, way_out: str) -> None:
        if missing := [name for name in columns if name not in self.columns]:
            raise DataError(
                f"{method} needs the columns {missing}, which the config {self._config!r} of "
                f"this data lacks. {way_out}"
            )

    def games(
        self,
        count: int | None,
        *,
        batch_size: int,
        burn_in: int = 0,
        ranks: Ranks = ALONE,
        **options: Any,
    ) -> Games:
        """The first `count` training games, or all, in batches with `make_loader`'s `options`.

        Neighbouring rows are nearly the same, so only whole games are held out: the validation
        split, or else the last training game. They are read with each step labelled once.
        The ranks share each training batch.
        """
        options["batch_size"] = ranks.share("windows in a batch", batch_size)
        options |= {"rank": ranks.rank, "world_size": ranks.size}
        loader = partial(make_loader, config=self._config, frame_stack=FRAME_STACK, burn_in=burn_in)
        measured = partial(loader, batch_size=32, window=8, shuffle=False, rank=0, world_size=1)
        train, held_out = self._splits["train"], None
        ids = loader(train, **options).episode_ids
        if "validation" in self._splits:
            held_out = measured(self._splits["validation"], split="validation")
        elif len(ids) > 1:
            held_out = measured(train, episodes=[ids.pop()])
        else:
            say("The data has one game, so none is held out and there is no accuracy to report.")
        if count is not None:
            check_count("games", count, 1, len(ids))
        games = Games(loader(train, episodes=ids[:count], **options), held_out)
        if 0 in ranks.gather(len(games.train)):
            raise UsageError(f"This data has fewer windows than the {ranks.size} ranks.")
        return games


def targets_of(batch: Batch, labels: str) -> Tensor:
    """`[B, T, A]` probabilities: the search's visit shares, or the action where it has none."""
    taken = torch.nn.functional.one_hot(batch.actions, NUM_ACTIONS).float()
    if labels == "action" or batch.visit_counts is None:
        return taken
    visits = batch.visit_counts.sum(dim=-1, keepdim=True)
    return torch.where(visits > 0, batch.visit_counts / visits.clamp(min=1), taken)


@torch.inference_mode()
def accuracy(policy: Policy | ProcedurePolicy, loader: Loader, labels: str) -> float:
    """The share of steps at which the policy's favourite action is the label's."""
    right = steps = 0
    for batch in loader:
        batch = batch.to(policy.head.weight.device)
        logits, _ = policy(batch.observations, batch.lengths)
        mask = batch.labels.assistant_mask.bool()
        right += int(((logits.argmax(-1) == targets_of(batch, labels).argmax(-1)) & mask).sum())
        steps += int(mask.sum())
    return right / steps
