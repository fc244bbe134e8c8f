"""What Windows does to files, imitated here. `scripts/test_windows` meets the real thing."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest
from filelock import FileLock

from pong_mcts.errors import WriteError
from pong_mcts.runtime import cache, files


def windows_error(code):
    error = PermissionError(errno.EACCES, "Access denied")
    error.winerror = code
    return error


def test_a_folder_that_denies_writes_is_tried_once(tmp_path, monkeypatch):
    """On Windows, `tempfile` retries in such a folder two billion times."""
    denied, real_open, tries = tmp_path / "denied", os.open, []

    def open_unless_denied(path, *args, **options):
        if Path(path).is_relative_to(denied):
            tries.append(path)
            raise windows_error(5)
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, "open", open_unless_denied)
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    assert not cache.writable(denied).is_relative_to(denied)
    with pytest.raises(WriteError, match="cannot be written"), files.sole_writer(denied, ""):
        pass
    assert len(tries) == 2


def test_a_file_that_is_briefly_open_is_replaced_and_one_that_stays_open_is_named(
    tmp_path, monkeypatch
):
    path, real_replace, refusals = tmp_path / "curve.png", os.replace, [5, 32]

    def replace(source, target):
        if refusals:
            raise windows_error(refusals.pop())
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    files.write_atomically(path, b"first")
    refusals += [5] * 1000
    monkeypatch.setattr(files, "_RENAME_SECONDS", 0.1)
    with pytest.raises(WriteError, match=r"curve\.png .* open in another program"):
        files.write_atomically(path, b"second")
    assert path.read_bytes() == b"first" and list(tmp_path.iterdir()) == [path]


def test_clearing_the_cache_leaves_a_store_whole_if_it_is_in_use(own_cache, monkeypatch, capsys):
    used, idle = (own_cache / "frames-2" / (digit * 64) for digit in "01")
    for store in (used, idle):
        for name in ("index.json", "words.bin"):
            files.write_atomically(store / name, b"12345")
    real_replace = Path.replace

    def replace(source, target):
        if source == used / "words.bin":
            raise windows_error(32)
        return real_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert [cache.delete_entry(store) for store in (used, idle)] == [False, True]
    assert len(list(used.iterdir())) == 2 and not idle.exists()
    assert f"{used} is in use" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Every test that writes a dataset shows it there.")
def test_a_scratch_folder_is_removed_though_its_lock_file_cannot_be(tmp_path, monkeypatch):
    """Windows keeps a folder that holds an open lock file, and the release deletes that file."""

    class WindowsLock(FileLock):
        def release(self, force=False):
            super().release(force)
            Path(self.lock_file).unlink(missing_ok=True)

    monkeypatch.setattr(files, "FileLock", WindowsLock)
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    (tmp_path / "empty").mkdir()
    for out in (tmp_path / "new", tmp_path / "empty"):
        with (
            files.sole_writer(files.unfinished_folder(out), ""),
            files.sole_writer(out / "run", ""),
        ):
            pass
    with files.staged_folder(tmp_path / "staged"):
        pass
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left == {"new", "new/run", "empty", "empty/run", "staged"}


def test_the_hash_of_an_old_file_that_was_just_rewritten_is_not_stored(
    tmp_path, own_cache, monkeypatch
):
    """On Windows `st_ctime` is the time of creation, so only `st_mtime` shows the write."""
    path, later = tmp_path / "file", time.time() + 60
    path.write_bytes(b"x")
    os.utime(path, (later, later))
    monkeypatch.setattr(time, "time", lambda: later + 1)
    cache.remembered_sha256(path)
    assert not own_cache.exists()
    monkeypatch.setattr(time, "time", lambda: later + 3)
    cache.remembered_sha256(path)
    assert len(list(own_cache.glob("hashes/*"))) == 1
