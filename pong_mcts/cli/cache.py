"""The command `cache`: list, fill and clear what this package keeps on a machine."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from pong_mcts.cli import options as o
from pong_mcts.cli.options import Output, Result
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


def _entry(part: str, path: Path) -> Result:
    """A folder or file in a cache. It is `outdated` if this release writes a newer format."""
    name, size = path.name, 0
    with suppress(OSError, ValueError):
        name = (path / NAME_FILE).read_text(encoding="utf-8")
    for file in (path, *path.rglob("*")):
        with suppress(OSError):  # Another process may delete it, or it may be another user's.
            size += file.lstat().st_size if file.is_file() else 0
    version = re.search("[0-9]", path.parent.name) if part in _FORMATS else None
    outdated = bool(version and int(version[0]) < _FORMATS[part])
    return {"part": part, "name": name, "path": str(path), "bytes": size, "outdated": outdated}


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


@o.command(app)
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
) -> Output:
    """List the cache's entries and those in Hugging Face's cache, or fill, prune or clear ours."""
    if hidden_states and not fill:
        raise UsageError("--hidden-states says what to fill the cache with. Give --fill TASK too.")
    from pong_mcts.dataset.tasks import find_task

    columns, freed = ["hidden_state"] * hidden_states, 0
    tasks = {name: find_task(name, columns, "--hidden-states") for name in fill or ()}
    for entry in _own_entries() if clear or prune else ():
        if (clear or entry["outdated"]) and delete_entry(Path(entry["path"])):
            freed += entry["bytes"]
    for name, task in tasks.items():
        from pong_mcts.batching.frame_store import FrameStore
        from pong_mcts.dataset.games import open_games

        for split in ["train", "validation"] if task.validation_games else ["train"]:
            games = open_games(task=name, split=split, columns=columns)
            FrameStore(games, hidden_states, workers=workers)
    own = list(_own_entries())
    parts = {part: sum(one["bytes"] for one in own if one["part"] == part) for part in _PARTS}
    listed = [entry for entry in own if entry["part"] != _HASHES] + list(_hugging_face_entries())
    report = {"folder": str(cache_dir()), "bytes": sum(parts.values()), "parts": parts}
    report |= {"freed": freed, "entries": listed}
    return report, _as_text(report)


def _own_entries() -> Iterator[Result]:
    for part, patterns in _PARTS.items():
        paths = sorted(path for pattern in patterns for path in cache_dir().glob(pattern))
        yield from (_entry(part, path) for path in paths if path.suffix != ".lock")


def _hugging_face_entries() -> Iterator[Result]:
    """The Arrow files that `load` made, and this package's datasets that came from the Hub."""
    from datasets.config import HF_DATASETS_CACHE
    from huggingface_hub.constants import HF_HUB_CACHE

    for path in sorted(Path(HF_DATASETS_CACHE).glob(f"pong_mcts/*-*-{_HEX * 32}")):
        yield _entry(_LOADED, path)
    for repo in sorted(Path(HF_HUB_CACHE).glob("datasets--*")):
        if any(map(_is_our_manifest, repo.glob("snapshots/*/manifest.json"))):
            yield _entry(_DOWNLOADED, repo)


def _is_our_manifest(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return b'"pong_mcts"' in file.read(2**20)
    return False
