"""A dataset that is being written: a hidden folder with one writer, which outlives a crash."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from pong_mcts.dataset.source import MANIFEST_FILE, Manifest, read_manifest
from pong_mcts.dataset.write.card import CARD_FILE
from pong_mcts.errors import DataError, UsageError, differences
from pong_mcts.runtime.files import (
    check_free,
    check_new_file,
    move,
    sole_writer,
    unfinished_folder,
    write_json,
)
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FORMAT_VERSIONS


class Draft:
    """The hidden folder in which the dataset for `out` is made.

    Attributes:
        contents: The dataset so far.
        games: Finished blocks of games.
    """

    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, unfinished_folder(out)
        self.contents = self.folder / "contents"
        self.games, self._receipts = self.folder / "games", self.folder / "receipts"
        self._settings, self._sealed = self.folder / "settings.json", self.folder / "sealed.json"

    def receipt(self, shard: str) -> Path:
        """The file that says that a shard is whole. It holds the hashes of the shard's frames."""
        return self._receipts / f"xxh3-{shard}.bin"

    def check_free(self) -> None:
        way_out = "Choose a new or empty folder."
        if (self.out / MANIFEST_FILE).is_file():
            way_out = f"It holds a finished dataset. {way_out}"
        check_free(self.out, way_out, ignoring=self.folder.name)

    def take_up(self, settings: dict[str, Any]) -> None:
        """Start, or go on from a try that had the same settings."""
        if not self._settings.exists():
            write_json(self._settings, settings)
            return
        try:
            odd = differences(dict(json.loads(self._settings.read_bytes())), settings)
        except (TypeError, ValueError):
            raise DataError(f"{self._settings} is damaged. Delete its folder.") from None
        if odd:
            raise UsageError(
                f"An unfinished job for {self.out} was started with {odd}. Run it with the same "
                f"settings to finish it, or delete {self.folder} to start anew."
            )
        say(f"Going on with the unfinished job in {self.folder}.")

    def sealed(self) -> Manifest | None:
        """The manifest, if an earlier try made every file and only their delivery remains."""
        if not self._sealed.exists():
            return None
        manifest = read_manifest(self._sealed)
        names = [*manifest["files"], CARD_FILE, MANIFEST_FILE]
        whole = all((self.contents / name).exists() or (self.out / name).exists() for name in names)
        return manifest if whole else None

    def deliver(self, manifest: Manifest) -> Manifest:
        """Move the contents to `out`. A new folder appears in one rename."""
        if not self._sealed.exists():
            self.check_free()
        write_json(self._sealed, manifest)
        if not self.out.is_dir():
            move(self.contents, self.out)
        # An empty folder may be a mount or a shell's working folder, so it stays. Without the
        # card `datasets` would guess at the splits, and the manifest says that all has arrived.
        order = {CARD_FILE: -1, MANIFEST_FILE: 1}
        for entry in sorted(self.contents.glob("*"), key=lambda entry: order.get(entry.name, 0)):
            check_new_file(self.out / entry.name)
            move(entry, self.out / entry.name)
        return manifest

    def has_finished_work(self) -> bool:
        pieces = chain(self.games.glob("*.parquet"), self._receipts.glob("*.bin"))
        return any(pieces) or self._sealed.exists()

    def discard_work(self) -> None:
        for large in (self.games, self._receipts, self.contents):
            shutil.rmtree(large, ignore_errors=True)

    def clear(self) -> None:
        self.discard_work()
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def open_draft(out: Path, settings: dict[str, Any], resumable: bool = True) -> Iterator[Draft]:
    """The draft for the new or empty folder `out`. If the block fails, finished work is kept.

    Args:
        resumable: False if `settings` do not tell one try's work from another's. Then only a
            dataset that is whole is kept.
    """
    draft = Draft(out)
    if not draft.folder.exists():
        draft.check_free()
    with sole_writer(draft.folder, f"Another process is writing {out}."):
        draft.take_up(settings | {"format": FORMAT_VERSIONS["dataset"]})
        try:
            if draft.sealed() is None:
                draft.check_free()
                if not resumable:
                    draft.discard_work()
            yield draft
        except BaseException:
            if draft.has_finished_work() and (resumable or draft.sealed()):
                say(f"What is finished waits in {draft.folder}. The same command goes on from it.")
            else:
                draft.clear()
            raise
        draft.clear()
