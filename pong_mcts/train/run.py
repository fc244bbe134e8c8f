"""A run's folder: its settings in `run.json`, and who may write there."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch import distributed as dist

from pong_mcts.errors import (
    CheckpointError,
    UsageError,
    check_format_version,
    differences,
    summary,
)
from pong_mcts.runtime.files import check_free, sole_writer, unfinished_folder, write_json
from pong_mcts.runtime.ranks import ALONE, Ranks
from pong_mcts.runtime.torch_state import keeping_random_state
from pong_mcts.spec import FORMAT_VERSIONS, VERSION
from pong_mcts.train.migration import current_settings
from pong_mcts.train.settings import Settings

RUN_FILE = "run.json"


def _is_one_of_many(device: torch.device) -> bool:
    """Whether its kind has a current device, as CUDA has and the CPU and MPS have not."""
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "set_device")


def pick_device(name: str) -> torch.device:
    """The device `name`, once it has been tried. Under `torchrun`, `cuda` is the rank's own GPU."""
    try:
        device = torch.device(name)
        # A caller who has set up the process group has chosen the current device too.
        is_rank = dist.is_available() and dist.is_torchelastic_launched()
        if is_rank and not dist.is_initialized() and _is_one_of_many(device):
            index = int(os.environ["LOCAL_RANK"]) if device.index is None else device.index
            device = torch.device(device.type, index)
            torch.get_device_module(device).set_device(index)
        torch.zeros(1, device=device).item()
    except (AssertionError, AttributeError, ImportError, RuntimeError) as error:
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


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings as they are read back from a file: tuples as lists, paths as text."""
    try:
        return dict(to_jsonable_python(settings))
    except ValueError as error:
        raise UsageError(
            f"A setting cannot be stored in {RUN_FILE} ({summary(error)}). "
            "Use numbers, text, and lists and dicts of those."
        ) from None


@contextmanager
def open_run(
    out: Path,
    settings: dict[str, Any],
    resume: bool,
    device: torch.device,
    ranks: Ranks = ALONE,
    *,
    kind: type[Settings],
    is_same_data: Callable[[dict[str, Any]], bool] = lambda record: False,
    **facts: Any,
) -> Iterator[dict[str, Any]]:
    """Start or resume a run. What the block adds to the yielded dict is saved as its results.

    They gain `seconds`, the time since this start or resumption. The record, with any
    further `facts`, describes the first start.

    Args:
        kind: The settings' class.
        is_same_data: Whether an earlier record's data is this run's, though the hashes differ.
    """
    settings = as_json(settings)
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
        before = as_json(current_settings(merged, kind))
        if before.get("data") != settings.get("data") and is_same_data(merged):
            before["data"] = settings["data"]
        if odd := differences(before, settings):
            raise UsageError(
                f"The run in {out} was started with {odd}. "
                "Resume it with the same settings, or choose a new folder."
            )
        if not path.exists():
            write_json(path, merged)
        return merged

    with ExitStack() as stack, keeping_random_state(device):
        if _is_one_of_many(device):  # Seeding and pinning act on the current device.
            stack.enter_context(torch.get_device_module(device).device(device.index))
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
