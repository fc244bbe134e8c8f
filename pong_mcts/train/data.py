"""The games that an offline run trains on, and the ones that it is measured on."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.sources import Sources, is_pair
from pong_mcts.dataset.configs import games_of
from pong_mcts.dataset.manifest import BEFORE_FAST_FILES
from pong_mcts.dataset.source import info
from pong_mcts.errors import DataError, check_choice, check_count
from pong_mcts.game.log import read_logs
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.spec import FRAME_STACK, RELEASE_LOGS
from pong_mcts.train.method import Method

Data: TypeAlias = Sources | datasets.DatasetDict


class TrainingData:
    """One config of a dataset, before any of it is read.

    Args:
        config: If left out, `preferred`, or else the dataset's first.

    Attributes:
        config: `None` for data that is already loaded; for a list of sources, an entry each.
        columns: The config's columns.
        is_new: Whether a release after 0.2.0 wrote its files.
    """

    def __init__(self, source: Data, config: str | None, preferred: str) -> None:
        self._splits: dict[str, Any]
        self.config: Any
        if is_pair(source) and config is None:
            source, config = cast(tuple[StrPath, str], source)
        if isinstance(source, datasets.Dataset):
            source = datasets.DatasetDict(train=source)
        if isinstance(source, datasets.DatasetDict):
            self._splits, self.config, self.is_new = dict(source), config, False
            check_choice("split", "train", self._splits)
            self.columns: list[str] = source["train"].column_names
        elif isinstance(source, list | tuple):
            pairs = [item if isinstance(item, tuple) else (item, config) for item in source]
            parts = [TrainingData(item, named, preferred) for item, named in pairs]
            self.config, self.is_new = [part.config for part in parts], False
            entries = [(part._splits["train"], part.config) for part in parts]
            self._splits = {"train": [entry if entry[1] else entry[0] for entry in entries]}
            self.columns = [
                c for p in parts[:1] for c in p.columns if all(c in q.columns for q in parts)
            ]
        else:
            manifest = info(cast(StrPath | None, source))
            configs, self.is_new = (
                manifest["configs"],
                manifest.get("pong_mcts") not in BEFORE_FAST_FILES,
            )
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
        shared |= {"config": self.config} if isinstance(self.config, str) else {}
        size = ranks.share("windows in a batch", loader.keywords["batch_size"])
        loader = partial(loader, self._splits["train"], batch_size=size, seed=method.seed, **shared)
        measured = partial(make_loader, batch_size=32, window=8, shuffle=False, **shared)
        measured = partial(
            measured, burn_in=loader.keywords.get("burn_in", 0), rank=0, world_size=1
        )

        chances, held_out = self._games(loader), None
        ids = list(chances)
        if (validation := self._splits.get("validation", ...)) is not ...:
            named = {} if isinstance(validation, datasets.Dataset) else {"split": "validation"}
            held_out = measured(validation, **named)
        elif len(ids) > 1:
            held_out, ids = measured(self._splits["train"], episodes=ids[-1:]), ids[:-1]
        else:
            say("The data has one game, so none is held out and there is no accuracy to report.")
        # With no choice to make, the bundled release is built whole and serves every later run.
        chosen = _choose(ids, method, chances)
        return loader(
            episodes=None if chosen == list(chances) else chosen,
            rank=ranks.rank,
            world_size=ranks.size,
        ), held_out

    def _games(self, loader: partial[Loader[Any]]) -> dict[int, float]:
        """Each training game's mean behaviour probability, or NaN, by its id."""
        if self._splits["train"] is None:  # From its logs, so that only the chosen are built.
            logs = games_of(self.config, read_logs(RELEASE_LOGS))["train"]
            return {log.plan.episode_id: np.exp(log.behaviour_logprobs).mean() for log in logs}
        store = loader(rank=0, world_size=1).store
        logprobs = store.columns.get("behaviour_logprob", np.full(store.bounds.max(), np.nan))
        means = [np.exp(logprobs[first:end]).mean() for first, end in store.bounds]
        return dict(zip(store.episode_ids.tolist(), means, strict=True))


def _choose(ids: list[int], method: Method, chances: dict[int, float]) -> list[int]:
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
        say(f"{note}{_noise_note(chances, first, ids)} `--spread` takes games from all over.")
    return first


def _noise_note(chances: dict[int, float], first: list[int], every: list[int]) -> str:
    some, all_ = (np.mean([chances[game] for game in ids]) for ids in (first, every))
    if not abs(some - all_) > 0.05:
        return ""
    return (
        f" They have {'less' if some > all_ else 'more'} noise (epsilon): their actions' mean "
        f"probability is {some:.2f}, against {all_:.2f} in all."
    )
