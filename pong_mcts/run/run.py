"""`Run`: one training of one method, in a folder that records what it is and what it scored."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from pong_mcts.errors import CheckpointError, DataError, UsageError, check_format_version
from pong_mcts.game.agent import Agent
from pong_mcts.game.evaluate import Evaluation, evaluate_agent
from pong_mcts.migrations import run_record
from pong_mcts.nets.checkpoint import Checkpoint
from pong_mcts.run.code import Code, code_of
from pong_mcts.run.load import open_agent
from pong_mcts.run.scores import (
    AS_TRAINED,
    NO_TASK,
    SCORES,
    Identity,
    Player,
    Score,
    Trial,
    read_score,
    score_file,
    score_files,
)
from pong_mcts.runtime.files import (
    check_free,
    sha256_file,
    sole_writer,
    unfinished_folder,
    write_json,
)
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.spec import FORMAT_VERSIONS, MODEL_FILE, RUN_FILE, VERSION
from pong_mcts.train.stage import Stage

_CPU = torch.device("cpu")


def started_otherwise(folder: Path, differences: str) -> UsageError:
    return UsageError(
        f"The run in {folder} was started with {differences}. Resume it as it was started, or "
        "train again in a new folder."
    )


class Run(Stage):
    """A run's folder. `start` makes one to train in, and `open` reads one.

    Attributes:
        record: The contents of `run.json`. Its facts describe the first start.
        policy: What a user's function has returned, while it is in memory.
    """

    policy: Any = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / RUN_FILE
        if not path.is_file():
            raise CheckpointError(f"{folder} is not a run of `pong-mcts train` or `fit`.")
        try:
            record = json.loads(path.read_bytes())
            check_format_version("run", record["format_version"], path, CheckpointError)
            record = run_record(record)
        except CheckpointError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path} is damaged ({error!r}). Start a new run.") from None
        return cls(folder, record)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """The run in `folder`, if there is one."""
        return cls.open(folder) if (folder / RUN_FILE).is_file() else None

    @staticmethod
    def check_folder(folder: Path, resume: bool, ranks: Ranks = ALONE) -> None:
        """Refuse a folder that holds anything but a run to resume."""

        def check() -> None:
            if (waiting := unfinished_folder(folder)).exists():
                raise UsageError(
                    f"A dataset for {folder} is under way in {waiting}. Choose a new folder."
                )
            is_run = (folder / RUN_FILE).is_file()
            if not (resume and is_run):
                check_free(folder, f"Choose a new folder{', or pass --resume' if is_run else ''}.")

        ranks.first_does(check)

    @classmethod
    @contextmanager
    def start(
        cls,
        folder: Path,
        identity: Identity,
        resume: bool,
        ranks: Ranks = ALONE,
        *,
        device: torch.device = _CPU,
        has_data: Callable[[object], bool] = lambda stored: False,
        **facts: Any,
    ) -> Iterator[Self]:
        """Lock `folder`, and start a run there or resume one with the same identity.

        Args:
            has_data: Whether a stored hash of data stands for this run's, although they differ.
            facts: Further entries of `run.json`, which do not change the weights.
        """
        every = [Identity(settings) for settings in ranks.gather(identity.settings)]
        if odd := next(filter(None, (other.differences(every[0]) for other in every)), None):
            raise UsageError(f"The ranks must agree on settings and data, but one has {odd}.")
        record = {
            "format_version": FORMAT_VERSIONS["run"],
            "id": uuid.uuid4().hex,
            "settings": identity.settings,
            "code": copy(identity.code.hashes),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "ranks": ranks.size,
            "versions": {"pong-mcts": VERSION}
            | {name: version(name) for name in ("torch", "numpy", "ale-py")},
            **facts,
        }
        had_folder = folder.exists()

        def take_folder() -> dict[str, Any]:
            cls.check_folder(folder, resume)
            held.enter_context(sole_writer(folder, f"Another process is training in {folder}."))
            cls.check_folder(folder, resume)  # Another run may have come and gone meanwhile.
            if (earlier := cls.find(folder)) is None:
                write_json(folder / RUN_FILE, record)
                held.push(lambda error, *_: run._tidy_up(error, identity.code, had_folder))
                return record
            data = earlier.identity.settings.get("data")
            same_data = data == identity.settings.get("data") or has_data(data)
            if odd := earlier.identity.differences(identity, ["data"] * same_data):
                raise started_otherwise(folder, odd)
            earlier.adopt(identity.code)
            return record | earlier.record

        with ExitStack() as held:
            run = cls(folder, ranks.first_does(take_folder), ranks)
            with identity.code.running():
                yield run

    def _tidy_up(self, error: type[BaseException] | None, code: Code, had_folder: bool) -> None:
        """End a first start. One that failed at once, as on a wrong address, leaves nothing."""
        if error and issubclass(error, Exception) and not self.has_trained:
            (self.folder / RUN_FILE).unlink()
            shutil.rmtree(self.folder / "tensorboard", ignore_errors=True)
            with suppress(OSError):
                if not had_folder:
                    (self.folder / ".lock").unlink(missing_ok=True)
                    self.folder.rmdir()
        elif self.record["code"] != code.hashes:  # A file that the code names was its output.
            self.record["code"] = copy(code.hashes)
            write_json(self.folder / RUN_FILE, self.record)

    @property
    def identity(self) -> Identity:
        return Identity(self.record["settings"], Code(self.record["code"]))

    @property
    def as_asked(self) -> Identity:
        """Its identity with the settings as they were given, before the method adapted them."""
        settings = self.record["settings"] | self.record.get("unadapted", {})
        return Identity(settings, self.identity.code)

    @property
    def results(self) -> dict[str, Any] | None:
        """What the run returned, or `None` if it has not finished."""
        results = self.record.get("results")
        return results if isinstance(results, dict) else None

    def finish(self, results: dict[str, Any]) -> dict[str, Any]:
        """Store the results, with the `seconds` that it took. A finished run keeps its own."""
        results = results | {"seconds": self.seconds}
        if self.results is not None:
            return results | self.results
        self.update(results=results)
        return results

    def update(self, **entries: Any) -> None:
        """Change entries of `run.json`."""
        self.record |= entries
        self.ranks.first_does(lambda: write_json(self.folder / RUN_FILE, self.record))

    def adopt(self, code: Code) -> None:
        """If the run did not record its code, take `code` for it, so that later edits are found."""
        if self.record["code"] is None and code.hashes:
            say(f"{self.folder} does not record its code. Going on as if that has not changed.")
            self.update(code=copy(code.hashes))

    @property
    def name(self) -> str:
        """Its name in tables: the one that it was given or scored under, or else its label."""
        if self.record.get("name"):
            return str(self.record["name"])
        scores = map(read_score, score_files(self.folder / SCORES))
        scored = (score.method for score in scores if not score.player.changes)
        return next(scored, None) or str(self.record.get("label", self.folder.name))

    @cached_property
    def weights(self) -> str | None:
        """The SHA-256 of its model file, if it has one."""
        return sha256_file(path) if (path := self.folder / MODEL_FILE).is_file() else None

    @property
    def can_play(self) -> bool:
        """Whether it has weights that play without the user's function that trained them."""
        return self.weights is not None and "module" not in (self.results or {})

    def agent(self, method: type | None = None, network: Any = None, **options: Any) -> Agent:
        """The trained agent. The arguments are those of `load_agent`."""
        source = self.folder if self.policy is None else self.policy
        return open_agent(source, method=method, network=network, **options)

    def player(self, method: type | None) -> Player:
        """The player that the class `method` makes, which may not be the class that was trained."""
        if method is None:
            return AS_TRAINED
        code, trained = code_of(method), self.identity
        # The settings of a subclass of IMPALA have our name, and its model file has its own.
        name = self.weights and Checkpoint.read(self.folder / MODEL_FILE).method
        is_same_name = method.__name__ in (name, trained.settings.get("method")) or not code.hashes
        if is_same_name and code.is_part_of(trained.code):
            return AS_TRAINED
        return Player(method=f"{method.__name__}#{code.key}")

    def own_score(self, path: Path) -> Score:
        """The score in the file `path`, with this run's identity, if this run has made it."""
        score = read_score(path)
        odd = score.identity.differences(self.identity, ignoring=["data"])
        if score.player.weights and self.weights not in (None, score.player.weights):
            odd = odd or f"weights={score.player.weights!r}"
        if odd:
            raise DataError(
                f"{path} does not belong to the run in {self.folder}: it has {odd}. "
                "Move it out of that folder."
            )
        return score.model_copy(update={"record": self.record, "folder": self.folder})

    def stored_score(self, trial: Trial, player: Player = AS_TRAINED) -> Score | None:
        for score in map(self.own_score, score_files(self.folder / SCORES)):
            if (score.trial, score.player.changes) == (trial, player.changes):
                return score
        if (path := score_file(self.folder, trial, player)).exists():
            raise DataError(f"{path} holds other games than its name says. Rename it.")
        return None

    def score(
        self,
        trial: Trial,
        player: Player = AS_TRAINED,
        method: type | None = None,
        workers: int = 1,
        device: str | None = None,
    ) -> Score:
        """The score on the games of `trial`: stored, or else played and stored.

        Args:
            method: The class that `player` stands for, if the run needs one to play.
            workers, device: As for `evaluate`.
        """
        if stored := self.stored_score(trial, player):
            return stored
        changes = player.model_dump(include={"temperature", "simulations"})
        agent = self.agent(method, device=device, **changes)
        games = trial.episodes, trial.protocol, trial.seed
        played = evaluate_agent(agent, *games, max_steps=trial.max_steps, workers=workers)
        return self.keep(trial, played, player)

    def keep(self, trial: Trial, played: Evaluation, player: Player = AS_TRAINED) -> Score:
        """Store the score of games that this run's weights have just played."""
        settings = self.identity.settings
        score = Score(
            method=" ".join([self.name, *player.changes]),
            task=settings.get("task", NO_TASK),
            task_hash=settings.get("task_hash", NO_TASK),
            seed=settings["seed"],
            trial=trial,
            returns=played.returns,
            cut=played.cut,
            version=VERSION,
            seconds=(self.results or {}).get("seconds"),
            player=player.model_copy(update={"weights": self.weights}),
            record=self.record,
            folder=self.folder,
        )
        try:
            score.write(score_file(self.folder, trial, player))
        except OSError as error:
            say(f"The score could not be kept in {self.folder} ({error.strerror}).")
        return score

    @property
    def is_comparable(self) -> bool:
        """Whether it has finished, and was trained on a task."""
        return self.results is not None and "task" in self.identity.settings
