"""Writing files and folders so that nothing is half written and nothing is overwritten."""

import hashlib
import json
import os
import shlex
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import list2cmdline
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from pong_mcts.errors import PongError, UsageError, WriteError

StrPath = str | os.PathLike[str]

LOCK = ".lock"
_MAX_NAME = 230  # In bytes. File systems allow 255, and a hidden name is longer than the user's.
# A folder that holds only scratch files and the files of a file manager counts as empty.
_IGNORED = ".*.partial", ".DS_Store", "._*", "Thumbs.db", "desktop.ini"
_SCRATCH_FOLDERS = ".*partial", ".*unfinished"
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32  # The errors of Windows for a file that is open.
_RENAME_SECONDS = 5.0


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


def check_writable(folder: Path) -> None:
    """Create `folder` if it is missing, and raise `OSError` if no file can be written in it.

    `tempfile` cannot do this: on Windows it takes a refusal for a name clash, and keeps retrying.
    """
    probe = _scratch_beside(folder / "probe")
    probe.touch(exist_ok=False)
    probe.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """`os.replace`, which waits a few seconds if either path is open in another program.

    Windows refuses to move or replace an open file, and virus scanners briefly open new ones.
    """
    deadline = time.monotonic() + _RENAME_SECONDS
    while True:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in (_ACCESS_DENIED, _SHARING_VIOLATION):
                raise
            if time.monotonic() > deadline:
                raise WriteError(
                    error.errno,
                    f"{target} cannot be written, because it is read-only or open in another "
                    "program. Close that program, and run the command again.",
                ) from None
        time.sleep(0.05)


def delete_unless_open(path: Path) -> bool:
    """Delete a file or a folder, and return whether it is gone.

    Windows cannot delete a file that is open or memory-mapped. A folder that holds one is left
    whole, because the program that uses it may still need its other files.
    """
    is_folder = path.is_dir() and not path.is_symlink()
    try:
        for file in filter(Path.is_file, path.rglob("*") if is_folder else ()):
            file.replace(file)  # This changes nothing, but fails where deleting would.
        shutil.rmtree(path) if is_folder else path.unlink(missing_ok=True)
    except PermissionError as error:
        if getattr(error, "winerror", None) != _SHARING_VIOLATION:
            raise
        return False
    return True


@contextmanager
def staged_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a scratch file that becomes `path` if the block succeeds."""
    scratch = _scratch_beside(path)
    try:
        with open(scratch, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """Yield a scratch path for making `path`, after deleting what a killed process left there."""
    folder = _hidden(path, "partial")
    with sole_writer(folder, f"Another process is writing {path}."):
        try:
            delete_unless_open(folder / "new")
            yield folder / "new"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Like `staged_file`, but never replace a file, even one that appears during the block."""
    check_new_file(path)
    with _workspace(path) as scratch:
        with staged_file(scratch) as file:
            yield file
        try:
            os.link(scratch, path)  # Unlike a rename, it fails if the name is taken.
        except OSError:  # The name is taken, or this file system has no hard links.
            check_new_file(path)
            move(scratch, path)


def write_atomically(path: Path, data: bytes) -> None:
    """Write all of `data` to `path`, or leave `path` as it was."""
    with staged_file(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


def check_new_file(path: Path) -> None:
    """Refuse a name that is taken or cannot be written, before the work of making its contents."""
    if os.path.lexists(path):
        if _hidden(path, "partial").exists():  # Its writer may have been killed while cleaning up.
            with suppress(PongError), _workspace(path):
                pass
        raise UsageError(f"{path} already exists. Choose another name, or delete it first.")
    nearest = next((folder for folder in path.parents if os.path.exists(folder)), None)
    if nearest and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        with _workspace(path):  # Raises the `WriteError` that writing would, with the reason.
            pass


def check_free(
    folder: Path, way_out: str = "Choose a new or empty folder.", ignoring: str = LOCK
) -> None:
    """Refuse an output folder that is not empty. Scratch files of a killed run do not count."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, not a folder. Choose a new or empty folder.")
    entries = folder.iterdir() if folder.is_dir() else ()
    if not all(any(map(entry.match, _IGNORED)) or entry.name == ignoring for entry in entries):
        raise UsageError(f"The output folder {folder} is not empty. {way_out}")


def unfinished_folder(folder: Path) -> Path:
    """Where unfinished work for `folder` is kept: inside it if it exists, or else beside it."""
    beside = _hidden(folder.resolve(), "unfinished") if folder.resolve().name else folder
    return folder / ".unfinished" if folder.is_dir() and not beside.exists() else beside


def how_to_unlock(*locks: Path) -> str:
    """Where a file system has no `flock`, a lock is a file that outlives a killed job."""
    paths = [str(lock.absolute()) for lock in locks]
    command = "del " + list2cmdline(paths) if os.name == "nt" else shlex.join(["rm", *paths])
    return f"If that process is gone, delete its lock with `{command}`."


@contextmanager
def sole_writer(folder: Path, refusal: str) -> Iterator[None]:
    """Lock `folder`, and delete the scratch files that a crash left there.

    Args:
        refusal: The first sentence of the error, if another process holds the lock.
    """
    try:
        check_writable(folder)
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise UsageError(
            f"{refusal} Wait for it, or choose another place. {how_to_unlock(folder / LOCK)}"
        ) from None
    except OSError as error:
        where = folder if folder.is_dir() else folder.parent
        raise WriteError(
            error.errno, f"{where} cannot be written ({error.strerror}). Choose another place."
        ) from None
    try:
        with lock:
            for scratch in filter(Path.is_file, folder.glob(".*.????????.partial")):
                delete_unless_open(scratch)
            yield
    finally:
        # The block may delete its scratch folder. Windows keeps that folder until the lock is
        # released, which deletes the lock file.
        if any(map(folder.match, _SCRATCH_FOLDERS)):
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose contents become `folder`'s if the block succeeds.

    A new folder appears in one rename. An existing empty folder may be a mount point or a shell's
    working directory, so it is kept, and the entries are moved into it.
    """
    existed = folder.is_dir()
    with _workspace(folder / "contents" if existed else folder) as scratch:
        scratch.mkdir()
        yield scratch
        check_free(folder)
        if not existed:
            move(scratch, folder)
        for entry in list(scratch.iterdir()) if existed else ():
            move(entry, folder / entry.name)
