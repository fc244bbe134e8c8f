"""The games that an offline run trains on, and the ones that it is measured on."""

from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.batching.batch import Batch
from pong_mcts.batching.loader import Loader, make_loader
from pong_mcts.batching.sources import Sources, is_pair
from pong_mcts.dataset.bundled import bundled_games
from pong_mcts.dataset.configs import games_of
from pong_mcts.dataset.source import info
from pong_mcts.dataset.tasks import find_task, refuse_config
from pong_mcts.errors import DataError, check_choice, check_count
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import Ranks
from pong_mcts.search.gumbel import halving_schedule
from pong_mcts.search.mcts import MAX_SIMULATIONS
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS
from pong_mcts.train.method import Method

Data: TypeAlias = Sources | datasets.DatasetDict


class _Game(NamedTuple):
    """What choosing games and labels needs to know. NaN where the data does not say."""

    mean_probability: float  # Of its actions, under the behaviour policy.
    score: float
    by_gumbel: bool


class TrainingData:
    """One config of a dataset, or a task's games, before any of it is read.

    Args:
        config: If left out, `preferred`, or else the dataset's first.

    Attributes:
        config: `None` for a task or for data that is already loaded; for a list of sources, a list.
        columns: The columns that a method may read.
        manifest: Empty unless the data is one config of a folder, a Hub id or the bundled release.
    """

    def __init__(
        self, source: Data, config: str | None, preferred: str, task: str | None = None
    ) -> None:
        self._splits: dict[str, Any]
        self.config: Any
        self.task, self.manifest = task, dict[str, Any]()
        if task is not None:
            refuse_config(config)
            self._splits, self.config = {"train": source}, None
            self.columns = list(find_task(task).columns)
            return
        if is_pair(source) and config is None:
            source, config = cast(tuple[StrPath, str], source)
        if isinstance(source, datasets.Dataset):
            source = datasets.DatasetDict(train=source)
        if isinstance(source, datasets.DatasetDict):
            self._splits, self.config = dict(source), config
            check_choice("split", "train", self._splits)
            self.columns = source["train"].column_names
        elif isinstance(source, list | tuple):
            pairs = [item if isinstance(item, tuple) else (item, config) for item in source]
            parts = [TrainingData(item, named, preferred) for item, named in pairs]
            self.config = [part.config for part in parts]
            entries = [(part._splits["train"], part.config) for part in parts]
            self._splits = {"train": [entry if entry[1] else entry[0] for entry in entries]}
            self.columns = [
                c for p in parts[:1] for c in p.columns if all(c in q.columns for q in parts)
            ]
        else:
            self.manifest = info(cast(StrPath | None, source))
            configs = self.manifest["configs"]
            self.config = config or (preferred if preferred in configs else next(iter(configs)))
            check_choice("config", self.config, configs)
            if config is None and self.config != preferred:
                say(f"This data has no config `{preferred}`, so training takes `{self.config}`.")
            self._splits = dict.fromkeys(configs[self.config]["splits"], source)
            check_choice("split", "train", self._splits)
            self.columns = configs[self.config]["columns"]

    def require(self, method: Method, name: str) -> None:
        if self.task is not None:
            find_task(self.task, method.needs(), f"The method {name}")
            method.refuse_changed("games", "spread", because="a task's games are fixed")
        elif missing := [column for column in method.COLUMNS if column not in self.columns]:
            where = f"the config {self.config!r} of this data" if self.config else "this data"
            raise DataError(
                f"The method {name} needs the columns {missing}, which {where} lacks. "
                "Use another config, or `train bc`."
            )

    def loaders(
        self, method: Method, ranks: Ranks, **options: Any
    ) -> tuple[Method, Loader[Any], Loader[Batch] | None]:
        """The method for these games, this rank's part of its batches, and the held-out games.

        Args:
            options: Further arguments of the training loader.
        """
        games = self._games(method)
        if any(game.by_gumbel for game in games.values()):
            method = method.for_gumbel()
        ids, held_out = self._hold_out(method, list(games))
        ids = _choose(ids, method, {i: game.mean_probability for i, game in games.items()})
        method, ids = method.for_games({i: games[i].score for i in ids})
        size = ranks.share("windows in a batch", method.loader().keywords["batch_size"])
        options |= {"batch_size": size, "rank": ranks.rank, "world_size": ranks.size}
        # With no choice to make, the bundled release is built whole and serves every later run.
        options["episodes"] = None if ids == list(games) else ids
        make = self._loader(method, **options)
        wants_full_batches = make.keywords.pop("drop_last", False)
        train = make()
        full, rest = divmod(train.samples, size * ranks.size)
        # Batch norm, for one, cannot train on a last batch of a single sample.
        if full and rest and (wants_full_batches or (size > 1 and rest < 2 * ranks.size)):
            train = make(drop_last=True)
        return method, train, held_out

    def validation_loader(self, method: Method, **options: Any) -> Loader[Any]:
        """The method's own kind of batches, from a task's validation games."""
        make = self._loader(method, **options)
        make.keywords.pop("drop_last", None)
        return make(split="validation", seed=0)

    def _loader(self, method: Method, **options: Any) -> partial[Loader[Any]]:
        fixed = self._selection | {"seed": method.seed, "rank": 0, "world_size": 1}
        return partial(method.loader(), self._splits["train"], **fixed | options)

    @property
    def _selection(self) -> dict[str, Any]:
        named = {"task": self.task, "config": self.config}
        return {"frame_stack": FRAME_STACK} | {k: v for k, v in named.items() if isinstance(v, str)}

    def _hold_out(self, method: Method, ids: list[int]) -> tuple[list[int], Loader[Batch] | None]:
        """The games that are left to train on, and a loader that labels each held-out step once.

        Neighbouring rows are nearly the same, so only whole games are held out: the validation
        split, or else the last training game. A task trains on all of its games.
        """
        if self.task is not None:
            return ids, None
        options = {"burn_in": method.loader().keywords.get("burn_in", 0), **self._selection}
        make = partial(make_loader, batch_size=32, window=8, shuffle=False, rank=0, world_size=1)
        if (validation := self._splits.get("validation", ...)) is not ...:
            named: dict[str, Any] = (
                {} if isinstance(validation, datasets.Dataset) else {"split": "validation"}
            )
            return ids, make(validation, **options | named)
        if len(ids) > 1:
            return ids[:-1], make(self._splits["train"], episodes=ids[-1:], **options)
        say("The data has one game, so none is held out and there is no accuracy to report.")
        return ids, None

    def _games(self, method: Method) -> dict[int, _Game]:
        """The training games by id. Logs are read where there are any, so that nothing is built."""
        if self.task is not None:
            return dict(map(_logged, chain(*find_task(self.task).logs.values())))
        if self._splits["train"] is None:
            return dict(map(_logged, games_of(self.config, bundled_games([self.config]))["train"]))
        store = self._loader(method, drop_last=False)().store
        unknown = np.full(store.bounds.max(), np.nan)
        logprobs, rewards = (store.columns.get(n, unknown) for n in ("behaviour_logprob", "reward"))
        counts = store.columns.get("visit_counts") if "search_path" in store.columns else None
        games = [
            _Game(
                np.exp(logprobs[first:end]).mean(),
                float(rewards[first:end].sum()),
                counts is not None and _is_sequential_halving(counts[first:end]),
            )
            for first, end in store.bounds
        ]
        return dict(zip(store.episode_ids.tolist(), games, strict=True))


def _logged(log: GameLog) -> tuple[int, _Game]:
    by_gumbel = log.search is not None and _is_sequential_halving(log.search.visit_counts)
    return log.plan.episode_id, _Game(np.exp(log.behaviour_logprobs).mean(), log.score, by_gumbel)


def _is_sequential_halving(visit_counts: np.ndarray) -> bool:
    """Whether `[T, A]` come from Gumbel search, whose sorted counts are the same at every step."""
    simulations = int(visit_counts[0].sum())
    if not 1 < simulations <= MAX_SIMULATIONS:
        return False
    considered = np.bincount(halving_schedule(NUM_ACTIONS, simulations))
    pattern = (considered > np.arange(NUM_ACTIONS)[::-1, None]).sum(1)
    return bool((np.sort(visit_counts, axis=1) == pattern).all())


def _choose(ids: list[int], method: Method, probabilities: dict[int, float]) -> list[int]:
    """The games that `games` and `spread` ask for."""
    if method.games is None:
        method.refuse_changed("spread", because="all games are used")
        return ids
    check_count("games", method.games, 1, len(ids))
    if method.spread:
        return [ids[(2 * i + 1) * len(ids) // (2 * method.games)] for i in range(method.games)]
    first = ids[: method.games]
    if first != ids:
        note = f"Training on the first {len(first)} of {len(ids)} games, not a random sample."
        say(f"{note}{_noise_note(probabilities, first, ids)} `--spread` takes games from all over.")
    return first


def _noise_note(probabilities: dict[int, float], first: list[int], every: list[int]) -> str:
    some, all_ = (np.mean([probabilities[game] for game in ids]) for ids in (first, every))
    if not abs(some - all_) > 0.05:
        return ""
    return (
        f" They have {'less' if some > all_ else 'more'} noise (epsilon): their actions' mean "
        f"probability is {some:.2f}, against {all_:.2f} in all."
    )
