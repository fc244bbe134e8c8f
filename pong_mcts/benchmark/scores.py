"""One run's score on a task, and the file that keeps it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pong_mcts.errors import DataError, check_format_version, summary
from pong_mcts.game.evaluate import Evaluation
from pong_mcts.runtime.files import write_atomically
from pong_mcts.spec import FORMAT_VERSIONS, MAX_NOOPS, MAX_STEPS

SCORES = "scores"  # A run's folder of them.
_MAX_BYTES = 4 * 2**20


class Trial(NamedTuple):
    """The games that a policy is scored on. The defaults are the benchmark's."""

    protocol: str = "sticky"
    episodes: int = MAX_NOOPS
    seed: int = 0
    max_steps: int = MAX_STEPS

    def __str__(self) -> str:
        cut = f", cut at {self.max_steps:,} steps" * (self.max_steps != MAX_STEPS)
        return f"{self.episodes} games of the protocol {self.protocol} (seed {self.seed}{cut})"

    def file(self, run: Path) -> Path:
        return run / SCORES / f"{'-'.join(map(str, self))}.json"


class Entry(BaseModel):
    """Whose score it is.

    Attributes:
        method: Its name, and the settings that are not its defaults.
        seed: The training's.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    method: str
    task: str
    task_hash: str
    seed: int


class Score(Entry):
    """A run's returns.

    Attributes:
        seconds: How long the training took, if that is known.
        record: The run's `run.json`, for a score that is kept apart from its run.
    """

    trial: Trial
    returns: list[float] = Field(min_length=1)
    seconds: float | None = None
    record: dict[str, Any] | None = None

    @classmethod
    def of(cls, entry: Entry, trial: Trial, played: Evaluation, seconds: float | None) -> "Score":
        return cls(**dict(entry), trial=trial, returns=played.returns, seconds=seconds)

    def write(self, path: Path) -> None:
        """As JSON with one field on each line, so that the returns do not take 30."""
        fields = {"format_version": FORMAT_VERSIONS["score"], **self.model_dump(exclude_none=True)}
        fields["trial"] = self.trial._asdict()
        lines = (f'  "{name}": {json.dumps(value)}' for name, value in fields.items())
        write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_score(path: Path) -> Score:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is larger than the 4 MiB limit for a score.")
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        check_format_version("score", fields.get("format_version"), path)
        score = Score.model_validate(fields)
    except DataError:
        raise
    except (AttributeError, RecursionError, ValidationError, ValueError) as error:
        raise DataError(f"{path} is damaged or is not a run's score ({summary(error)}).") from None
    if len(score.returns) != score.trial.episodes:
        raise DataError(f"{path} has {len(score.returns)} returns for {score.trial}.")
    return score


def scores_in(folder: Path) -> list[Score]:
    """Those of its JSON files, but for the hidden twins that a copy from a Mac has."""
    return [read_score(path) for path in sorted(folder.glob("[!.]*.json"))]
