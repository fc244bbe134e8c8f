"""The table of the benchmark's tasks. It is here, beside the configs, because loaders read it.

A task's games and columns never change: scores are compared across papers by its name.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pong_mcts.dataset.configs import games_of, logs_files
from pong_mcts.dataset.configs import read_bundled as _bundled
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.game.log import GameLog

_PLAY_COLUMNS = (
    *("observation", "action", "reward", "terminated", "truncated"),
    *("episode_id", "step", "behaviour_logprob"),
)
_WITH_SEARCH = (*_PLAY_COLUMNS, "hidden_state", "visit_counts", "root_value", "search_path")


@dataclass(frozen=True)
class Task:
    """A fixed list of the release's games, and the columns of them that a method may read.

    Attributes:
        asks: The question that it asks of a method.
        takes: For each config, how many of its first training games the task uses.
        only_lost: Whether it leaves out the games that were won.
    """

    asks: str
    takes: Mapping[str, int]
    columns: tuple[str, ...] = _PLAY_COLUMNS
    only_lost: bool = False

    @cached_property
    def logs(self) -> dict[str, list[GameLog]]:
        """Its training games' logs, by config, without search results if it withholds them."""
        return {
            config: [
                self.offered(log)
                for log in _splits(config)["train"][:count]
                if log.score < 0 or not self.only_lost
            ]
            for config, count in self.takes.items()
        }

    @cached_property
    def validation_logs(self) -> dict[str, list[GameLog]]:
        """Its validation games' logs, by config: one game for every eight training games.

        `replay` has no validation split, so it uses the games that it does not train on: the won
        ones among its first 48, and the lost ones after those.
        """
        found = {}
        for config, count in self.takes.items():
            splits = _splits(config)
            games = splits.get("validation", [])[: math.ceil(count / 8)]
            if self.only_lost and not games:
                games = [g for i, g in enumerate(splits["train"]) if (g.score < 0) == (i >= count)]
            if games:
                found[config] = [self.offered(log) for log in games]
        return found

    def logs_of(self, split: str) -> dict[str, list[GameLog]]:
        """`logs` or `validation_logs`, by the split's name."""
        if split == "train":
            return self.logs
        if split == "validation" and self.validation_logs:
            return self.validation_logs
        raise UsageError(
            f"A task names its own games, and this one has no split {split!r}. Choose from: "
            f"train{', validation' if self.validation_logs else ''}."
        )

    def offered(self, log: GameLog) -> GameLog:
        """`log` without the search's results, if the task withholds them."""
        return log if "visit_counts" in self.columns else replace(log, search=None)

    @property
    def validation_games(self) -> list[int]:
        """The episode ids of its validation games, on which no task trains."""
        return [log.plan.episode_id for logs in self.validation_logs.values() for log in logs]

    @property
    def games(self) -> list[int]:
        """The episode ids of its training games."""
        return [log.plan.episode_id for logs in self.logs.values() for log in logs]

    @property
    def hash(self) -> str:
        """A hash of the training games' checksums and of the columns."""
        games = [(log.plan.episode_id, log.checksum) for logs in self.logs.values() for log in logs]
        return hashlib.sha256(repr((games, self.columns)).encode()).hexdigest()[:16]


TASKS = {
    "expert": Task("Can the method imitate an expert?", {"default": 72}, _WITH_SEARCH),
    "expert-small": Task("How little data is enough?", {"default": 8}, _WITH_SEARCH),
    "noisy": Task("Can it ignore random actions?", {"mixed": 72}),
    "medium": Task("Can it beat the player of its data?", {"medium": 40}),
    "replay": Task(
        "Can it win after seeing only lost games?",
        {"replay": 48},
        (*_PLAY_COLUMNS, "created_at_step"),
        only_lost=True,
    ),
    "medium-expert": Task(
        "Can it pick out a few good games among many poor ones?", {"default": 5, "medium": 40}
    ),
}


def _splits(config: str) -> dict[str, list[GameLog]]:
    return games_of(config, _bundled(*logs_files([config])))


def find_task(name: str, needed: Sequence[str] = (), who: str = "This") -> Task:
    """The task `name`, which must offer the columns `needed`. `who` starts the error message."""
    check_choice("task", name, TASKS)
    if withheld := [column for column in needed if column not in TASKS[name].columns]:
        others = [other for other, task in TASKS.items() if {*needed} <= {*task.columns}]
        way_out = "No task has all of these columns. Leave out the task, and name a config."
        raise UsageError(
            f"{who} needs {', '.join(withheld)}, which the task {name} withholds. "
            + (f"Use one of: {', '.join(others)}." if others else way_out)
        )
    return TASKS[name]
