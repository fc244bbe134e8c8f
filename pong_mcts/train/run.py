"""A run's folder: its settings in `run.json`, and who may write there."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from pong_mcts.dataset.manifest import BEFORE_FAST_FILES
from pong_mcts.errors import (
    CheckpointError,
    UsageError,
    check_format_version,
    differences,
    summary,
)
from pong_mcts.runtime.files import check_free, sole_writer, unfinished_folder, write_json
from pong_mcts.runtime.progress import say
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.spec import FORMAT_VERSIONS, VERSION

RUN_FILE = "run.json"


@contextmanager
def sparing_threads(actors: int) -> Iterator[None]:
    """Leave a core to each actor."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - actors))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def pick_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(
            f"The device {name!r} cannot be used ({summary(error)}). Try `cpu`."
        ) from None
    return device


def check_run_folder(out: Path, resume: bool, ranks: Ranks = ALONE) -> None:
    """Refuse a folder that holds anything but a run to resume."""

    def check() -> None:
        if (waiting := unfinished_folder(out)).exists():
            raise UsageError(f"A dataset for {out} is under way in {waiting}. Choose a new folder.")
        is_run = (out / RUN_FILE).is_file()
        if not (resume and is_run):
            check_free(out, f"Choose a new folder{', or pass --resume' if is_run else ''}.")

    ranks.first_does(check)


@contextmanager
def open_run(
    out: Path,
    settings: dict[str, Any],
    resume: bool,
    device: torch.device,
    ranks: Ranks = ALONE,
    *,
    defaults: Mapping[str, Any],
    data_is_new: bool = False,
    **facts: Any,
) -> Iterator[dict[str, Any]]:
    """Start or resume a run. What the block adds to the yielded dict is saved as its results.

    They gain `seconds`, the time since this start or resumption. The record, with any
    further `facts`, describes the first start.

    Args:
        defaults: What a run from before a setting existed is taken to have.
        data_is_new: Whether a release after 0.2.0 wrote the data's files.
    """
    settings = json.loads(json.dumps(settings))  # As a resumed run reads them: tuples are lists.
    every = ranks.gather(settings)
    if odd := next(filter(None, (differences(other, every[0]) for other in every)), None):
        raise UsageError(f"The ranks must agree on settings and data, but one has {odd}.")
    path = out / RUN_FILE
    record = {
        "format_version": FORMAT_VERSIONS["checkpoint"],
        "settings": settings,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "ranks": ranks.size,
        "versions": {"pong-mcts": VERSION} | {p: version(p) for p in ("torch", "numpy", "ale-py")},
        **facts,
    }

    def take_folder() -> dict[str, Any]:
        check_run_folder(out, resume)
        stack.enter_context(sole_writer(out, f"Another process is training in {out}."))
        check_run_folder(out, resume)  # Another run may have come and gone meanwhile.
        merged = record | recorded_run(out)
        before = {name: defaults.get(name) for name in settings} | merged["settings"]
        old = merged["versions"].get("pong-mcts") in BEFORE_FAST_FILES
        if old and data_is_new and before.get("data") != settings.get("data"):
            say(
                "The data's files are newer than this run, so their hash cannot show whether they "
                "hold the games that it began with. Going on as if they do."
            )
            before["data"] = settings["data"]
        if odd := differences(before, settings):
            raise UsageError(
                f"The run in {out} was started with {odd}. "
                "Resume it with the same settings, or choose a new folder."
            )
        write_json(path, merged)
        return merged

    with ExitStack() as stack, torch.random.fork_rng(devices=[]):
        before = ranks.first_does(take_folder)
        # A confident policy's tiny gradients are denormal floats, which CPUs multiply very slowly.
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        results: dict[str, Any] = {}
        began = time.monotonic()
        yield results
        results["seconds"] = round(time.monotonic() - began, 1)
        if isinstance(before.get("results"), dict):  # It had finished already.
            results |= before["results"]
        else:
            ranks.first_does(lambda: write_json(path, before | {"results": results}))


def recorded_run(out: Path) -> dict[str, Any]:
    """The record in the folder `out`; empty if it has none."""
    path = out / RUN_FILE
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        found, record["settings"] = record["format_version"], dict(record["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged ({error!r}). Start a new run.") from None
    check_format_version("checkpoint", found, path, CheckpointError)
    return record
