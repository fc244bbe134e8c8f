"""The cache: its location, its locks, and a temporary replacement when it is read-only."""

import atexit
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from pong_mcts.errors import UsageError
from pong_mcts.runtime.files import (
    LOCK,
    check_writable,
    delete_unless_open,
    how_to_unlock,
    sha256_file,
    write_atomically,
)
from pong_mcts.runtime.progress import say, say_if_slow

_SILENT_SECONDS = 30  # After this long, a builder that has not touched its lock counts as dead.
# Frame stores are only a cache. A new layout, or a stricter check of values, takes a new number.
STORE_FORMAT = 4
NAME_FILE = "name.txt"  # In an entry's folder, it says what the entry holds.


def cache_dir() -> Path:
    """`$PONG_MCTS_CACHE`, or else `pong-mcts` in the user's cache folder."""
    if chosen := os.environ.get("PONG_MCTS_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "pong-mcts")


def writable(folder: Path, variable: str = "PONG_MCTS_CACHE") -> Path:
    """Return `folder` if it can be written, or else a temporary folder for this process.

    Args:
        variable: The environment variable that moves `folder`.
    """
    try:
        check_writable(folder)
    except OSError as error:
        return _temporary_folder(folder, variable, str(error.strerror))
    return folder


@cache
def _temporary_folder(folder: Path, variable: str, reason: str) -> Path:
    trouble = f"The cache {folder} cannot be written ({reason})"
    try:
        temporary = Path(tempfile.mkdtemp(prefix="pong-mcts-"))
    except OSError:
        raise UsageError(
            f"{trouble}, nor can a temporary folder. Set {variable} to a writable folder."
        ) from None
    atexit.register(_remove, temporary, os.getpid())
    say(f"{trouble}. Using {temporary} for this run; set {variable} to keep the work.")
    return temporary


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not delete the folder of its parent.
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def build_lock(folder: Path) -> Iterator[None]:
    """Let one process at a time build `folder`. The others wait for as long as it is alive.

    It shows that by touching the lock file, which works across machines and without `flock`.
    """
    path = Path(f"{folder}.lock")
    with say_if_slow(f"Waiting for another process, which is building {folder}."):
        held = _acquire(path, folder)
    with held:
        done = threading.Event()
        heartbeat = threading.Thread(target=_keep_touching, args=(path, done), daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()


def _acquire(path: Path, folder: Path) -> AbstractContextManager[object]:
    lock = FileLock(path)
    while True:
        touched = _last_touched(path)
        with suppress(Timeout):
            return lock.acquire(timeout=_SILENT_SECONDS)
        if touched is not None and touched == _last_touched(path):
            # Its scratch folder has a lock too.
            way_out = how_to_unlock(path, *folder.parent.glob(f".{folder.name}.*/{LOCK}"))
            raise UsageError(
                f"The process that was building {folder} has shown no sign of life for "
                f"{_SILENT_SECONDS} seconds. {way_out}"
            )


def _last_touched(path: Path) -> int | None:
    with suppress(OSError), path.open("rb") as file:  # Opening makes NFS ask its server.
        return os.fstat(file.fileno()).st_mtime_ns
    return None


def _keep_touching(path: Path, done: threading.Event) -> None:
    while not done.wait(_SILENT_SECONDS / 10):
        with suppress(OSError):
            os.utime(path)


def remembered_sha256(path: Path) -> str:
    """Like `sha256_file`, but read the file only if it has changed since it was last hashed."""
    stat = path.stat()
    stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
    memo = cache_dir() / "hashes" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with suppress(OSError, ValueError):
        remembered = memo.read_text(encoding="ascii")
        if remembered.startswith(stamp) and len(remembered) == len(stamp) + 64:
            return remembered[-64:]
    digest = sha256_file(path)
    # File times are coarse, so a second write right after the first may not change them.
    # On Windows `st_ctime` is the time of creation, and only `st_mtime` shows a recent write.
    if all(abs(time.time() - changed) > 2 for changed in (stat.st_ctime, stat.st_mtime)):
        with suppress(OSError):  # The stored hash only saves time.
            write_atomically(memo, (stamp + digest).encode())
    return digest


def delete_entry(entry: Path) -> bool:
    """Delete it, unless another process is building it or, on Windows, has a file of it open."""
    lock = entry.with_name(entry.name.lstrip(".").partition(".")[0] + ".lock")
    is_locked = True
    with suppress(Timeout), FileLock(lock, timeout=0) if entry.is_dir() else nullcontext():
        if delete_unless_open(entry):
            return True
        is_locked = False
    hint = f" {how_to_unlock(lock)}" if is_locked else ""
    say(
        f"{entry} is in use, so it is kept. Clear the cache again when its program has ended.{hint}"
    )
    return False
