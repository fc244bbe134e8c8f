"""The games and weights that the package carries."""

from collections.abc import Sequence
from pathlib import Path

from pong_mcts.dataset.configs import CONFIGS, games_of
from pong_mcts.errors import DataError, check_count
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import AGENTS, RELEASE_LOGS

# Each player's weights, by the SHA-256 that its logs name.
Players = dict[str, Path]


def logs_files(configs: Sequence[str]) -> list[Path]:
    """Those that hold the games of `configs`. `episodes` alone stands for the expert's."""
    wanted = [config.logs for name, config in CONFIGS.items() if name in configs and config.games]
    return list(dict.fromkeys(wanted or [RELEASE_LOGS]))


def held_games(logs: Sequence[GameLog], configs: Sequence[str]) -> list[GameLog]:
    """Those that any of `configs` holds."""
    held = {id(log) for c in configs for games in games_of(c, logs).values() for log in games}
    if not held:
        raise DataError(f"The logs hold no games for the config {' or '.join(configs)}.")
    return [log for log in logs if id(log) in held]


def bundled_games(configs: Sequence[str], count: int | None = None) -> list[GameLog]:
    """The games that `configs` hold; or the first `count` of each player's."""
    groups = [held_games(read_logs(path), configs) for path in logs_files(configs)]
    if count is not None:
        check_count("episodes", count, 1, max(map(len, groups)))
    return [log for logs in groups for log in logs[:count]]


def bundled_players() -> Players:
    return {sha256_file(path): path for path in AGENTS.values()}
