"""The command `cache`: list, fill and clear what this package keeps on a machine."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.output import Result, prints
from pong_mcts.errors import UsageError
from pong_mcts.runtime.cache import NAME_FILE, STORE_FORMAT, cache_dir, delete_entry
from pong_mcts.spec import FORMAT_VERSIONS

app = Typer()

_HEX = "[0-9a-f]"
_STORES, _HASHES, _RELEASE = "frame stores", "file hashes", "built release"
_LOADED, _DOWNLOADED = "loaded rows", "downloads"  # These are in Hugging Face's cache.
# The cache may share its folder with a user's files, so only these are ever counted or deleted.
_PARTS = {
    _STORES: (f"frames-[0-9]/{_HEX * 64}*", "frames-[0-9]/.*.partial"),
    _HASHES: (f"hashes/{_HEX * 64}",),
    _RELEASE: (f"release/[0-9]-{_HEX * 16}/*",),
    "search trees": (f"trees/{_HEX * 32}", "trees/.*.partial"),
}
_FORMATS = {_STORES: STORE_FORMAT, _RELEASE: FORMAT_VERSIONS["dataset"]}


@dataclass(frozen=True)
class Entry:
    """A folder or file in a cache. It is `outdated` if this release writes a newer format."""

    part: str
    name: str
    path: str
    bytes: int
    outdated: bool

    @classmethod
    def of(cls, part: str, path: Path) -> "Entry":
        name, size = path.name, 0
        with suppress(OSError, ValueError):
            name = (path / NAME_FILE).read_text(encoding="utf-8")
        for file in (path, *path.rglob("*")):
            with suppress(OSError):  # Another process may delete it, or it may be another user's.
                size += file.lstat().st_size if file.is_file() else 0
        version = re.search("[0-9]", path.parent.name) if part in _FORMATS else None
        return cls(part, name, str(path), size, bool(version and int(version[0]) < _FORMATS[part]))


def _as_text(report: Result) -> str:
    def line(size: int, text: str) -> str:
        return f"{size / 1e6:>10,.1f} MB  {text}"

    lines, elsewhere = [report["folder"]], []
    for part, size in report["parts"].items():
        lines.append(line(size, part))
        for entry in (entry for entry in report["entries"] if entry["part"] == part):
            note = " (an older format, which --prune deletes)" * entry["outdated"]
            lines.append(line(entry["bytes"], f"  {entry['name']}{note}"))
    for entry in (entry for entry in report["entries"] if entry["part"] not in _PARTS):
        elsewhere.append(line(entry["bytes"], f"{entry['part']}: {entry['path']}"))
    lines += ["In Hugging Face's cache, which --clear leaves alone", *elsewhere] * bool(elsewhere)
    return "\n".join(lines + [f"Freed {report['freed'] / 1e6:,.1f} MB."] * bool(report["freed"]))


@app.command()
@prints(_as_text)
def cache(
    fill: Annotated[
        list[str] | None,
        Option(metavar="TASK", help="Build this task's frame stores. Repeat it for more tasks."),
    ] = None,
    hidden_states: Annotated[
        bool, Option("--hidden-states", help="With --fill: store the tasks' hidden states too.")
    ] = False,
    workers: o.Workers = None,
    prune: Annotated[bool, Option("--prune", help="Delete the entries of older formats.")] = False,
    clear: Annotated[bool, Option("--clear", help="Delete it. It is rebuilt on demand.")] = False,
) -> Result:
    """List the cache's entries and those in Hugging Face's cache, or fill, prune or clear ours."""
    tasks, freed = fill or [], 0
    _check_tasks(tasks, hidden_states)
    for entry in _own_entries() if clear or prune else ():
        if (clear or entry.outdated) and delete_entry(Path(entry.path)):
            freed += entry.bytes
    for task in tasks:
        _fill(task, hidden_states, workers)
    own = list(_own_entries())
    parts = {part: sum(entry.bytes for entry in own if entry.part == part) for part in _PARTS}
    report = {"folder": str(cache_dir()), "bytes": sum(parts.values()), "parts": parts}
    listed = [entry for entry in own if entry.part != _HASHES] + list(_hugging_face_entries())
    return report | {"freed": freed, "entries": [*map(asdict, listed)]}


def _own_entries() -> Iterator[Entry]:
    for part, patterns in _PARTS.items():
        paths = sorted(path for pattern in patterns for path in cache_dir().glob(pattern))
        yield from (Entry.of(part, path) for path in paths if path.suffix != ".lock")


def _hugging_face_entries() -> Iterator[Entry]:
    """The Arrow files that `load` made, and this package's datasets that came from the Hub."""
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    for path in sorted(Path(HF_DATASETS_CACHE).glob(f"pong_mcts/*-*-{_HEX * 32}")):
        yield Entry.of(_LOADED, path)
    for repo in sorted(Path(HF_HUB_CACHE).glob("datasets--*")):
        if any(map(_is_our_manifest, repo.glob("snapshots/*/manifest.json"))):
            yield Entry.of(_DOWNLOADED, repo)


def _is_our_manifest(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b'"pong_mcts"' in file.read(2**20)
    return False


def _check_tasks(tasks: list[str], hidden_states: bool) -> None:
    """Refuse a mistake before anything is deleted or built."""
    if hidden_states and not tasks:
        raise UsageError("--hidden-states says what to fill the cache with. Give --fill TASK too.")
    for task in tasks:
        from pong_mcts.dataset.tasks import find_task

        find_task(task, ["hidden_state"] * hidden_states, "--hidden-states")


def _fill(task: str, hidden_states: bool, workers: int | None) -> None:
    from pong_mcts.batching.frame_store import FrameStore
    from pong_mcts.dataset.games import open_games
    from pong_mcts.dataset.tasks import TASKS

    for split in ["train", "validation"] if TASKS[task].validation_games else ["train"]:
        games = open_games(task=task, split=split, columns=["hidden_state"] * hidden_states)
        FrameStore(games, hidden_states, workers=workers)
