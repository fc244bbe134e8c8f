"""One run's score on a task, and the file that stores it."""

import json
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import DataError, check_choice, check_count, check_format_version, summary
from pong_mcts.game.evaluate import Evaluation
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.runtime.files import write_atomically
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FORMAT_VERSIONS, MAX_GAMES, MAX_NOOPS, MAX_SEED, MAX_STEPS

SCORES = "scores"  # The folder in which a run keeps its scores.
MAX_RETURN = 21
_MAX_BYTES = 4 * 2**20

_Name = Annotated[str, Field(pattern=r"\S")]
_Return = Annotated[float, Field(strict=True, ge=-MAX_RETURN, le=MAX_RETURN)]


class NotAScore(DataError):
    """A JSON file holds something other than a score."""


class Trial(NamedTuple):
    """The games that a policy is scored on. The defaults are the benchmark's."""

    protocol: str = "sticky"
    episodes: int = MAX_NOOPS
    seed: int = 0
    max_steps: int = MAX_STEPS

    def __str__(self) -> str:
        cut = f", cut at {self.max_steps:,} steps" * (self.max_steps != MAX_STEPS)
        return f"{self.episodes} games of the protocol {self.protocol} (seed {self.seed}{cut})"

    def checked(self) -> "Trial":
        """These games, with plain integers, or a `UsageError` if they cannot be played."""
        check_choice("protocol", self.protocol, PROTOCOLS)
        check_count("episodes", self.episodes, 1, MAX_GAMES)
        check_count("seed", self.seed, 0, MAX_SEED)
        check_count("max_steps", self.max_steps, 1, MAX_STEPS)
        return Trial(self.protocol, int(self.episodes), int(self.seed), int(self.max_steps))

    def file(self, run: Path) -> Path:
        """Where `run` keeps its score on these games."""
        return run / SCORES / f"{'-'.join(map(str, self))}.json"


class Entry(BaseModel):
    """Which run a score belongs to.

    Attributes:
        method: The method's name, followed by the settings that differ from its defaults.
        seed: The training seed.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    method: _Name
    task: _Name
    task_hash: _Name
    seed: int = Field(strict=True, ge=0, le=MAX_SEED)

    def check_hash(self, where: Path) -> None:
        """Refuse a run that names one of our tasks but was trained on other games."""
        if self.task in TASKS and self.task_hash != (wanted := TASKS[self.task].hash):
            raise DataError(
                f"{where} was not trained on the games of the task {self.task}: the hashes differ "
                f"({self.task_hash!r:.40}, expected {wanted!r}). Leave it out, or train it again."
            )


class Score(Entry):
    """A run's return in each game.

    Attributes:
        seconds: How long the training took, if that is known.
        weights: The SHA-256 of the checkpoint that played, if it is kept.
        record: The run's `run.json`, for a score that is kept apart from its run.
    """

    trial: Trial
    returns: list[_Return] = Field(min_length=1)
    seconds: float | None = Field(None, ge=0)
    weights: str | None = None
    record: dict[str, Any] | None = None

    @field_validator("trial", mode="before")
    @classmethod
    def _playable(cls, given: Any) -> Trial:
        if isinstance(given, dict) and given.keys() == {*Trial._fields}:
            given = Trial(**given)
        if not isinstance(given, Trial):
            raise ValueError(f"it must have exactly the fields {', '.join(Trial._fields)}")
        return given.checked()

    @classmethod
    def of(
        cls, entry: Entry, trial: Trial, played: Evaluation, seconds: float | None, **more: Any
    ) -> Self:
        return cls(**dict(entry), trial=trial, returns=played.returns, seconds=seconds, **more)

    def write(self, path: Path) -> None:
        """Write JSON with one line for each field."""
        fields = {"format_version": FORMAT_VERSIONS["score"], **self.model_dump(exclude_none=True)}
        fields["trial"] = self.trial._asdict()
        lines = (f'  "{name}": {json.dumps(value)}' for name, value in fields.items())
        write_atomically(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_score(path: Path) -> Score:
    """Read a score, and refuse one that Pong could not have given."""
    if path.stat().st_size > _MAX_BYTES:
        raise NotAScore(f"{path} is larger than the 4 MiB limit for a score.")
    data = path.read_bytes()
    try:
        fields = json.loads(data)
        names = fields.keys() if isinstance(fields, dict) else set()
        if not ("trial" in names and names & {"task_hash", "returns"}):
            raise NotAScore(f"{path} is not a run's score, which has `trial` and `returns`.")
        check_format_version("score", fields.get("format_version"), path)
        score = Score.model_validate(fields)
    except DataError:
        raise
    except (RecursionError, ValidationError, ValueError) as error:
        raise (DataError if is_ours(data) else NotAScore)(
            f"{path} is damaged or is not a run's score ({summary(error)}). "
            "Remove it, or score its run again."
        ) from None
    if len(score.returns) != score.trial.episodes:
        raise DataError(f"{path} has {len(score.returns)} returns for {score.trial}.")
    score.check_hash(path)
    if any(value % 1 for value in score.returns):
        say(f"{path} has returns that are not whole numbers, unlike those of single games of Pong.")
    return score


def is_ours(data: bytes) -> bool:
    """Whether a JSON file, even one that is cut short, is this package's and not another tool's."""
    text = data.replace(b"\0", b"")  # PowerShell writes UTF-16.
    return b'"format_version"' in text or b'"task_hash"' in text


def score_files(folder: Path) -> list[Path]:
    """A folder's JSON files, without the hidden files that a copy from a Mac has."""
    return sorted(folder.glob("[!.]*.json"))


def scores_in(folder: Path) -> list[Score]:
    return [read_score(path) for path in score_files(folder)]
