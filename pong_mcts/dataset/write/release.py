"""The bundled release as a source: described from its logs, and built into the cache on demand."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from pong_mcts.dataset.bundled import bundled_games, bundled_players, logs_files
from pong_mcts.dataset.configs import CONFIGS, games_of
from pong_mcts.dataset.manifest import MANIFEST_FILE, Manifest
from pong_mcts.dataset.write.build import write_dataset
from pong_mcts.dataset.write.describe import describe
from pong_mcts.errors import UsageError
from pong_mcts.runtime.cache import build_lock, cache_dir, writable
from pong_mcts.runtime.files import sha256_file
from pong_mcts.runtime.progress import say
from pong_mcts.spec import FORMAT_VERSIONS


def describe_release() -> Manifest:
    """Each config as it is when it is built alone, so `episodes` has only the expert's games."""
    experts = [name for name, config in CONFIGS.items() if not config.player]
    manifest = describe(bundled_games(experts), experts)
    others = [name for name in CONFIGS if name not in experts]
    manifest["configs"] |= describe(bundled_games(others), others)["configs"]
    return manifest


def cached_release(
    config: str,
    split: str | None,
    episodes: Collection[int] | None = None,
    workers: int | None = None,
) -> Path:
    """A folder that holds `config`, built if necessary.

    If `episodes` or a split other than `train` is asked for, only those games are built.
    """
    root = cache_dir() / "release"
    key = f"{FORMAT_VERSIONS['dataset']}-{sha256_file(*logs_files([config]))[:16]}"
    if episodes is None and (root / key / config / MANIFEST_FILE).exists():
        return root / key / config
    names, logs = [config], bundled_games([config])
    splits = games_of(config, logs)
    held = {log.plan.episode_id for log in (splits.get(split, []) if split else logs)}
    if episodes is None and split not in ("train", None) and held:
        episodes = held
    if episodes is not None and set(episodes) != {log.plan.episode_id for log in logs}:
        if unknown := sorted(set(episodes) - held):
            raise UsageError(f"Unknown episode ids {unknown[:10]}. This split has {sorted(held)}.")
        logs = [log for log in logs if log.plan.episode_id in episodes]
        names.insert(
            0, f"{config}-{hashlib.sha256(repr(sorted(episodes)).encode()).hexdigest()[:16]}"
        )
    for name in names:
        if (root / key / name / MANIFEST_FILE).exists():
            return root / key / name
    folder = writable(root) / key / names[0]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with build_lock(folder):
        if not (folder / MANIFEST_FILE).exists():
            say(f"Building {len(logs)} game(s) of the release's {config!r} into {folder}, once.")
            write_dataset(folder, logs, (config,), bundled_players(), workers)
    return folder
