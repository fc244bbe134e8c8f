"""`Games`, and `open_games`: the only code that knows what a source, a config or a task means."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from operator import add
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.dataset.configs import (
    CONFIGS,
    DETAILS,
    EPISODES,
    bundled_games,
    games_of,
    without_hidden_states,
)
from pong_mcts.dataset.game import Game, ReplayedGame, digest
from pong_mcts.dataset.schema import COLUMNS, columns_of
from pong_mcts.dataset.source import (
    LOGS_FILE,
    Source,
    find_source,
    is_imported,
    refuse_revision,
)
from pong_mcts.dataset.tables import LoadedRows, check_has_games, find_games, stored_games
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say

IDS_APART = 1_000_000
_DETAILS = [name for name, column in COLUMNS.items() if not column.batched]

OneSource: TypeAlias = "StrPath | datasets.Dataset | Games | None"
Sources: TypeAlias = "OneSource | Sequence[OneSource | tuple[StrPath | None, str]]"
Integers: TypeAlias = int | Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Part:
    """One split of one config of one source, before any of its rows is read.

    Attributes:
        source: `None` for the bundled release.
        config: `None` for a loaded `Dataset`.
        task, logs: A task's name, and those of its games that lie here, perhaps among others.
        added: What was added to its episode ids when it was joined to other sources.
    """

    source: Source | LoadedRows | None
    config: str | None
    split: str
    task: str | None = None
    logs: Sequence[GameLog] = ()
    added: int = 0

    def config_to_read(self, hidden_states: bool) -> str:
        """The config with its frames. Where two have its rows, hidden states decide."""
        assert self.config is not None
        if self.task is None and self.config != DETAILS:
            return self.config
        whole = "default" if self.config == DETAILS else self.config
        choices = [whole, without_hidden_states(whole)][:: 1 if hidden_states else -1]
        return next((name for name in choices if name in _configs(self.source)), choices[0])

    def lacks_its_task(self) -> bool:
        """Whether its source's logs show other games than its task's."""
        if not isinstance(self.source, Source):
            return False
        config = self.config_to_read(hidden_states=False)
        there = self.source.logs_of(config, self.split) if config in _configs(self.source) else []
        known = {(log.plan.episode_id, log.checksum) for log in there}
        return any((log.plan.episode_id, log.checksum) not in known for log in self.logs)

    def games(self, columns: Collection[str] | None) -> Sequence[Game]:
        """Its games, with the extra `columns` if they can be had. See `open_games`."""
        if isinstance(self.source, LoadedRows):
            check_has_games(self.source.columns)
            return find_games([self.source], split=self.split)
        offered = TASKS[self.task].columns if self.task else tuple(COLUMNS)
        config = self.config_to_read("hidden_state" in (offered if columns is None else columns))
        details = [name for name in _DETAILS if name in (columns or ()) and name in offered]
        details = details if config in ("default", "light") else []
        if self.source is None:
            logs = self.logs or games_of(config, bundled_games([config]))[self.split]
            names = offered if self.task else (*columns_of(config), "episode_id", "step", *details)
            return [ReplayedGame.of(log, dict.fromkeys(names), config=config) for log in logs]
        games = stored_games(self.source, config, self.split, details)
        if not self.task:
            return games
        logs_by_id = {log.plan.episode_id: log for log in self.logs}
        games = [replace(g, task_log=logs_by_id[g.id]) for g in games if g.id in logs_by_id]
        if [game.length for game in games] != [len(log) for log in self.logs]:
            raise DataError(f"{self.source.name} lacks rows of its logged games. Run `verify`.")
        return Games(games).only(offered)


class Row(NamedTuple):
    """One step of a game."""

    game: Game
    step: int


class Games(Sequence[Game]):
    """Some games, each with its own id. Choosing games is a filter, and joining them is `+`.

    Attributes:
        parts: What they were opened from.
        whole: The games that they were chosen from.
        columns: The columns that all of them offer.
    """

    def __init__(
        self, games: Iterable[Game], parts: Sequence[Part] = (), whole: "Games | None" = None
    ) -> None:
        self._games, self.parts, self._whole = list(games), tuple(parts), whole
        self._by_id = {game.id: game for game in self._games}
        kinds = list(dict.fromkeys(game.columns for game in whole or self._games))
        self.columns = tuple(c for kind in kinds[:1] for c in kind if all(c in k for k in kinds))
        if len(self._by_id) < len(self._games):
            twice = next(game.id for game in self._games if self._by_id[game.id] is not game)
            raise DataError(f"Two games have the same id, {twice}. Run `verify` on the dataset.")

    def __len__(self) -> int:
        return len(self._games)

    def __getitem__(self, index: Any) -> Any:
        return self._games[index]

    def __iter__(self) -> Iterator[Game]:
        return iter(self._games)

    @property
    def whole(self) -> "Games":
        return self if self._whole is None else self._whole

    @property
    def ids(self) -> list[int]:
        return list(self._by_id)

    @property
    def steps(self) -> int:
        return sum(game.length for game in self)

    @property
    def task(self) -> str | None:
        """The task that they were opened as, unless other games were joined to them."""
        return None if not self.parts or self.parts[-1].added else self.parts[0].task

    @property
    def config(self) -> Any:
        """`None` for a task or a loaded `Dataset`. For joined sources, a list."""
        names = list({p.added: None if p.task else p.config for p in self.parts}.values())
        return names if len(names) > 1 else next(iter(names), None)

    @property
    def key(self) -> str:
        """A hash of the games' ids and of their columns' content."""
        games = progress_bar("Hashing the data", None, "game", iterable=self, delay=PATIENCE)
        return digest(*(replace(game, columns=self.columns).key for game in games))

    def get(self, episode_id: int) -> Game:
        """The game with this id."""
        check_count("episode_id", episode_id, 0)
        if episode_id not in self._by_id:
            name = self[0].source.name if self and self[0].source else "The bundled release"
            raise UsageError(
                f"{name} has no logged game {episode_id}. "
                f"Its episode ids are {_as_ranges(self.ids)}."
            )
        return self._by_id[episode_id]

    def row(self, episode_id: int, step: int) -> Row:
        game = self.get(episode_id)
        check_count(f"A step of game {episode_id}", step, 0, game.length - 1)
        return Row(game, step)

    def rows(self, episode_id: Integers, step: Integers) -> tuple[list[Row], tuple[int, ...]]:
        """The rows of ids and steps that broadcast together, flattened, and their shape."""
        try:
            ids, steps = np.broadcast_arrays(episode_id, step)
        except ValueError:
            raise UsageError(
                "episode_id and step must be numbers, or lists of one length."
            ) from None
        if ids.size and {ids.dtype.kind, steps.dtype.kind} - {"i", "u"}:
            raise UsageError(
                "episode_id and step must be whole numbers or lists of them, "
                f"got {episode_id!r:.60} and {step!r:.60}."
            )
        return list(map(self.row, ids.ravel().tolist(), steps.ravel().tolist())), ids.shape

    def where(self, is_wanted: Callable[[Game], bool]) -> "Games":
        return Games(filter(is_wanted, self), self.parts, self.whole)

    def select(self, episodes: Iterable[int] | None) -> "Games":
        """The games with these ids, in their present order; all of them for `None`."""
        if episodes is None:
            return self
        ids = _as_ids(episodes)
        if unknown := sorted(ids - self._by_id.keys()):
            raise UsageError(
                f"Unknown episode ids {unknown[:10]}. These {len(self)} games have the ids "
                f"{_as_ranges(self.ids)}."
            )
        return self.where(lambda game: game.id in ids)

    def only(self, columns: Iterable[str]) -> "Games":
        """The same games with only those of `columns` that they have, in that order."""
        names = tuple(name for name in columns if name in self.columns)
        return self._changed(lambda game: replace(game, columns=names), self.parts)

    def with_columns(self, columns: Collection[str]) -> "Games":
        """The same games with `columns` too, where another config of their source has them."""
        if self.task is not None:
            find_task(self.task, list(columns), "The loader")
        if not self.parts or {*columns} <= {*self.columns}:
            return self
        return _open(self.parts, [*self.columns, *columns]).select(self.ids)

    def __add__(self, other: "Games") -> "Games":
        """These games and then the others, whose ids are raised by a million for each source."""
        sources = max((part.added for part in self.parts), default=0) // IDS_APART + 1
        for games in (self, other):
            is_joined = games.parts and games.parts[-1].added
            if not is_joined and not all(0 <= i < IDS_APART for i in games.whole.ids):
                raise DataError(f"To be joined, episode ids must be 0 to {IDS_APART - 1:,}.")
        added = sources * IDS_APART
        parts = [*self.parts, *(replace(part, added=part.added + added) for part in other.parts)]
        raised = other._changed(lambda g: replace(g, id=g.id + added, offset=g.offset + added), ())
        return Games([*self, *raised], parts, Games([*self.whole, *raised.whole], parts))

    def _changed(self, change: Callable[[Game], Game], parts: Sequence[Part]) -> "Games":
        whole = None if self._whole is None else self._whole._changed(change, parts)
        return Games(map(change, self), parts, whole)


def _as_ids(episodes: Any) -> set[int]:
    listed = isinstance(episodes, Iterable) and not isinstance(episodes, str)
    ids = np.asarray(list(episodes) if listed else [""])
    if len(ids) == 0:
        raise UsageError("episodes is empty. Give some episode ids, or None for all.")
    if ids.ndim != 1 or ids.dtype.kind not in "iuf" or (ids % 1).any():
        raise UsageError(f"episodes must be a list of episode ids, got {episodes!r:.80}.")
    return set(ids.astype(int).tolist())


def _as_ranges(ids: list[int]) -> str:
    runs = np.split(sorted(ids), np.flatnonzero(np.diff(sorted(ids)) > 1) + 1) if ids else []
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:10]) + (" and more" if len(texts) > 10 else "") or "none"


def open_games(
    source: Sources = None,
    *,
    config: str | None = None,
    split: str | None = None,
    task: str | None = None,
    revision: str | None = None,
    episodes: Iterable[int] | None = None,
    columns: Collection[str] | None = None,
    all_splits: bool = False,
    prefer: str | None = None,
) -> Games:
    """The games that a public function's arguments name. Nothing is built or replayed yet.

    Args:
        source: A dataset folder, a Hub id, a `datasets.Dataset`, `Games`, `None` for the bundled
            release, a pair `(source, config)`, or a list of those.
        config: If left out, `prefer` if the source has it, or else its first that has frames.
        split: If left out, `train`; or with `all_splits`, every split, in the order of the ids.
        columns: The columns that are needed beyond a batch's usual ones. They are fetched from
            `details` if necessary. If left out, the games have all that their config or task has.
    """
    if _is_pair(source) and config is None:
        source, config = cast(tuple[StrPath | None, str], source)
    if isinstance(source, Games):
        if (config, split, task, revision) != (None,) * 4:
            raise UsageError(
                "These games are already chosen. Leave out config, split, task and revision."
            )
        return source.with_columns(columns or ()).select(episodes)
    if task is not None:
        find_task(task, list(columns or ()), "The loader")
        return _open(task_parts(task, source, config, split, revision), columns).select(episodes)
    if isinstance(source, list | tuple):
        pairs = (e if isinstance(e, tuple) and len(e) == 2 else (e, config) for e in source)
        entry = partial(open_games, split=split, revision=revision, columns=columns, prefer=prefer)
        return _join([entry(item, config=name) for item, name in pairs]).select(episodes)
    if isinstance(source, datasets.Dataset):
        return _open([_loaded_part(source, config, split, revision)], columns).select(episodes)

    found = _find(source, revision)
    config = _choose_config(found, config, prefer, takes_details=columns is not None)
    splits = _splits(found, Part(found, config, "train").config_to_read(False))
    if split is None and all_splits:
        games = _open([Part(found, config, name) for name in splits], columns)
        return Games(sorted(games, key=lambda game: game.id), games.parts).select(episodes)
    check_choice("split", split := "train" if split is None else split, splits)
    return _open([Part(found, config, split)], columns).select(episodes)


def open_training_games(
    source: "Sources | datasets.DatasetDict",
    *,
    config: str | None = None,
    task: str | None = None,
    prefer: str = "default",
    columns: Collection[str] = (),
) -> tuple[Games, Games | None]:
    """The games to train on, and those of the validation split if a single source has one."""
    open_ = partial(open_games, config=config, task=task, prefer=prefer, columns=columns)
    if isinstance(source, datasets.DatasetDict):
        check_choice("split", "train", source)
        held_out = source.get("validation")
        return open_(source["train"]), None if held_out is None else open_(held_out)
    train = open_(source)
    if isinstance(source, Games) or (isinstance(source, list | tuple) and not _is_pair(source)):
        return train, None
    part, parts = train.parts[0], []
    if task is not None and TASKS[task].validation_logs:
        parts = _task_parts(task, part.source, "validation")
    elif (
        task is None and part.config and "validation" in _splits(part.source, str(train[0].config))
    ):
        parts = [replace(part, split="validation")]
    is_there = parts and not any(part.lacks_its_task() for part in parts)
    return train, _open(parts, columns) if is_there else None


def _open(parts: Sequence[Part], columns: Collection[str] | None) -> Games:
    games = [
        replace(g, id=g.id + part.added, offset=part.added, task=part.task)
        for part in parts
        for g in part.games(columns)
    ]
    return Games(games, parts)


def _join(entries: list[Games]) -> Games:
    if not entries:
        raise UsageError("The list of sources is empty.")
    games = reduce(add, entries)
    check_has_games(games.columns)
    some = {name for entry in entries for name in entry.columns}
    if dropped := sorted(some - {*games.columns, "hidden_state"}):
        say(f"Only some of the sources have {', '.join(dropped)}, so the batches will not.")
    return games


def _is_pair(source: object) -> bool:
    """Whether it is `(source, config)`, and not two sources."""
    return (
        isinstance(source, tuple)
        and len(source) == 2
        and isinstance(source[1], str)
        and source[1] in CONFIGS
    )


def _find(source: object, revision: str | None = None) -> Source | None:
    """The dataset in a folder or under a Hub id; `None` for the bundled release."""
    if source is None:
        refuse_revision(revision, "the bundled release")
        return None
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "source must be a dataset folder, a Hub id, one unstreamed split or a list of those; "
            f"got {type(source).__name__}."
        )
    return find_source(source, revision)


def _configs(source: object) -> Collection[str]:
    return source.manifest["configs"] if isinstance(source, Source) else CONFIGS


def _splits(source: object, config: str) -> list[str]:
    check_choice("config", config, _configs(source))
    if isinstance(source, Source):
        return list(source.manifest["configs"][config]["splits"])
    return list(games_of(config, bundled_games([config])))


def _choose_config(
    source: Source | None, config: str | None, prefer: str | None, takes_details: bool
) -> str:
    choices = [name for name in _configs(source) if name not in (EPISODES, DETAILS)]
    if source is not None and not choices:
        raise UsageError(f"{source.name} has no config that holds frames and steps.")
    if config is None:
        config = prefer if prefer in choices else choices[0]
        if prefer not in (None, config):
            say(f"This data has no config `{prefer}`, so training takes `{config}`.")
    if config == EPISODES and takes_details:
        check_has_games(columns_of(EPISODES))
    if not (config == DETAILS and takes_details):
        check_choice("config", config, choices)
    return str(config)


def _loaded_part(
    dataset: datasets.Dataset, config: str | None, split: str | None, revision: str | None
) -> Part:
    own_config, own_split = dataset.info.config_name, dataset.split and str(dataset.split)
    for name, asked, own, default in [
        ("config", config, own_config, "default"),
        ("split", split, own_split, "train"),
        ("revision", revision, None, None),
    ]:
        if asked not in (None, own or default):
            known = f", and this one's {name} is {own!r}" if own else ""
            raise UsageError(
                f"{name}={asked!r} cannot choose from a Dataset that is already loaded{known}. "
                "Leave it out, or give the dataset's folder."
            )
    return Part(LoadedRows(dataset), None, own_split or "train")


def find_part(source: StrPath | None, config: str, split: str, revision: str | None) -> Part:
    """One split of any config, also of one without frames."""
    found = _find(source, revision)
    check_choice("split", split, _splits(found, config))
    return Part(found, config, split)


def task_parts(
    task: str, source: object, config: str | None, split: str | None, revision: str | None
) -> list[Part]:
    """Where the games of one split of a task lie, in the release or in a copy of it."""
    find_task(task)
    if config is not None:
        raise UsageError(f"A task names its own games. Leave out `config`, which is {config!r}.")
    if not (source is None or isinstance(source, str | os.PathLike)):
        raise UsageError(
            "A task's games are checked against their logs, so its source must be one dataset "
            "folder or Hub id, or else left out."
        )
    found = _find(source, revision)
    parts = _task_parts(task, found, "train" if split is None else split)
    if found and (part := next(filter(Part.lacks_its_task, parts), None)):
        raise DataError(
            f"{found.name} does not hold the games of the task {task}: {len(part.logs)} "
            f"{part.split} game(s) of the release's `{part.config}`. Leave out the source, or use "
            "a folder from `pong-mcts build --config all`."
        )
    return parts


def _task_parts(task: str, source: Source | LoadedRows | None, split: str) -> list[Part]:
    games = TASKS[task].logs_of(split).items()
    return [Part(source, config, logs[0].plan.split, task, logs) for config, logs in games]


def logged_games(source: StrPath | None) -> Games:
    """Every game that a source has a log of, whatever its config, to be replayed."""
    if source is None:
        return Games(map(ReplayedGame.of, bundled_games(list(CONFIGS))))
    found = find_source(source)
    if is_imported(found.manifest):
        raise DataError(
            f"{found.name} is imported data, which has no game logs and so cannot be replayed. "
            "Use a dataset from `pong-mcts build` or `collect`."
        )
    return Games(ReplayedGame.of(log, source=found) for log in found.logs())


def find_row(source: StrPath | None, episode_id: int, step: int) -> Row:
    """For repeated calls: a folder's logs are read again only if they change, a Hub id's never."""
    if source is not None and not isinstance(source, str | os.PathLike):
        return logged_games(source).row(episode_id, step)  # It refuses such a source.
    source = Path(source) if isinstance(source, os.PathLike) else source  # A Path is hashable.
    version = None
    if source is not None and (file := Path(source).expanduser() / LOGS_FILE).is_file():
        stat = file.stat()
        version = file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns
    return _cached_games(source, version).row(episode_id, step)


@lru_cache(maxsize=8)
def _cached_games(source: str | Path | None, version: object) -> Games:
    return logged_games(source)
