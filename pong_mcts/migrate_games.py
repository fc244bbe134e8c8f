"""The `data` hashes that 0.2.0 to 0.4.0 wrote into loader states and `run.json`.

They stood for the tables that a loader read, where today's stand for its games.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Releases that wrote the same rows as other bytes, and what marks a hash from one of their runs.
BEFORE_FAST_FILES = "0.1.0", "0.2.0"
SLOW_FILES = "slow-files:"


def cannot_be_compared(saved: str, manifest: Mapping[str, Any]) -> bool:
    """Whether `saved` is of files that no later release writes, and the data's are later ones."""
    return saved.startswith(SLOW_FILES) and manifest.get("pong_mcts") not in BEFORE_FAST_FILES


def is_earlier_hash_of(
    saved: str,
    ids: list[int],
    columns: Sequence[str],
    task_hash: str | None,
    checksums: Sequence[tuple[int, str]],
    describe_files: Callable[[], Sequence[dict[str, Any]]],
) -> bool:
    """Whether an earlier release would have saved `saved` for the games `ids`.

    Args:
        columns: Those of the frame store, without extra ones.
        checksums: A task's games, each as its id and its checksum.
        describe_files: Gives `dataset.load.describe_files`, which may have to build them.
    """
    if saved.startswith("replayed-"):
        return saved == "replayed-" + _hash((_hash([list(columns), *checksums]), ids))
    parts = describe_files()
    keys = [_tables_key(part, bool(task_hash)) for part in parts]
    tables = [_hash([task_hash, *keys] if task_hash else keys)]
    if len(parts) == 1 and not task_hash:  # It may have been given alone, or in a list.
        # The cache may have held the details of only the chosen games.
        tables += [keys[0], _tables_key(parts[0] | {"lengths": dict.fromkeys(ids)}, False)]
    return saved.removeprefix(SLOW_FILES) in [_hash((key, ids)) for key in tables]


def _tables_key(part: Mapping[str, Any], of_task: bool) -> str:
    if "rows" in part:
        return str(part["rows"])
    key = hashlib.sha256("".join(part["files"]).encode()).hexdigest()
    if of_task or part["details"]:
        return _hash([key, list(part["lengths"])])
    return _hash([key, part["lengths"]]) if part["numbered"] else key


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
