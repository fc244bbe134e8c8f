"""The table of the benchmark's tasks. Loaders read it, so it stands beside that of the configs.

A task's games and columns never change: scores are compared across papers by its name.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from pong_mcts.dataset.bundled import logs_files
from pong_mcts.dataset.configs import games_of
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.game.log import GameLog, read_logs

_OF_PLAY = (
    *("observation", "action", "reward", "terminated", "truncated"),
    *("episode_id", "step", "behaviour_logprob"),
)
_WITH_SEARCH = (*_OF_PLAY, "hidden_state", "visit_counts", "root_value", "search_path")


@dataclass(frozen=True)
class Task:
    """A fixed list of the release's games, and the columns of them that a method may read.

    Attributes:
        asks: The question that it puts to a method.
        takes: For each config, how many of its first training games.
        only_lost: It leaves out those of them that were won.
    """

    asks: str
    takes: Mapping[str, int]
    columns: tuple[str, ...] = _OF_PLAY
    only_lost: bool = False

    @cached_property
    def logs(self) -> dict[str, list[GameLog]]:
        """Its games' logs, by config, without a search that it withholds."""
        found = {}
        for config, count in self.takes.items():
            games = games_of(config, _bundled(*logs_files([config])))["train"][:count]
            found[config] = [
                log if "visit_counts" in self.columns else replace(log, search=None)
                for log in games
                if log.score < 0 or not self.only_lost
            ]
        return found

    @property
    def games(self) -> list[int]:
        """Their episode ids."""
        return [log.plan.episode_id for logs in self.logs.values() for log in logs]

    @property
    def hash(self) -> str:
        """Of the games, by their checksums, and of the columns."""
        games = [(log.plan.episode_id, log.checksum) for logs in self.logs.values() for log in logs]
        return hashlib.sha256(repr((games, self.columns)).encode()).hexdigest()[:16]


TASKS = {
    "expert": Task("can it clone?", {"default": 72}, _WITH_SEARCH),
    "expert-small": Task("how little is enough?", {"default": 8}, _WITH_SEARCH),
    "noisy": Task("can it ignore noise?", {"mixed": 72}),
    "medium": Task("can it pass its teacher?", {"medium": 40}),
    "replay": Task(
        "can it pass every game that it was shown?",
        {"replay": 48},
        (*_OF_PLAY, "created_at_step"),
        only_lost=True,
    ),
    "medium-expert": Task(
        "can it pick out a few good games among many poor ones?", {"default": 5, "medium": 40}
    ),
}


@cache
def _bundled(path: Path) -> list[GameLog]:
    return read_logs(path)


def find_task(name: str, needed: Sequence[str] = (), who: str = "This") -> Task:
    """The task `name`, which must offer the columns that `who` has `needed`."""
    check_choice("task", name, TASKS)
    if withheld := [column for column in needed if column not in TASKS[name].columns]:
        others = [other for other, task in TASKS.items() if {*needed} <= {*task.columns}]
        raise UsageError(
            f"{who} needs {', '.join(withheld)}, which the task {name} withholds. "
            + (f"Use one of: {', '.join(others)}." if others else "No task offers it all.")
        )
    return TASKS[name]
