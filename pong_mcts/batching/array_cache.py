"""Folders of flat arrays in the cache: built once, checked on opening, rebuilt if damaged."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from pong_mcts.runtime.files import remembered_sha256, sha256_file, staged_folder, write_json
from pong_mcts.runtime.progress import say

_INDEX = "index.json"

Chunks = Iterable[Mapping[str, np.ndarray]]


def ensure_arrays(folder: Path, make_chunks: Callable[[], Chunks]) -> None:
    """Unless `folder` is whole, fill it: each name's chunks go end to end into `name.bin`."""
    if _is_whole(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if _is_whole(folder):  # Another process built it while this one waited.
            return
        if folder.exists():
            say(f"The frame store in {folder} is damaged. Building it again.")
        for leftover in (folder, *folder.parent.glob(f".{folder.name}.*.partial")):
            shutil.rmtree(leftover, ignore_errors=True)
        with staged_folder(folder) as scratch:
            _write(scratch, make_chunks())
            write_json(scratch / _INDEX, {p.name: sha256_file(p) for p in scratch.iterdir()})


def map_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Every array's bytes, memory-mapped and read-only."""
    return {
        path.stem: np.asarray(np.memmap(path, mode="r"))
        if path.stat().st_size
        else np.frombuffer(b"", np.uint8)
        for path in folder.glob("*.bin")
    }


def _write(folder: Path, chunks: Chunks) -> None:
    files: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        for chunk in chunks:
            for name, array in chunk.items():
                if name not in files:
                    files[name] = stack.enter_context(open(folder / f"{name}.bin", "wb"))
                files[name].write(array.tobytes())


def _is_whole(folder: Path) -> bool:
    try:
        found = {path.name: remembered_sha256(path) for path in folder.glob("*.bin")}
        return bool(found) and found == json.loads((folder / _INDEX).read_bytes())
    except (OSError, ValueError):
        return False
