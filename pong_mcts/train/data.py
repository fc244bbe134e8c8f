"""The games that an offline run trains on, and the ones that it is measured on."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.sources import Sources, is_pair
from pong_mcts.dataset.bundled import bundled_games
from pong_mcts.dataset.configs import CONFIGS, games_of
from pong_mcts.dataset.manifest import BEFORE_FAST_FILES
from pong_mcts.dataset.source import info
from pong_mcts.dataset.tasks import find_task
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.spec import FRAME_STACK
from pong_mcts.train.method import Method

Data: TypeAlias = Sources | datasets.DatasetDict


class _Game(NamedTuple):
    """NaN where the data does not say."""

    chance: float  # Its actions' mean behaviour probability.
    score: float


class TrainingData:
    """One config of a dataset, before any of it is read.

    Args:
        config: If left out, `preferred`, or else the dataset's first.

    Attributes:
        config: `None` for data that is already loaded; for a list of sources, an entry each.
        columns: The config's columns.
        is_new: Whether a release after 0.2.0 wrote its files.
        by_gumbel: Whether its games are known to be those of Gumbel search.
    """

    def __init__(self, source: Data, config: str | None, preferred: str) -> None:
        self._splits: dict[str, Any]
        self.config: Any
        self.by_gumbel = False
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
            self.by_gumbel = any(part.by_gumbel for part in parts)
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
            bundled = self.config in CONFIGS and CONFIGS[self.config].player
            self.by_gumbel = bool(bundled) or manifest.get("search") == "gumbel"

    def require(self, method: Method, name: str) -> None:
        if missing := [column for column in method.COLUMNS if column not in self.columns]:
            where = f"the config {self.config!r} of this data" if self.config else "this data"
            raise DataError(
                f"The method {name} needs the columns {missing}, which {where} lacks. "
                "Use another config, or `train bc`."
            )

    def loaders(
        self, method: Method, ranks: Ranks
    ) -> tuple[Method, Loader[Any], Loader[Batch] | None]:
        """The method for these games, this rank's part of its batches, and the held-out games.

        Neighbouring rows are nearly the same, so only whole games are held out: the validation
        split, or else the last training game. They are read with each step labelled once.
        """
        shared: dict[str, Any] = {"frame_stack": FRAME_STACK}
        shared |= {"config": self.config} if isinstance(self.config, str) else {}
        loader = _sized(method, self._splits["train"], ranks, **shared)
        measured = partial(make_loader, batch_size=32, window=8, shuffle=False, **shared)
        measured = partial(
            measured, burn_in=loader.keywords.get("burn_in", 0), rank=0, world_size=1
        )

        games, held_out = self._games(loader), None
        ids = list(games)
        if (validation := self._splits.get("validation", ...)) is not ...:
            named = {} if isinstance(validation, datasets.Dataset) else {"split": "validation"}
            held_out = measured(validation, **named)
        elif len(ids) > 1:
            held_out, ids = measured(self._splits["train"], episodes=ids[-1:]), ids[:-1]
        else:
            say("The data has one game, so none is held out and there is no accuracy to report.")
        return *_narrowed(method, loader, games, ids, ranks), held_out

    def _games(self, loader: partial[Loader[Any]]) -> dict[int, _Game]:
        """The training games, by id."""
        if self._splits["train"] is None:  # From its logs, so that only the chosen are built.
            return _logged(games_of(self.config, bundled_games([self.config]))["train"])
        store = loader(rank=0, world_size=1).store
        unknown = np.full(store.bounds.max(), np.nan)
        logprobs, rewards = (store.columns.get(n, unknown) for n in ("behaviour_logprob", "reward"))
        games = [
            _Game(np.exp(logprobs[first:end]).mean(), float(rewards[first:end].sum()))
            for first, end in store.bounds
        ]
        return dict(zip(store.episode_ids.tolist(), games, strict=True))


class TaskData:
    """A task's games, as `TrainingData`. None is held out: a policy is judged by its play."""

    config, is_new, by_gumbel = None, False, False

    def __init__(self, source: Data, config: str | None, task: str) -> None:
        self._source, self._task, self.columns = source, task, find_task(task).columns
        if config is not None:
            raise UsageError("A task names its own games. Leave out `config`.")

    def require(self, method: Method, name: str) -> None:
        find_task(self._task, method.needs(), f"The method {name}")
        method.refuse_changed("games", "spread", because="a task's games are fixed")

    def loaders(self, method: Method, ranks: Ranks) -> tuple[Method, Loader[Any], None]:
        games = _logged(chain(*find_task(self._task).logs.values()))
        loader = _sized(method, self._source, ranks, task=self._task)
        return *_narrowed(method, loader, games, list(games), ranks), None


def _logged(logs: Iterable[GameLog]) -> dict[int, _Game]:
    return {
        log.plan.episode_id: _Game(np.exp(log.behaviour_logprobs).mean(), log.score) for log in logs
    }


def _sized(method: Method, source: Any, ranks: Ranks, **options: Any) -> partial[Loader[Any]]:
    """The method's loader, for one rank's share of each batch."""
    loader = method.loader()
    size = ranks.share("windows in a batch", loader.keywords["batch_size"])
    options |= {"batch_size": size, "seed": method.seed, "frame_stack": FRAME_STACK}
    return partial(loader, source, **options)


def _narrowed(
    method: Method,
    loader: partial[Loader[Any]],
    games: dict[int, _Game],
    ids: list[int],
    ranks: Ranks,
) -> tuple[Method, Loader[Any]]:
    """The method as it is for the games that it takes out of `ids`, and the loader of those."""
    ids = _choose(ids, method, {episode: game.chance for episode, game in games.items()})
    method, ids = method.for_games({episode: games[episode].score for episode in ids})
    # With no choice to make, the bundled release is built whole and serves every later run.
    episodes = None if ids == list(games) else ids
    return method, loader(episodes=episodes, rank=ranks.rank, world_size=ranks.size)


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
