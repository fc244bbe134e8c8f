"""The table of configs. The schema, the card, `build`, `verify` and the loaders all read it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pong_mcts.game.log import GameLog

EPISODES = "episodes"
REPLAY = "replay"
UPSTREAM = "Pong-v4-expert-MCTS"


@dataclass(frozen=True)
class Config:
    """Which games a config holds, and which of their columns.

    Attributes:
        holds: Its line in the card.
        games: The `config` in the plans of its games; `None` for a row a game, of all games.
        without: The columns of a step that it leaves out.
        only: Its columns, if it has only these.
        first: It holds only this many games, the first of `train`.
        png: False keeps frames as arrays.
    """

    holds: str
    games: str | None
    without: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None
    first: int | None = None
    png: bool = True


_LIGHT = ("hidden_state",)
CONFIGS = {
    "default": Config("the player's games, with every column", "default"),
    "light": Config("the same rows without `hidden_state`", "default", _LIGHT),
    "mixed": Config(
        "games from near-perfect to near-random, for offline RL; no `hidden_state`", "mixed", _LIGHT
    ),
    EPISODES: Config("a row for each game of the other configs", None),
    UPSTREAM: Config(
        "the first 8 training games of `default` in OpenDILab's layout: `observation` as a uint8 "
        "array, `action`, `hidden_state`",
        "default",
        only=("observation", "action", "hidden_state"),
        first=8,
        png=False,
    ),
}


def without_hidden_states(name: str) -> str:
    """The config that has the same rows as `name` but no hidden states; or else `name`."""
    for other, config in CONFIGS.items():
        if name in CONFIGS and config == replace(CONFIGS[name], holds=config.holds, without=_LIGHT):
            return other
    return name


def games_of(name: str, logs: Sequence[GameLog]) -> dict[str, list[GameLog]]:
    """The games that each split of a config holds. Empty splits are left out."""
    config, splits = CONFIGS[name], dict[str, list[GameLog]]()
    for log in logs:
        if config.games in (None, log.plan.config):
            splits.setdefault(log.plan.split if config.games else "train", []).append(log)
    if config.first is None:
        return splits
    return {"train": splits["train"][: config.first]} if "train" in splits else {}


def split_of(index: int) -> str:
    """Of every ten games, the first eight train, the ninth validates and the tenth tests."""
    return {8: "validation", 9: "test"}.get(index % 10, "train")
