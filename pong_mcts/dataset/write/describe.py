"""What a manifest says of a dataset's games."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pong_mcts.dataset import schema
from pong_mcts.dataset.configs import EPISODES, games_of
from pong_mcts.dataset.manifest import Manifest
from pong_mcts.dataset.write.shards import EPISODES_FILE, plan_shards
from pong_mcts.game.emulator import emulator_identity
from pong_mcts.game.log import GameLog
from pong_mcts.spec import FORMAT_VERSIONS, SPLITS, VERSION


def describe(logs: Sequence[GameLog], configs: Sequence[str]) -> Manifest:
    """The part of a manifest that the logs determine. Configs without games are left out."""
    held = {config: games_of(config, logs) for config in configs}
    search = logs[0].search
    manifest: Manifest = {
        "format_version": FORMAT_VERSIONS["dataset"],
        "pong_mcts": VERSION,
        **emulator_identity(),
        "expert_sha256": logs[0].agent or None,
        "simulations": search.simulations if search else None,
        "configs": {
            config: {
                "columns": list(schema.features(config, logs)),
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


def _describe_split(config: str, logs: list[GameLog]) -> dict[str, Any]:
    scores, epsilons = [log.score for log in logs], [log.plan.epsilon for log in logs]
    return {
        "rows": len(logs) if config == EPISODES else sum(map(len, logs)),
        "games": len(logs),
        "mean_return": float(np.mean(scores)),
        "return_range": [min(scores), max(scores)],
        "epsilon_range": [min(epsilons), max(epsilons)],
        "protocols": sorted({log.plan.start.protocol for log in logs}),
        "files": [EPISODES_FILE] if config == EPISODES else [],
    }
