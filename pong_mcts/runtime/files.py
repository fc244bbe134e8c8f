"""Writing files and folders so that nothing is half written and nothing is overwritten."""

import glob
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from pong_mcts.errors import PongError, UsageError, WriteError

StrPath = str | os.PathLike[str]

_LOCK = ".lock"
_MAX_NAME = 230  # Bytes. File systems allow 255, and hidden names add to a user's.
# What file managers leave in a folder that its owner still calls empty.
_LITTER = ".*.partial", ".DS_Store", "._*", "Thumbs.db", "desktop.ini"


def sha256_file(path: StrPath) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hidden(path: Path, suffix: str) -> Path:
    name = path.name
    if len(os.fsencode(name)) > _MAX_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return path.with_name(f".{name}.{suffix}")


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return _hidden(path, f"{uuid.uuid4().hex[:8]}.partial")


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


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """A free name to make `path` under. What a killed process left there is cleared first."""
    folder = _hidden(path, "partial")
    with sole_writer(folder, f"Another process is writing {path}."):
        try:
            pattern = glob.escape(_hidden(path, "").name) + "[0-9a-f]" * 8 + ".partial"
            for leftover in (folder / "new", *path.parent.glob(pattern)):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
            yield folder / "new"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """As `staged_file`, but a file that is at `path`, or comes there meanwhile, is not replaced."""
    check_new_file(path)
    with _workspace(path) as scratch:
        with staged_file(scratch) as file:
            yield file
        try:
            os.link(scratch, path)  # Unlike a rename, it fails if the name is taken.
        except OSError:  # It is taken, or this file system has no links.
            check_new_file(path)
            scratch.rename(path)


def write_atomically(path: Path, data: bytes) -> None:
    """Give `path` all of `data`, or leave it as it was."""
    with staged_file(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def check_new_file(path: Path) -> None:
    if os.path.lexists(path):
        if _hidden(path, "partial").exists():  # Its writer may have been killed as it tidied up.
            with suppress(PongError), _workspace(path):
                pass
        raise UsageError(f"{path} already exists. Choose another name, or delete it first.")


def first_free(stem: str, suffix: str = "") -> Path:
    """The first of `stem`, `stem-2`, ..., each with `suffix`, that does not exist."""
    paths = (Path(f"{stem}{f'-{n}' * (n > 1)}{suffix}") for n in count(1))
    return next(path for path in paths if not path.exists())


def check_free(
    folder: Path, way_out: str = "Choose a new or empty folder.", ignoring: str = _LOCK
) -> None:
    """Refuse an output folder that holds anything but what a killed run left half written."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, not a folder. Choose a new or empty folder.")
    entries = folder.iterdir() if folder.is_dir() else ()
    if not all(any(map(entry.match, _LITTER)) or entry.name == ignoring for entry in entries):
        raise UsageError(f"The output folder {folder} is not empty. {way_out}")


def unfinished_folder(folder: Path) -> Path:
    """Where work for `folder` waits: beside a new one, or inside one that exists."""
    beside = _hidden(folder.resolve(), "unfinished") if folder.resolve().name else folder
    return folder / ".unfinished" if folder.is_dir() and not beside.exists() else beside


@contextmanager
def sole_writer(folder: Path, refusal: str) -> Iterator[None]:
    """Hold `folder`'s lock, which a crash frees, and clear away what a crash left half written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"{refusal} Wait for it, or choose another place.") from None
    except OSError as error:
        where = folder if folder.is_dir() else folder.parent
        raise WriteError(
            error.errno, f"{where} cannot be written ({error.strerror}). Choose another place."
        ) from None
    with lock:
        for scratch in folder.glob(".*.????????.partial"):
            if scratch.is_file():
                scratch.unlink()
        yield


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose contents become `folder`'s if the block succeeds.

    A new folder appears in one rename. An empty one may be a mount or a shell's working folder,
    so it stays, and the entries move into it.
    """
    existed = folder.is_dir()
    with _workspace(folder / "contents" if existed else folder) as scratch:
        scratch.mkdir()
        yield scratch
        check_free(folder)
        if not existed:
            scratch.rename(folder)
        for entry in list(scratch.iterdir()) if existed else ():
            entry.rename(folder / entry.name)
