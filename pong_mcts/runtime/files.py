"""Writing files and folders so that nothing is half written and nothing is overwritten."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from pong_mcts.errors import UsageError

StrPath = str | os.PathLike[str]

_LOCK = ".lock"


def cache_dir() -> Path:
    """`$PONG_MCTS_CACHE`, or else `pong-mcts` in the user's cache folder."""
    if chosen := os.environ.get("PONG_MCTS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pong-mcts"


def sha256_file(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_sha256(path: Path) -> str:
    """`sha256_file`, read again only if the file has changed since it was last hashed."""
    stat = path.stat()
    stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
    memo = cache_dir() / "hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with suppress(OSError, ValueError):
        remembered = memo.read_text()
        if remembered.startswith(stamp) and len(remembered) == len(stamp) + 64:
            return remembered[-64:]
    digest = sha256_file(path)
    # File times are coarse: a second write right after the first may leave them as they are.
    if time.time() - stat.st_ctime > 2:
        write_atomically(memo, (stamp + digest).encode())
    return digest


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def staged_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a scratch file that becomes `path` if the block succeeds."""
    scratch = _scratch_beside(path)
    try:
        with open(scratch, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Give `path` all of `data`, or leave it as it was."""
    with staged_file(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def check_new_file(path: Path) -> None:
    if path.exists():
        raise UsageError(f"{path} already exists. Choose another name, or delete it first.")


def check_free(
    folder: Path, way_out: str = "Choose a new or empty folder.", ignoring: str = _LOCK
) -> None:
    """Refuse an output folder that holds anything but what a killed run left half written."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, not a folder. Choose a new or empty folder.")
    entries = folder.iterdir() if folder.is_dir() else ()
    if not all(entry.match(".*.partial") or entry.name == ignoring for entry in entries):
        raise UsageError(f"The output folder {folder} is not empty. {way_out}")


def unfinished_folder(folder: Path) -> Path:
    """Where work for `folder` waits: beside a new one, or inside one that exists."""
    beside = folder.resolve().parent / f".{folder.resolve().name}.unfinished"
    return folder / ".unfinished" if folder.is_dir() and not beside.exists() else beside


@contextmanager
def sole_writer(folder: Path, refusal: str) -> Iterator[None]:
    """Hold `folder`'s lock, which a crash frees, and clear away what a crash left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"{refusal} Wait for it, or choose another folder.") from None
    with lock:
        for scratch in folder.glob(".*.????????.partial"):
            if scratch.is_file():
                scratch.unlink()
        yield


@contextmanager
def staged_folder(folder: Path, last: str = "") -> Iterator[Path]:
    """Yield a scratch folder whose contents become `folder`'s if the block succeeds.

    A new folder appears in one rename. An empty one may be a mount or a shell's working folder,
    so it stays, and the entries move into it, ending with the one named `last`.
    """
    existed = folder.is_dir()
    scratch = _scratch_beside(folder / "contents" if existed else folder)
    scratch.mkdir()
    try:
        yield scratch
        check_free(folder)
        if existed:
            for entry in sorted(scratch.iterdir(), key=lambda entry: entry.name == last):
                entry.rename(folder / entry.name)
        else:
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
