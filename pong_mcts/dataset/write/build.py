"""From game logs to a dataset folder, which is a Hub repo as it stands."""

import hashlib
import shutil
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.dataset.bundled import Players, bundled_games, bundled_players, say_what_is_left_out
from pong_mcts.dataset.configs import ALL, CONFIGS, EPISODES
from pong_mcts.dataset.manifest import LOGS_FILE, MANIFEST_FILE, Manifest, weights_files
from pong_mcts.dataset.write.card import CARD_FILE, render_card
from pong_mcts.dataset.write.describe import describe
from pong_mcts.dataset.write.draft import Draft, open_draft
from pong_mcts.dataset.write.picture import PICTURE_FILE, RETURNS_FILE, write_picture, write_returns
from pong_mcts.dataset.write.shards import (
    Shard,
    ShardSender,
    ShardWriter,
    plan_shards,
    write_episodes,
)
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.game.log import GameLog, write_logs
from pong_mcts.runtime.files import StrPath, sha256_file, write_atomically, write_json
from pong_mcts.runtime.processes import Cluster, run_jobs
from pong_mcts.runtime.progress import PATIENCE, progress_bar
from pong_mcts.runtime.ray_cluster import open_workers


def build(
    out: StrPath,
    *,
    episodes: int | None = None,
    configs: Sequence[str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Manifest:
    """Build the release from the bundled logs, into the new or empty folder `out`.

    After an interruption, the same call resumes from the shards that were finished.

    Args:
        episodes: Build only this many games of each player, starting from the first.
        configs: Config names, or `all`. By default, all but `medium`, `replay` and `details`.
        workers: The number of processes. By default, one for each core, up to four.
        ray: A Ray cluster's address, or `local`, to run the workers there.
    """
    if configs is None:
        configs = [name for name, config in CONFIGS.items() if not config.on_request]
    configs = [configs] if isinstance(configs, str) else list(configs)
    if not configs:
        raise UsageError("configs is empty. Name some, or leave it out for the usual ones.")
    for config in configs:
        check_choice("config", config, [*CONFIGS, ALL])
    chosen = tuple(config for config in CONFIGS if config in configs or ALL in configs)
    logs = bundled_games(chosen, episodes)
    if episodes is not None:
        say_what_is_left_out(chosen, logs)
    return write_dataset(Path(out).expanduser(), logs, chosen, bundled_players(), workers, ray)


def write_dataset(
    out: Path,
    logs: Sequence[GameLog],
    configs: Sequence[str],
    players: Players,
    workers: int | None = None,
    ray: str | None = None,
) -> Manifest:
    """Replay `logs`, played by `players`, into `out`. It appears whole or not at all."""
    games = hashlib.sha256(repr([(log.plan, log.checksum) for log in logs]).encode()).hexdigest()
    settings = {"command": "build", "configs": list(configs), "episodes": len(logs)}
    with (
        open_draft(out, settings | {"games": games[:16]}) as draft,
        open_workers(workers, ray) as pool,
    ):
        return draft.deliver(draft.sealed() or fill(draft, logs, configs, players, pool))


def fill(
    draft: Draft,
    logs: Sequence[GameLog],
    configs: Sequence[str],
    players: Players,
    workers: int | Cluster,
    facts: Manifest | None = None,
) -> Manifest:
    """Write what the draft's contents lack of the dataset. `facts` go into its manifest."""
    manifest, folder = describe(logs, configs) | (facts or {}), draft.contents
    shards = list(plan_shards(logs, configs))
    _write_shards(draft, shards, players, workers)
    frames: dict[str, dict[str, list[np.ndarray]]] = {}
    for shard in shards:
        hashes = np.fromfile(_receipt(draft, shard), np.uint64)
        for config in shard.configs:
            frames.setdefault(config, {}).setdefault(shard.split, []).append(hashes)
    for config, splits in frames.items():
        manifest["configs"][config] |= _variety(splits)
    if EPISODES in configs:
        write_episodes(folder, logs)

    write_picture(folder / PICTURE_FILE, logs[0], players.get(logs[0].agent))
    if any(CONFIGS[config].player for config in manifest["configs"]):
        write_returns(folder / RETURNS_FILE, logs)
    write_logs(folder / LOGS_FILE, logs)
    for digest, name in weights_files(logs).items():
        shutil.copyfile(players[digest], folder / name)
    seal(folder, manifest)
    return manifest


def _receipt(draft: Draft, shard: Shard) -> Path:
    """It holds the shard's frame hashes, and is named for their kind."""
    return draft.receipts / f"xxh3-{shard.configs[0]}-{shard.split}-{shard.number}.bin"


def _write_shards(
    draft: Draft, shards: Sequence[Shard], players: Players, workers: int | Cluster
) -> None:
    """Keep the shards that an earlier try finished, drop all else, and write the rest."""
    whole, missing = set(), []
    for shard in shards:
        files = {draft.contents / shard.file(config) for config in shard.configs}
        if all(path.exists() for path in (_receipt(draft, shard), *files)):
            whole |= files
        else:
            _receipt(draft, shard).unlink(missing_ok=True)
            missing.append(shard)
    draft.contents.mkdir(exist_ok=True)
    for path in set(draft.contents.rglob("*")) - whole:
        if path.is_file():
            path.unlink()

    results: Generator[Any, None, None]
    if isinstance(workers, Cluster):
        each = {shard.player: shard for shard in missing if shard.needs_network}
        encoders = {digest: shard.encoder(players) for digest, shard in each.items()}
        results = run_jobs(ShardSender, (encoders,), missing, workers)
    else:
        results = run_jobs(ShardWriter, (draft.contents, players), missing, workers)
    rows, left = (sum(shard.rows for shard in group) for group in (shards, missing))
    with progress_bar("Building", rows, "row", initial=rows - left) as bar, closing(results):
        for shard, hashes, *sent in results:
            for name, data in dict(*sent).items():
                write_atomically(draft.contents / name, data)
            write_atomically(_receipt(draft, shard), hashes.tobytes())
            bar.update(shard.rows)


def seal(folder: Path, manifest: Manifest) -> None:
    """Add the hashes of the folder's files to `manifest`, and write it and the card."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    manifest["files"] = {
        path.relative_to(folder).as_posix(): {
            "bytes": path.stat().st_size,
            "sha256": sha256_file(path),
        }
        for path in progress_bar("Hashing", None, "file", iterable=paths, delay=PATIENCE)
    }
    (folder / CARD_FILE).write_text(render_card(manifest), encoding="utf-8", newline="\n")
    write_json(folder / MANIFEST_FILE, manifest)


def _variety(splits: dict[str, list[np.ndarray]]) -> dict[str, float]:
    """From frame hashes: the share that is distinct, and the share of test frames in train."""
    hashes = {split: np.concatenate(parts) for split, parts in splits.items()}
    every = np.concatenate(list(hashes.values()))
    shares = {"distinct_frames": len(np.unique(every)) / len(every)}
    if "test" in hashes and "train" in hashes:
        shares["test_frames_in_train"] = float(np.isin(hashes["test"], hashes["train"]).mean())
    return shares
