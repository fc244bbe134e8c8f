"""`Run`: one training of one method, in a folder that records what it is and what it scored."""

import json
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from pydantic_core import to_jsonable_python

from pong_mcts.errors import CheckpointError, UsageError, check_format_version
from pong_mcts.migrate_runs import run_record
from pong_mcts.run.code import Code
from pong_mcts.run.identity import Identity as Identity
from pong_mcts.run.stage import Stage
from pong_mcts.runtime.files import check_free, sole_writer, unfinished_folder, write_json
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.spec import FORMAT_VERSIONS, VERSION

RUN_FILE = "run.json"
_CPU = torch.device("cpu")


class Run(Stage):
    """A run's folder. `start` makes one to train in, and `open` reads one.

    Attributes:
        record: The contents of `run.json`. Its facts describe the first start.
    """

    def __init__(self, folder: Path, record: dict[str, Any], ranks: Ranks = ALONE) -> None:
        super().__init__(folder, record, ranks)
        self._stages, self._began = list[Stage]([self]), time.monotonic()

    @classmethod
    def open(cls, folder: Path) -> Self:
        path = folder / RUN_FILE
        if not path.is_file():
            raise CheckpointError(f"{folder} is not a run of `pong-mcts train` or `fit`.")
        try:
            record = json.loads(path.read_bytes())
            check_format_version("run", record["format_version"], path, CheckpointError)
            record = run_record(record | {"settings": dict(record["settings"])})
            record["code"] = record["code"] and dict(record["code"])
        except CheckpointError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"{path} is damaged ({error!r}). Start a new run.") from None
        return cls(folder, record)

    @classmethod
    def stored_settings(cls, folder: Path) -> dict[str, Any]:
        """The settings that the run in `folder` was started with. Empty if there is no run."""
        return cls.open(folder).identity.settings if (folder / RUN_FILE).is_file() else {}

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
        identity = Identity(to_jsonable_python(identity.settings), identity.code)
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
        had_folder, was_run = folder.exists(), (folder / RUN_FILE).exists()

        def take_folder() -> dict[str, Any]:
            cls.check_folder(folder, resume)
            held.enter_context(sole_writer(folder, f"Another process is training in {folder}."))
            cls.check_folder(folder, resume)  # Another run may have come and gone meanwhile.
            if not (folder / RUN_FILE).exists():
                write_json(folder / RUN_FILE, record)
                return record
            earlier = cls.open(folder)
            data = earlier.identity.settings.get("data")
            same_data = data == identity.settings.get("data") or has_data(data)
            if odd := earlier.identity.differences(identity, ["data"] * same_data):
                raise UsageError(
                    f"The run in {folder} was started with {odd}. Resume it as it was started, "
                    "or train again in a new folder."
                )
            earlier.adopt(identity.code)
            return record | earlier.record

        with ExitStack() as held:
            run = cls(folder, ranks.first_does(take_folder), ranks)
            if ranks.first and run.id == record["id"] and not was_run:
                held.push(lambda kind, *_: run._tidy_up(kind, identity.code, had_folder))
            held.callback(lambda: [stage.close() for stage in run._stages])
            with identity.code.running():
                yield run

    def _tidy_up(self, error: type[BaseException] | None, code: Code, had_folder: bool) -> None:
        """End a first start. One that failed at once, as on a wrong address, leaves nothing."""
        if error and issubclass(error, Exception) and not any(s.step for s in self._stages):
            (self.folder / RUN_FILE).unlink()
            shutil.rmtree(self.folder / "tensorboard", ignore_errors=True)
            with suppress(OSError):
                if not had_folder:
                    (self.folder / ".lock").unlink(missing_ok=True)
                    self.folder.rmdir()
        elif self.record["code"] != code.hashes:  # A file that the code names was its output.
            write_json(self.folder / RUN_FILE, self.record | {"code": code.hashes})

    @property
    def identity(self) -> Identity:
        return Identity(self.record["settings"], Code(self.record["code"]))

    @property
    def results(self) -> dict[str, Any] | None:
        """What the run returned, or `None` if it has not finished."""
        results = self.record.get("results")
        return results if isinstance(results, dict) else None

    def stage(self, name: str) -> Stage:
        """A part of this run with a state and a curve of its own."""
        self._stages.append(stage := Stage(self.folder, self.record, self.ranks, name))
        return stage

    def finish(self, results: dict[str, Any]) -> dict[str, Any]:
        """Store the results, with the `seconds` since the start. A finished run keeps its own."""
        self.close()
        results = results | {"seconds": round(time.monotonic() - self._began, 1)}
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
            self.update(code=code.hashes)
