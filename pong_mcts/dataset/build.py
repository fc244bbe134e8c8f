"""From game logs to a dataset folder, which is a Hub repo as it stands."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pong_mcts.dataset import schema
from pong_mcts.dataset.builder import first_games
from pong_mcts.dataset.card import CARD_FILE, render_card
from pong_mcts.dataset.manifest import EXPERT_FILE, LOGS_FILE, MANIFEST_FILE, Manifest, describe
from pong_mcts.dataset.picture import PICTURE_FILE, write_picture
from pong_mcts.dataset.shards import ShardWriter, plan_shards, write_episodes
from pong_mcts.errors import check_choice
from pong_mcts.files import StrPath, check_free, sha256_file, staged_folder, write_json
from pong_mcts.game.log import GameLog, read_logs, write_logs
from pong_mcts.processes import default_workers, run_jobs
from pong_mcts.progress import progress_bar
from pong_mcts.spec import EXPERT_WEIGHTS, RELEASE_LOGS


def build(
    out: StrPath,
    *,
    episodes: int | None = None,
    configs: Sequence[str] | None = None,
    workers: int | None = None,
) -> Manifest:
    """Build the release from the bundled logs, into the new or empty folder `out`.

    Args:
        episodes: Only the first games of those that `configs` hold.
        configs: All of them if left out.
        workers: Processes; one for each core, up to four, if left out.
    """
    configs = [configs] if isinstance(configs, str) else configs or schema.CONFIGS
    for config in configs:
        check_choice("config", config, schema.CONFIGS)
    chosen = tuple(config for config in schema.CONFIGS if config in configs)
    logs = first_games(read_logs(RELEASE_LOGS), chosen, episodes)
    return write_dataset(Path(out).expanduser(), logs, chosen, EXPERT_WEIGHTS, workers)


def write_dataset(
    out: Path,
    logs: Sequence[GameLog],
    configs: Sequence[str],
    weights: Path | None,
    workers: int | None = None,
) -> Manifest:
    """Replay `logs`, played by `weights`, into `out`. It appears whole or not at all."""
    check_free(out)
    manifest = describe(logs, configs)
    shards = list(plan_shards(logs, configs))

    with staged_folder(out, last=MANIFEST_FILE) as folder:
        frames: dict[str, dict[str, list[np.ndarray]]] = {}
        workers = default_workers() if workers is None else workers
        with progress_bar("Building", sum(shard.rows for shard in shards), "row") as bar:
            for shard, hashes in run_jobs(ShardWriter, (folder, weights), shards, workers):
                for config in shard.configs:
                    frames.setdefault(config, {}).setdefault(shard.split, []).append(hashes)
                bar.update(shard.rows)
        for config, splits in frames.items():
            manifest["configs"][config] |= _variety(splits)
        if schema.EPISODES in configs:
            write_episodes(folder, logs)

        write_picture(folder / PICTURE_FILE, logs[0], weights)
        write_logs(folder / LOGS_FILE, logs)
        if weights is not None:
            shutil.copyfile(weights, folder / EXPERT_FILE)
        seal(folder, manifest)
    return manifest


def seal(folder: Path, manifest: Manifest) -> None:
    """Add the hashes of the folder's files to `manifest`, and write it and the card."""
    manifest["files"] = {
        path.relative_to(folder).as_posix(): {
            "bytes": path.stat().st_size,
            "sha256": sha256_file(path),
        }
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    (folder / CARD_FILE).write_text(render_card(manifest), encoding="utf-8")
    write_json(folder / MANIFEST_FILE, manifest)


def _variety(splits: dict[str, list[np.ndarray]]) -> dict[str, float]:
    """From frame hashes: the share that is distinct, and the share of test frames in train."""
    hashes = {split: np.concatenate(parts) for split, parts in splits.items()}
    every = np.concatenate(list(hashes.values()))
    shares = {"distinct_frames": len(np.unique(every)) / len(every)}
    if "test" in hashes and "train" in hashes:
        shares["test_frames_in_train"] = float(np.isin(hashes["test"], hashes["train"]).mean())
    return shares
