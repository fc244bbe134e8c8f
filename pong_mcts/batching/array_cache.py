"""Folders of flat arrays in the cache: built once, checked on opening, rebuilt if damaged."""

import hashlib
import json
import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pong_mcts.runtime.cache import build_lock, cache_dir, remembered_sha256, writable
from pong_mcts.runtime.files import delete_unless_open, staged_folder, write_json
from pong_mcts.runtime.progress import say, say_if_slow

# Stores are only a cache. A new layout, or a stricter check of their values, takes a new number.
_STORES = "frames-3"
_INDEX = "index.json"

Chunks = Iterable[Mapping[str, np.ndarray]]


def ensure_arrays(name: str, make_chunks: Callable[[], Chunks]) -> Path:
    """The folder `name` in the cache, filled if necessary with each array's chunks, joined."""
    root = cache_dir() / _STORES
    if _is_whole(root / name):
        return root / name
    folder = writable(root) / name
    with build_lock(folder):
        if _is_whole(folder):  # Another process built it while this one waited.
            return folder
        if folder.exists():
            if not delete_unless_open(folder):  # On Windows, a loader may still have it mapped.
                return ensure_arrays(f"{name}-rebuilt", make_chunks)
            say(f"The frame store in {folder} is damaged. Building it again.")
        with staged_folder(folder) as scratch:
            write_json(scratch / _INDEX, _write(scratch, make_chunks()))
    return folder


def map_arrays(folder: Path) -> dict[str, np.ndarray]:
    """Every array's bytes, memory-mapped and read-only."""
    return {
        path.stem: np.asarray(np.memmap(path, mode="r"))
        if path.stat().st_size
        else np.frombuffer(b"", np.uint8)
        for path in folder.glob("[!.]*.bin")
    }


def release_pages(array: np.ndarray) -> None:
    """Take a mapped array's pages out of this process's resident memory. It stays readable."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap) and sys.platform != "win32":  # Windows has no `madvise`.
        base.madvise(mmap.MADV_DONTNEED)


def _write(folder: Path, chunks: Chunks) -> dict[str, str]:
    """Returns each file's SHA-256."""
    files: dict[str, BinaryIO] = {}
    hashes = defaultdict[str, Any](hashlib.sha256)
    with ExitStack() as stack:
        for chunk in chunks:
            for name, array in chunk.items():
                if name not in files:
                    files[name] = stack.enter_context(open(folder / f"{name}.bin", "wb"))
                files[name].write(data := array.tobytes())
                hashes[f"{name}.bin"].update(data)
    return {name: digest.hexdigest() for name, digest in hashes.items()}


def _is_whole(folder: Path) -> bool:
    try:
        with say_if_slow(f"Checking the frame store in {folder} for damage, once."):
            found = {path.name: remembered_sha256(path) for path in folder.glob("[!.]*.bin")}
        return bool(found) and found == json.loads((folder / _INDEX).read_bytes())
    except (OSError, ValueError):
        return False
