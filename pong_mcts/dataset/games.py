"""`Games`, and `open_games`: the only code that knows what a source, a config or a task means."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache, partial, reduce
from operator import add
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import datasets
import numpy as np

from pong_mcts.dataset.configs import (
    CONFIGS,
    bundled_games,
    default_config,
    games_of,
    with_frames,
    without_hidden_states,
)
from pong_mcts.dataset.game import Game, ReplayedGame, digest
from pong_mcts.dataset.source import (
    LOGS_FILE,
    LoadedRows,
    Source,
    check_has_games,
    find_source,
    games_in,
    is_imported,
    refuse_revision,
    stored_games,
)
from pong_mcts.dataset.tasks import TASKS, find_task
from pong_mcts.errors import DataError, UsageError, check_choice, check_count
from pong_mcts.game.log import GameLog
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say

IDS_APART = 1_000_000
MAX_NAMED_ROWS = 1_000_000  # That one call names by id and step.

OneSource: TypeAlias = "StrPath | Source | datasets.Dataset | Games | None"
Sources: TypeAlias = "OneSource | Sequence[OneSource | tuple[StrPath | None, str]]"
Integers: TypeAlias = int | Sequence[int] | np.ndarray


class Row(NamedTuple):
    """One step of a game."""

    game: Game
    step: int


class Games(Sequence[Game]):
    """Some games, each with its own id. Choosing games is a filter, and joining them is `+`.

    Attributes:
        whole: The games that they were chosen from.
        columns: The columns that all of those offer.
        steps: The sum of their lengths.
    """

    def __init__(self, games: Iterable[Game], whole: "Games | None" = None) -> None:
        self._games, self.whole = list(games), self if whole is None else whole
        self._by_id = {game.id: game for game in self}
        self.ids, self.steps = list(self._by_id), sum(game.length for game in self)
        kinds = list(dict.fromkeys(game.columns for game in self.whole))
        self.columns = tuple(c for kind in kinds[:1] for c in kind if all(c in k for k in kinds))
        for game in self:
            if self._by_id[game.id] is not game:
                raise DataError(f"Two games have the same id, {game.id}. Run `verify` on them.")

    def __len__(self) -> int:
        return len(self._games)

    def __getitem__(self, index: Any) -> Any:
        return self._games[index]

    def __iter__(self) -> Iterator[Game]:
        return iter(self._games)

    @property
    def task(self) -> str | None:
        """The task that they were opened from, if they are exactly its training games."""
        name = self[0].task if self else None
        is_it = name and self.ids == TASKS[name].games and all(g.task == name for g in self)
        return name if is_it else None

    @property
    def config(self) -> Any:
        """`None` for a task or a loaded `Dataset`. For joined sources, a list."""
        names = list({g.offset: None if g.task else g.config for g in self.whole}.values())
        return names if len(names) > 1 else names[0]

    @property
    def logs(self) -> list[GameLog]:
        """Empty for imported games, and for a loaded `Dataset`."""
        return [game.log for game in self if game.log is not None]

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

    def rows(
        self, episode_id: Integers, step: Integers, limit: int = MAX_NAMED_ROWS
    ) -> tuple[list[Row], tuple[int, ...]]:
        """The rows of ids and steps that broadcast together, flattened, and their shape.

        More than `limit` rows are refused before any of them is made.
        """
        _check_rows(max(len(v) if isinstance(v, range) else 0 for v in (episode_id, step)), limit)
        try:
            ids, steps = np.broadcast_arrays(episode_id, step)
        except ValueError:
            ids = steps = np.array(None)
        if ids.size and {ids.dtype.kind, steps.dtype.kind} - {"i", "u"}:
            raise UsageError(
                "episode_id and step must be whole numbers, or lists of one length; "
                f"got {episode_id!r:.60} and {step!r:.60}."
            )
        _check_rows(ids.size, limit)
        return list(map(self.row, ids.ravel().tolist(), steps.ravel().tolist())), ids.shape

    def where(self, is_wanted: Callable[[Game], bool]) -> "Games":
        return Games(filter(is_wanted, self), self.whole)

    def select(self, episodes: Iterable[int] | None) -> "Games":
        """The games with these ids, in their present order; all of them for `None`."""
        if episodes is None:
            return self
        is_list = isinstance(episodes, Iterable) and not isinstance(episodes, str)
        wanted, unknown = set[int](), set[int]()
        for number in map(np.asarray, episodes if is_list else [None]):  # A range may be huge.
            if number.ndim or number.dtype.kind not in "iuf" or number % 1:
                raise UsageError(f"episodes must be a list of episode ids, got {episodes!r:.80}.")
            (wanted if int(number) in self._by_id else unknown).add(int(number))
            if len(unknown) == 10:
                break
        if unknown:
            raise UsageError(
                f"Unknown episode ids {sorted(unknown)}. These {len(self)} games have the ids "
                f"{_as_ranges(self.ids)}."
            )
        if not wanted:
            raise UsageError("episodes is empty. Give some episode ids, or None for all.")
        return self.where(lambda game: game.id in wanted)

    def splits(self, config: str) -> "dict[str, Games]":
        """Those of them that each split of a config holds. Empty splits are left out."""
        return {split: Games(held) for split, held in games_of(config, self).items()}

    def only(self, columns: Iterable[str]) -> "Games":
        """The same games with only those of `columns` that they have, in that order."""
        names = tuple(name for name in columns if name in self.columns)
        return self._map(lambda game: replace(game, columns=names))

    def with_columns(self, columns: Collection[str]) -> "Games":
        """The same games with those of `columns` too that their sources have for the same rows."""
        if {*columns} <= {*self.columns}:
            return self
        for task in {game.task for game in self if game.task}:
            find_task(task, list(columns), "The loader")
        return self._map(lambda g: g.with_columns([c for c in columns if c not in g.columns]))

    def __add__(self, other: "Games") -> "Games":
        """These games and then the others, whose ids are raised by a million for each source."""
        if not all(0 <= game.id - game.offset < IDS_APART for game in (*self.whole, *other.whole)):
            raise DataError(f"To be joined, episode ids must be 0 to {IDS_APART - 1:,}.")
        added = self.whole[-1].offset + IDS_APART
        raised = other._map(lambda g: replace(g, id=g.id + added, offset=g.offset + added))
        return Games([*self, *raised], Games([*self.whole, *raised.whole]))

    def _map(self, change: Callable[[Game], Game]) -> "Games":
        return Games(map(change, self), None if self.whole is self else self.whole._map(change))


def _check_rows(count: int, limit: int) -> None:
    if count > limit:
        raise UsageError(
            f"episode_id and step name {count:,} rows, which exceeds the limit of {limit:,} for "
            "one call with these settings. Ask for fewer at once."
        )


def _as_ranges(ids: list[int]) -> str:
    runs = np.split(sorted(ids), np.flatnonzero(np.diff(sorted(ids)) > 1) + 1) if ids else []
    texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:10]) + (" and more" if len(texts) > 10 else "") or "none"


# While a method trains on a task, this is called with the games of each loader and each `load`.
CHECK_GAMES: ContextVar[Callable[[Games], None] | None] = ContextVar("check_games", default=None)


class Part(NamedTuple):
    """Where some games lie: in one split of one config. None of its rows has been read.

    Attributes:
        source: `None` for the bundled release.
        task, logs: A task's name, and those of its games that lie here, perhaps among others.
    """

    source: Source | None
    config: str
    split: str
    task: str | None = None
    logs: Sequence[GameLog] = ()

    @property
    def episodes(self) -> list[int]:
        return [log.plan.episode_id for log in self.logs]

    def lacks_its_task(self) -> bool:
        """Whether its source's logs show other games than its task's."""
        if self.source is None or self.task is None:
            return False
        config = config_to_read(self.source, self.config, hidden_states=False)
        there = self.source.logs_of(config, self.split) if config in _configs(self.source) else []
        known = {(log.plan.episode_id, log.checksum) for log in there}
        return any((log.plan.episode_id, log.checksum) not in known for log in self.logs)

    def games(self) -> Games:
        source, config, split, task, logs = self
        if source is None:
            logs = logs or games_of(config, bundled_games([config]))[split]
            names = (
                TASKS[task].columns if task else (*CONFIGS[config].columns, "episode_id", "step")
            )
            return replayed_games(logs, columns=dict.fromkeys(names), config=config, task=task)
        if task is None:
            return Games(stored_games(source, config, split).values())
        stored = stored_games(source, config_to_read(source, config, hidden_states=False), split)
        games = [stored[episode] for episode in self.episodes if episode in stored]
        if [game.length for game in games] != [len(log) for log in logs]:
            raise DataError(f"{source.name} lacks rows of its logged games. Run `verify`.")
        return Games(replace(g, config=config, task=task) for g in games).only(TASKS[task].columns)


def config_to_read(source: Source | None, config: str, hidden_states: bool) -> str:
    """Where `source` has a config's rows twice, the one with or without the hidden states."""
    light, held = without_hidden_states(config), _configs(source)
    return light if light in held and not (hidden_states and config in held) else config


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
        config: If left out, the one that a method would `prefer`, or else the source's default.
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
        games = source
    elif task is not None:
        offered = find_task(task, list(columns or ()), "The loader").columns
        games = games_at(find_parts(source, config, split, task, revision))
        columns = offered if columns is None else columns
    elif isinstance(source, list | tuple):
        pairs = (e if isinstance(e, tuple) and len(e) == 2 else (e, config) for e in source)
        entry = partial(open_games, split=split, all_splits=all_splits, revision=revision)
        games = _join([entry(e, config=name, columns=columns, prefer=prefer) for e, name in pairs])
    elif isinstance(source, datasets.Dataset):
        games = _loaded_games(source, config, split, revision)
    else:
        found = _find(source, revision)
        config = _choose_config(found, config, prefer)
        if split is None and all_splits:
            games = games_at([Part(found, config, name) for name in _splits(found, config)])
            games = Games(sorted(games, key=lambda game: game.id))
        else:
            games = games_at(find_parts(found, config, split))
    return games.with_columns(columns or ()).select(episodes)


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
    if isinstance(source, Games | datasets.Dataset | list | tuple) and not _is_pair(source):
        return train, None
    found, parts = train[0].source, []
    if task is None and "validation" in _splits(found, train.config):
        parts = [Part(found, train.config, "validation")]
    elif task is not None and TASKS[task].validation_logs:
        parts = _task_parts(task, found, "validation")
    if not parts or any(map(Part.lacks_its_task, parts)):
        return train, None
    return train, games_at(parts).with_columns(columns)


def find_parts(
    source: object,
    config: str | None,
    split: str | None,
    task: str | None = None,
    revision: str | None = None,
) -> list[Part]:
    """Where one split of a task lies, or of any config, also of one without frames."""
    split = split_name(split)
    if task is None:
        found = _find(source, revision)
        config = default_config(_configs(found)) if config is None else config
        check_choice("split", split, _splits(found, config))
        return [Part(found, config, split)]
    find_task(task)
    if config is not None:
        raise UsageError(f"A task names its own games. Leave out `config`, which is {config!r}.")
    if isinstance(source, datasets.Dataset | list | tuple):
        raise UsageError(
            "A task's games are checked against their logs, so its source must be one dataset "
            "folder or Hub id, or else left out."
        )
    parts = _task_parts(task, found := _find(source, revision), split)
    if found and (part := next(filter(Part.lacks_its_task, parts), None)):
        raise DataError(
            f"{found.name} does not hold the games of the task {task}: {len(part.logs)} "
            f"{part.split} game(s) of the release's `{part.config}`. Leave out the source, or use "
            "a folder that was built with `--config all`."
        )
    return parts


def split_name(split: object) -> str:
    """It may also be given as a `datasets.Split`, or be left out."""
    return "train" if split is None else str(split)


def _task_parts(task: str, source: Source | None, split: str) -> list[Part]:
    games = TASKS[task].logs_of(split).items()
    return [Part(source, config, logs[0].plan.split, task, logs) for config, logs in games]


def games_at(parts: Sequence[Part]) -> Games:
    return Games(game for part in parts for game in part.games())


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
    is_two = isinstance(source, tuple) and len(source) == 2
    return is_two and isinstance(name := cast(tuple[Any, Any], source)[1], str) and name in CONFIGS


def _find(source: object, revision: str | None) -> Source | None:
    """The dataset in a folder or under a Hub id; `None` for the bundled release."""
    if source is None:
        refuse_revision(revision, "the bundled release")
    return source if source is None or isinstance(source, Source) else find_source(source, revision)


def _configs(source: Source | None) -> Collection[str]:
    return CONFIGS if source is None else source.manifest["configs"]


def _splits(source: Source | None, config: Any) -> list[str]:
    check_choice("config", config, _configs(source))
    if source is None:
        return list(games_of(config, bundled_games([config])))
    return list(source.manifest["configs"][config]["splits"])


def _choose_config(source: Source | None, config: str | None, prefer: str | None) -> str:
    """`config` if it has frames. For `None`, one that has the games of `prefer`, or the default."""
    choices = with_frames(_configs(source))
    if source is not None and not choices:
        raise UsageError(f"{source.name} has no config that holds frames and steps.")
    if config is not None:
        check_choice("config", config, choices)
        return config
    if prefer is None or prefer in choices:
        return prefer or choices[0]
    held = {name: CONFIGS[name].games if name in CONFIGS else name for name in (*choices, prefer)}
    same = [name for name in choices if held[name] == held[prefer] and not CONFIGS[name].first]
    if not same and len({held[name] for name in choices}) > 1:
        raise UsageError(
            f"This data has no config `{prefer}`, which the method reads by default. Choose one of "
            f"{', '.join(choices)} with `config` (--config)."
        )
    return (same or choices)[0]


def _loaded_games(
    dataset: datasets.Dataset, config: str | None, split: str | None, revision: str | None
) -> Games:
    own_split = split_name(dataset.split)
    for name, asked, own in [
        ("config", config, dataset.info.config_name or "default"),
        ("split", split, own_split),
        ("revision", revision, None),
    ]:
        if asked not in (None, own):
            raise UsageError(
                f"{name}={asked!r} cannot choose from a Dataset that is already loaded, whose "
                f"{name} is {own!r}. Leave it out, or give the dataset's folder."
            )
    rows = LoadedRows(dataset)
    check_has_games(rows.columns)
    return Games(games_in([rows], split=own_split))


def replayed_games(logs: Iterable[GameLog], **fields: Any) -> Games:
    """The games of `logs`. `fields` are those of `ReplayedGame.of`."""
    return Games(ReplayedGame.of(log, **fields) for log in logs)


def logged_games(source: StrPath | None) -> Games:
    """Every game that a source has a log of, whatever its config, to be replayed."""
    if source is None:
        return replayed_games(bundled_games(list(CONFIGS)))
    found = find_source(source)
    if is_imported(found.manifest):
        raise DataError(
            f"{found.name} is imported data, which has no game logs and so cannot be replayed. "
            "Use a dataset that `build` or `collect` made."
        )
    return replayed_games(found.logs(), source=found)


def find_row(source: StrPath | None, episode_id: int, step: int) -> Row:
    """For repeated calls: a folder's logs are read again only if they change, a Hub id's never."""
    if not isinstance(source, str | os.PathLike | None):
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
