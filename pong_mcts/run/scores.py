"""A run's identity, and its scores, each of which carries that identity in a file of its own."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

from pong_mcts.dataset.tasks import TASKS
from pong_mcts.errors import DataError, check_choice, check_count, check_format_version, summary
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.migrations import score_fields
from pong_mcts.run.code import Code
from pong_mcts.runtime.files import write_atomically
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FORMAT_VERSIONS, MAX_GAMES, MAX_NOOPS, MAX_SEED, MAX_STEPS

SCORES = "scores"  # The folder in which a run keeps its scores.
MAX_RETURN = 21
NO_TASK = "none"  # Stands for the task of a run that had none, and for its hash.
_MAX_BYTES = 4 * 2**20

_Name = Annotated[str, Field(pattern=r"\S")]
_Return = Annotated[float, Field(strict=True, ge=-MAX_RETURN, le=MAX_RETURN)]


class NotAScore(DataError):
    """A JSON file holds something other than a score."""


@dataclass(frozen=True)
class Identity:
    """Two runs with one identity have the same weights, up to floating-point error.

    Attributes:
        settings: The method's name and settings, the task, and the hashes of `data` and `init`.
        code: The hashes of the user's code.
    """

    settings: dict[str, Any]
    code: Code = field(default_factory=Code)

    def differences(self, now: "Identity", ignoring: Collection[str] = ()) -> str:
        """What this identity has that `now` has not, to quote in a message. Empty if they agree.

        A setting that only one of them has was added or removed by an edit to the code, or by a
        release in which its default keeps the earlier behaviour.
        """
        # A run with settings but no task or `init` had none. Without settings, nothing is known.
        before, after = (
            dict.fromkeys(("task", "init") * ("method" in one.settings)) | one.settings
            for one in (self, now)
        )
        odd = [
            "other weights in `init`" if name == "init" else f"{name}={before[name]!r}"
            for name, value in after.items()
            if name in before and name not in ignoring and before[name] != value
        ]
        if changed := self.code.changed(now.code):
            odd.append(f"other code (the change is in {', '.join(changed[:5])})")
        return ", ".join(odd)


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


class Player(BaseModel):
    """Who played a score's games. With the defaults, it is the run as it was trained to play.

    Attributes:
        temperature, simulations: Given in place of the run's own.
        method: The name and hash of a class that played in place of the one that was trained.
        weights: The SHA-256 of the checkpoint, if the run keeps one.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    temperature: float | None = None
    simulations: int | None = None
    method: str | None = None
    weights: str | None = None

    @property
    def changes(self) -> list[str]:
        """How it differs from the run's own player, as in `["simulations=0"]`."""
        given = {"temperature": self.temperature, "simulations": self.simulations}
        given |= {"player": self.method}  # type: ignore[dict-item]
        return [f"{name}={value}" for name, value in given.items() if value is not None]


AS_TRAINED = Player()


def score_file(run: Path, trial: Trial, player: Player = AS_TRAINED) -> Path:
    """Where the run in the folder `run` keeps this player's score on these games."""
    return run / SCORES / f"{'-'.join([*map(str, trial), *player.changes])}.json"


def check_task_hash(task: str, task_hash: str, where: Path) -> None:
    """Refuse a run that names one of our tasks but was trained on other games."""
    if task in TASKS and task_hash != (wanted := TASKS[task].hash):
        raise DataError(
            f"{where} was not trained on the games of the task {task}: the hashes differ "
            f"({task_hash!r:.40}, expected {wanted!r}). Leave it out, or train it again."
        )


class Score(BaseModel):
    """A run's return in each game.

    Attributes:
        method: Its name in tables.
        seed: The training seed.
        cut: The number of games that `trial.max_steps` ended early, if that is known.
        version: That of pong-mcts when the games were played, if that is known.
        seconds: How long the training took, if that is known.
        record: The run's `run.json`, if it is known. It holds the run's identity.
        folder: The run's, if it was found. It is not stored.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    method: _Name
    task: _Name
    task_hash: _Name
    seed: int = Field(strict=True, ge=0, le=MAX_SEED)
    trial: Trial
    returns: list[_Return] = Field(min_length=1)
    cut: int | None = Field(None, ge=0)
    version: str | None = None
    seconds: float | None = Field(None, ge=0)
    player: Player = AS_TRAINED
    record: dict[str, Any] | None = None
    folder: Path | None = Field(None, exclude=True)

    @field_validator("trial", mode="before")
    @classmethod
    def _playable(cls, given: Any) -> Trial:
        if isinstance(given, dict) and given.keys() == {*Trial._fields}:
            given = Trial(**given)
        if not isinstance(given, Trial):
            raise ValueError(f"it must have exactly the fields {', '.join(Trial._fields)}")
        return given.checked()

    @property
    def identity(self) -> Identity:
        """That of its run, as far as it is known."""
        run = self.record or {"settings": {}, "code": None}
        task = {} if self.task == NO_TASK else {"task": self.task, "task_hash": self.task_hash}
        return Identity(run["settings"] | task | {"seed": self.seed}, Code(run["code"]))

    @property
    def is_whole(self) -> bool:
        """Whether every game is known to have been played to its end."""
        return self.trial.max_steps == MAX_STEPS or self.cut == 0

    @property
    def versions(self) -> set[str]:
        """Those of pong-mcts that trained its run and played its games."""
        trained = (self.record or {}).get("versions", {}).get("pong-mcts")
        return {str(one) for one in (trained, self.version) if one} or {"0.4.0 or earlier"}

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
    try:
        fields = json.loads(path.read_bytes())
        names = fields.keys() if isinstance(fields, dict) else set()
        if not ("trial" in names and names & {"task_hash", "returns"}):
            raise NotAScore(f"{path} is not a run's score, which has `trial` and `returns`.")
        check_format_version("score", fields.get("format_version"), path)
        score = Score.model_validate(score_fields(fields) | {"folder": None})
    except DataError:
        raise
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        # A log in JSON Lines has no documents or many. Any other unreadable file is damaged.
        is_log = isinstance(error, json.JSONDecodeError) and (
            error.msg == "Extra data" or not error.doc
        )
        raise (NotAScore if is_log else DataError)(
            f"{path} is damaged or is not a run's score ({summary(error)}). "
            "Remove it, or score its run again."
        ) from None
    if len(score.returns) != score.trial.episodes:
        raise DataError(f"{path} has {len(score.returns)} returns for {score.trial}.")
    check_task_hash(score.task, score.task_hash, path)
    if any(value % 1 for value in score.returns):
        say(f"{path} has returns that are not whole numbers, unlike those of single games of Pong.")
    return score


def score_files(folder: Path) -> list[Path]:
    """A folder's JSON files, without the hidden files that a copy from a Mac has."""
    return sorted(folder.glob("[!.]*.json"))
