"""The games and weights that the package carries."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from pong_mcts.dataset.configs import CONFIGS, games_of
from pong_mcts.errors import DataError, check_count
from pong_mcts.game.log import GameLog, read_logs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.progress import say
from pong_mcts.spec import AGENTS, RELEASE_LOGS

# Each player's weights, by the SHA-256 that its logs name.
Players = dict[str, Path]


def logs_files(configs: Sequence[str]) -> list[Path]:
    """The bundled files with the logs of `configs`. `episodes` alone means the expert's."""
    wanted = [config.logs for name, config in CONFIGS.items() if name in configs and config.games]
    return list(dict.fromkeys(wanted or [RELEASE_LOGS]))


def held_games(logs: Sequence[GameLog], configs: Sequence[str]) -> list[GameLog]:
    """The games in `logs` that any of `configs` holds."""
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


def say_what_is_left_out(configs: Sequence[str], logs: Sequence[GameLog]) -> None:
    """Say how each config of the release differs from the whole of it, if it has only `logs`."""
    every = bundled_games(configs)
    for config in configs:
        whole, part = games_of(config, every), games_of(config, logs)
        some, all_ = ([log for games in s.values() for log in games] for s in (part, whole))
        if not CONFIGS[config].games or len(some) == len(all_):
            continue
        if not some:
            say(
                f"`{config}` is left out, because none of its games is among the first. "
                f"To get its first games, build it alone: --config {config}."
            )
            continue
        notes = [f"`{config}` has only the first {len(some)} of its {len(all_)} games."]
        if missing := [split for split in whole if split not in part]:
            notes.append(f"It has no {' or '.join(missing)} split.")
        if (epsilon := epsilon_range(some)) != epsilon_range(all_):
            noise = "no noise" if epsilon == "0" else "less varied noise"
            notes.append(
                f"This part has {noise}: its probability of a random action (epsilon) is "
                f"{epsilon}, and the whole config's is {epsilon_range(all_)}."
            )
        means = [fmean(log.score for log in games) for games in (some, all_)]
        if abs(means[0] - means[1]) > 2:
            notes.append("Its mean return is {:.1f}, against {:.1f} for all.".format(*means))
        say(" ".join(notes))


def epsilon_range(logs: Sequence[GameLog]) -> str:
    """The games' probability of a random action, as text for a message."""
    lowest, highest = (pick(log.plan.epsilon for log in logs) for pick in (min, max))
    return f"{lowest:g}" if lowest == highest else f"{lowest:g} to {highest:g}"


@cache
def bundled_players() -> Players:
    return {sha256_file(path): path for path in AGENTS.values()}
