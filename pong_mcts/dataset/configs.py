"""The table of configs, and the games and weights that the package carries for them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pong_mcts.dataset.schema import BATCHED, DETAILED, OF_GAMES, features_of
from pong_mcts.errors import DataError, check_count
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import AGENTS, ASSETS, RELEASE_LOGS

if TYPE_CHECKING:
    from datasets import Features

    from pong_mcts.dataset.game import Game

EPISODES = "episodes"
REPLAY = "replay"
DETAILS = "details"
DETAILED_CONFIGS = "default", "light"  # Those whose rows `details` adds to.
ALL = "all"  # To `build`, it stands for every config.

Held = TypeVar("Held", GameLog, "Game")


@dataclass(frozen=True)
class Config:
    """Which games a config holds, and which of their columns.

    Attributes:
        holds: Its line in the card.
        games: The `config` in the plans of its games; `None` for a row a game, of all games.
        columns: Those that it has if its player can give them all.
        first: It holds only this many games, the first of `train`.
        png: False keeps frames as arrays.
        logs: The bundled file of its games.
        player: Its line in the card, if the dataset's own player did not play it.
        on_request: `build` makes it only when asked to.
    """

    holds: str
    games: str | None
    columns: tuple[str, ...]
    first: int | None = None
    png: bool = True
    logs: Path = RELEASE_LOGS
    player: str | None = None
    on_request: bool = False

    def features(self, among: Collection[str]) -> "Features":
        """Those of its columns that are `among` these, with their types."""
        return features_of([name for name in self.columns if name in among], self.png)


_FULL = tuple(name for name in BATCHED if name != "created_at_step")
_LIGHT = tuple(name for name in _FULL if name != "hidden_state")
CONFIGS = {
    "default": Config("the first player's games, with every column", "default", _FULL),
    "light": Config("the same rows without `hidden_state`", "default", _LIGHT),
    "mixed": Config(
        "games from near-perfect to near-random, for offline RL; no `hidden_state`", "mixed", _LIGHT
    ),
    EPISODES: Config("a row for each game of the other configs", None, tuple(OF_GAMES)),
    "Pong-v4-expert-MCTS": Config(
        "the first 8 training games of `default` in OpenDILab's layout: `observation` as a uint8 "
        "array, `action`, `hidden_state`",
        "default",
        ("observation", "action", "hidden_state"),
        first=8,
        png=False,
    ),
    "medium": Config(
        "games of an agent that wins about half of its points, with every column",
        "medium",
        _FULL,
        logs=ASSETS / "medium.parquet",
        player="the bundled agent `medium`, an early checkpoint of the self-taught agent",
        on_request=True,
    ),
    REPLAY: Config(
        "every game that the self-taught agent played while it learned, in order, until it was "
        "winning; it has `created_at_step`, and no `hidden_state`",
        REPLAY,
        (*_LIGHT, "created_at_step"),
        logs=ASSETS / "replay.parquet",
        player="the self-taught agent, with the weights that it had at each step",
        on_request=True,
    ),
    DETAILS: Config(
        "for each row of `light`: the console's RAM, the positions and scores read from it, and "
        "the search's prior and Q-values; no frames",
        "default",
        ("episode_id", "step", *DETAILED),
        on_request=True,
    ),
}


def with_frames(names: Iterable[str]) -> list[str]:
    """Those of a dataset's configs that have a row for each step, with its frame."""
    return [name for name in names if name not in (EPISODES, DETAILS)]


def default_config(names: Collection[str]) -> str:
    """The config of a dataset that is read when none is named: its first that has frames."""
    return next(iter(with_frames(names) or names))


def without_hidden_states(name: str) -> str:
    """The config that has the same rows as `name` but no hidden states; or else `name`."""
    return "light" if name == "default" else name


def games_of(name: str, games: Iterable[Held]) -> dict[str, list[Held]]:
    """Those of some games, or of their logs, that each split of a config holds. None is empty."""
    config, splits = CONFIGS[name], dict[str, list[Held]]()
    for game in games:
        place = game.plan if isinstance(game, GameLog) else game
        if config.games in (None, place.config):
            splits.setdefault(place.split if config.games else "train", []).append(game)
    if config.first is None:
        return splits
    return {"train": splits["train"][: config.first]} if "train" in splits else {}


def split_of(index: int) -> str:
    """Of every ten games, the first eight train, the ninth validates and the tenth tests."""
    return {8: "validation", 9: "test"}.get(index % 10, "train")


def logs_files(configs: Sequence[str]) -> list[Path]:
    """The bundled files with the logs of `configs`. `episodes` alone means the expert's."""
    wanted = [config.logs for name, config in CONFIGS.items() if name in configs and config.games]
    return list(dict.fromkeys(wanted or [RELEASE_LOGS]))


@cache
def read_bundled(path: Path) -> list[GameLog]:
    """The logs in a bundled file, which never changes."""
    return read_logs(path)


def held_games(logs: Sequence[GameLog], configs: Sequence[str]) -> list[GameLog]:
    """The games in `logs` that any of `configs` holds."""
    held = {id(log) for c in configs for games in games_of(c, logs).values() for log in games}
    if not held:
        raise DataError(f"The logs hold no games for the config {' or '.join(configs)}.")
    return [log for log in logs if id(log) in held]


def bundled_games(configs: Sequence[str], count: int | None = None) -> list[GameLog]:
    """The games that `configs` hold; or the first `count` of each player's."""
    groups = [held_games(read_bundled(path), configs) for path in logs_files(configs)]
    if count is not None:
        check_count("episodes", count, 1, max(map(len, groups)))
    return [log for logs in groups for log in logs[:count]]


@cache
def bundled_players() -> dict[str, Path]:
    """Each bundled player's weights, by the SHA-256 that its logs name."""
    return {sha256_file(path): path for path in AGENTS.values()}
