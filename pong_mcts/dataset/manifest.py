"""`manifest.json`: what a dataset holds, what made it, and the hash of every file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.dataset import schema
from pong_mcts.dataset.shards import EPISODES_FILE, plan_shards
from pong_mcts.errors import DataError, check_format_version
from pong_mcts.game.emulator import emulator_identity
from pong_mcts.game.log import GameLog
from pong_mcts.spec import FORMAT_VERSIONS, SPLITS, VERSION

MANIFEST_FILE = "manifest.json"
LOGS_FILE = "logs/games.parquet"
EXPERT_FILE = "expert.safetensors"
MAX_BYTES = 64 * 2**20

Manifest = dict[str, Any]


def describe(logs: Sequence[GameLog], configs: Sequence[str]) -> Manifest:
    """The part of a manifest that the logs determine. Configs without games are left out."""
    searched = schema.were_searched(logs)
    held = {config: schema.games_of(config, logs) for config in configs}
    search = logs[0].search
    manifest: Manifest = {
        "format_version": FORMAT_VERSIONS["dataset"],
        "pong_mcts": VERSION,
        **emulator_identity(),
        "expert_sha256": logs[0].agent or None,
        "simulations": int(search.visit_counts[0].sum()) if search else None,
        "configs": {
            config: {
                "columns": list(schema.features(config, searched)),
                "splits": {s: _describe_split(config, splits[s]) for s in SPLITS if s in splits},
            }
            for config, splits in held.items()
            if splits
        },
    }
    for shard in plan_shards(logs, configs):
        for config in shard.configs:
            manifest["configs"][config]["splits"][shard.split]["files"].append(shard.file(config))
    return manifest


def is_imported(manifest: Manifest) -> bool:
    """Imported data has no logs, so it cannot be replayed, and may lack any column."""
    return "imported_sha256" in manifest


def _describe_split(config: str, logs: list[GameLog]) -> dict[str, Any]:
    scores, epsilons = [log.score for log in logs], [log.plan.epsilon for log in logs]
    return {
        "rows": len(logs) if config == schema.EPISODES else sum(map(len, logs)),
        "games": len(logs),
        "mean_return": float(np.mean(scores)),
        "return_range": [min(scores), max(scores)],
        "epsilon_range": [min(epsilons), max(epsilons)],
        "protocols": sorted({log.plan.start.protocol for log in logs}),
        "files": [EPISODES_FILE] if config == schema.EPISODES else [],
    }


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, and check the parts that readers go on to rely on."""
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is larger than the 64 MiB limit for a manifest.")
    try:
        manifest: Manifest = json.loads(path.read_bytes())
        check_format_version("dataset", manifest.get("format_version"), path)
        names = list(manifest["files"])
        for config in manifest["configs"].values():
            list(config["columns"])
            for split in config["splits"].values():
                int(split["rows"] + (split["games"] or 0) + (split["mean_return"] or 0))
                names += split["files"]
        outside = [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]
    except DataError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path} is damaged ({type(error).__name__}: {error}). Build or copy the dataset again."
        ) from None
    if outside:
        raise DataError(f"{path} lists {outside[0]!r}, which is outside the dataset's folder.")
    return manifest
