"""The cache: where it is, what it holds, and what stands in for it when it is read-only."""

import atexit
import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pong_mcts.errors import UsageError
from pong_mcts.runtime.files import sha256_file, write_atomically
from pong_mcts.runtime.progress import say

# The cache may share its folder with a user's files, so only these are ever counted or deleted.
_PARTS = {"frames-[0-9]/" + "[0-9a-f]" * 64 + "*": "frame stores"}
_PARTS |= {"frames-[0-9]/.*.partial": "frame stores", "hashes/" + "[0-9a-f]" * 64: "file hashes"}
_PARTS |= {"release/[0-9]-" + "[0-9a-f]" * 16 + "/*": "built release"}


def cache_dir() -> Path:
    """`$PONG_MCTS_CACHE`, or else `pong-mcts` in the user's cache folder."""
    if chosen := os.environ.get("PONG_MCTS_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "pong-mcts")


def writable(folder: Path, variable: str = "PONG_MCTS_CACHE") -> Path:
    """`folder`; or, if it cannot be written, one that lasts until this process ends.

    Args:
        variable: The environment variable that moves `folder`.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return _stand_in(folder, variable, str(error.strerror))
    return folder


@cache
def _stand_in(folder: Path, variable: str, reason: str) -> Path:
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
    if os.getpid() == owner:  # A fork must not take it away from its parent.
        shutil.rmtree(folder, ignore_errors=True)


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
        with suppress(OSError):  # It only saves time.
            write_atomically(memo, (stamp + digest).encode())
    return digest


def cache_report(clear: bool = False) -> dict[str, Any]:
    """The cache's folder and the bytes of each part, after deleting them if `clear` is set.

    What another process is building is left alone.
    """
    root, freed = cache_dir(), 0
    parts = dict.fromkeys(_PARTS.values(), 0)
    for pattern, part in _PARTS.items():
        for entry in sorted(root.glob(pattern)):
            size = _bytes_in(entry)
            if clear and entry.suffix != ".lock" and _delete(entry):
                freed += size
            else:
                parts[part] += size
    return {"folder": str(root), "bytes": sum(parts.values()), "parts": parts, "freed": freed}


def _bytes_in(entry: Path) -> int:
    size = 0
    for path in (entry, *entry.rglob("*")):
        with suppress(FileNotFoundError):
            size += path.stat().st_size if path.is_file() else 0
    return size


def _delete(entry: Path) -> bool:
    if not entry.is_dir() or entry.is_symlink():
        entry.unlink(missing_ok=True)
        return True
    builder = entry.with_name(entry.name.lstrip(".").partition(".")[0] + ".lock")
    with suppress(Timeout), FileLock(builder, timeout=0):
        shutil.rmtree(entry)
    return not entry.exists()
