"""The games that an offline run trains on, and the ones that it is measured on."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.sources import CONFIG, SPLIT, Sources, open_rows
from pong_mcts.dataset.configs import without_hidden_states
from pong_mcts.dataset.source import info
from pong_mcts.errors import DataError, check_choice, check_count
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.spec import FRAME_STACK
from pong_mcts.train.method import Method

Data: TypeAlias = Sources | datasets.DatasetDict


class TrainingData:
    """One config of a dataset, before any of it is read.

    Args:
        config: If left out, `preferred`, or else the dataset's first.

    Attributes:
        config: `None` for data that is already loaded, unless one was named.
        columns: The config's columns.
    """

    def __init__(self, source: Data, config: str | None, preferred: str) -> None:
        self._splits: dict[str, Any]
        if isinstance(source, datasets.Dataset):
            source = datasets.DatasetDict(train=source)
        if isinstance(source, datasets.DatasetDict):
            self._splits, self.config = dict(source), config
            check_choice("split", "train", self._splits)
            self.columns: list[str] = source["train"].column_names
            return
        if isinstance(source, list | tuple):
            self._splits, self.config = {"train": source}, config
            loaded = any(isinstance(item, datasets.Dataset) for item in source)
            if config is None and not loaded:
                self.config = preferred
            hidden = without_hidden_states(preferred) != preferred
            self.columns = open_rows(source, self.config or CONFIG, SPLIT, hidden).tables.columns
            return
        configs = info(cast(StrPath | None, source))["configs"]
        self.config = config or (preferred if preferred in configs else next(iter(configs)))
        check_choice("config", self.config, configs)
        if config is None and self.config != preferred:
            say(f"This data has no config `{preferred}`, so training takes `{self.config}`.")
        self._splits = dict.fromkeys(configs[self.config]["splits"], source)
        check_choice("split", "train", self._splits)
        self.columns = configs[self.config]["columns"]

    def require(self, columns: Sequence[str], method: str) -> None:
        if missing := [name for name in columns if name not in self.columns]:
            where = f"the config {self.config!r} of this data" if self.config else "this data"
            raise DataError(
                f"The method {method} needs the columns {missing}, which {where} lacks. "
                "Use another config, or `train bc`."
            )

    def loaders(self, method: Method, ranks: Ranks) -> tuple[Loader[Any], Loader[Batch] | None]:
        """This rank's part of the method's training batches, and the held-out games.

        Neighbouring rows are nearly the same, so only whole games are held out: the validation
        split, or else the last training game. They are read with each step labelled once.
        """
        loader = method.loader()
        shared: dict[str, Any] = {"frame_stack": FRAME_STACK}
        shared |= {} if self.config is None else {"config": self.config}
        size = ranks.share("windows in a batch", loader.keywords["batch_size"])
        loader = partial(loader, self._splits["train"], batch_size=size, seed=method.seed, **shared)
        measured = partial(make_loader, batch_size=32, window=8, shuffle=False, **shared)
        measured = partial(
            measured, burn_in=loader.keywords.get("burn_in", 0), rank=0, world_size=1
        )

        whole, held_out = loader(rank=0, world_size=1), None
        ids = whole.episode_ids
        if (validation := self._splits.get("validation", ...)) is not ...:
            named = {} if isinstance(validation, datasets.Dataset) else {"split": "validation"}
            held_out = measured(validation, **named)
        elif len(ids) > 1:
            held_out, ids = measured(self._splits["train"], episodes=ids[-1:]), ids[:-1]
        else:
            say("The data has one game, so none is held out and there is no accuracy to report.")
        chosen = _choose(ids, method, whole)
        return loader(episodes=chosen, rank=ranks.rank, world_size=ranks.size), held_out


def _choose(ids: list[int], method: Method, whole: Loader[Any]) -> list[int]:
    """The games that `games` and `spread` ask for."""
    if method.games is None:
        method.refuse_changed("spread", because="all games are used")
        return ids
    check_count("games", method.games, 1, len(ids))
    if method.spread:
        return [ids[(2 * i + 1) * len(ids) // (2 * method.games)] for i in range(method.games)]
    first = ids[: method.games]
    if first != ids:
        note = f"Training on the first {len(first)} of {len(ids)} games, which are no sample."
        say(f"{note}{_noise_note(whole, first, ids)} `--spread` takes games from all over.")
    return first


def _noise_note(loader: Loader[Any], first: list[int], every: list[int]) -> str:
    columns = loader.store.columns
    if "behaviour_logprob" not in columns:
        return ""
    chances = np.exp(columns["behaviour_logprob"])
    some, all_ = (chances[np.isin(columns["episode_id"], ids)].mean() for ids in (first, every))
    if abs(some - all_) < 0.05:
        return ""
    return (
        f" They have {'less' if some > all_ else 'more'} noise (epsilon): their actions' mean "
        f"probability is {some:.2f}, against {all_:.2f} in all."
    )
