"""From games to a dataset folder, which is a Hub repo as it stands.

It is written as a draft: a hidden folder with one writer, which outlives a crash.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from pong_mcts.dataset.configs import ALL, CONFIGS, EPISODES, bundled_games, games_of, logs_files
from pong_mcts.dataset.games import Games, replayed_games
from pong_mcts.dataset.source import (
    LOGS_FILE,
    MANIFEST_FILE,
    Manifest,
    read_manifest,
    weights_files,
)
from pong_mcts.dataset.write.card import CARD_FILE, write_card, write_pictures
from pong_mcts.dataset.write.shards import (
    EPISODES_FILE,
    Shard,
    features_for,
    plan_shards,
    write_episodes,
    write_shard,
)
from pong_mcts.errors import DataError, UsageError, check_choice
from pong_mcts.game.log import GameLog, write_logs
from pong_mcts.runtime.cache import build_lock, cache_dir, writable
from pong_mcts.runtime.files import (
    StrPath,
    check_free,
    check_new_file,
    move,
    sha256_file,
    sole_writer,
    unfinished_folder,
    write_atomically,
    write_json,
)
from pong_mcts.runtime.processes import Cluster, run_jobs
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say
from pong_mcts.runtime.ray_cluster import open_workers
from pong_mcts.spec import FORMAT_VERSIONS, SPLITS, VERSION


def build(
    out: StrPath,
    *,
    episodes: int | None = None,
    configs: Sequence[str] | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Manifest:
    """Build the release from the bundled logs, into the new or empty folder `out`.

    After an interruption, the same call resumes from the shards that were finished. Building
    `details` runs the search again for every row. It returns the dataset's manifest.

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
    return write_games(Path(out).expanduser(), replayed_games(logs), chosen, workers, ray)


def say_what_is_left_out(configs: Sequence[str], logs: Sequence[GameLog]) -> None:
    """Say how each config of the release differs from the whole of it, if it has only `logs`."""
    every = bundled_games(configs)
    for config in configs:
        whole, part = games_of(config, every), games_of(config, logs)
        some, all_ = ([log for games in s.values() for log in games] for s in (part, whole))
        if not CONFIGS[config].games or len(some) == len(all_):
            continue
        if not some:
            say(
                f"`{config}` is left out, because none of its games is among the first. "
                f"To get its first games, build it alone: --config {config}."
            )
            continue
        notes = [f"`{config}` has only the first {len(some)} of its {len(all_)} games."]
        if missing := [split for split in whole if split not in part]:
            notes.append(f"It has no {' or '.join(missing)} split.")
        if (epsilon := epsilon_range(some)) != epsilon_range(all_):
            noise = "no noise" if epsilon == "0" else "less varied noise"
            notes.append(
                f"This part has {noise}: its probability of a random action (epsilon) is "
                f"{epsilon}, and the whole config's is {epsilon_range(all_)}."
            )
        means = [fmean(log.score for log in games) for games in (some, all_)]
        if abs(means[0] - means[1]) > 2:
            notes.append("Its mean return is {:.1f}, against {:.1f} for all.".format(*means))
        say(" ".join(notes))


def epsilon_range(logs: Sequence[GameLog]) -> str:
    """The games' probability of a random action, as text for a message."""
    lowest, highest = (pick(log.plan.epsilon for log in logs) for pick in (min, max))
    return f"{lowest:g}" if lowest == highest else f"{lowest:g} to {highest:g}"


def cached_release(
    config: str,
    split: str = "train",
    episodes: Collection[int] = (),
    workers: int | None = None,
    version: int = FORMAT_VERSIONS["dataset"],
) -> Path:
    """A folder in the cache that holds `config` of the bundled release, built if necessary.

    If `episodes` or a split other than `train` is asked for, only those games are built.
    """
    root = cache_dir() / "release"
    key = f"{version}-{sha256_file(*logs_files([config]))[:16]}"
    whole = games = replayed_games(bundled_games([config]))
    if episodes:
        games = whole.select(episodes)
    elif split != "train":
        games = whole.splits(config).get(split, whole)
    name = config if len(games) == len(whole) else f"{config}-{_short_hash(sorted(games.ids))}"
    for built in (root / key / name, root / key / config):
        if (built / MANIFEST_FILE).exists():
            return built
    folder = writable(root) / key / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with build_lock(folder):
        if not (folder / MANIFEST_FILE).exists():
            say(f"Building {len(games)} game(s) of the release's {config!r} into {folder}, once.")
            write_games(folder, games, [config], workers, format_version=version)
    return folder


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def describe_release() -> Manifest:
    """Each config as it is when it is built alone, so `episodes` has only the expert's games."""
    experts = [name for name, config in CONFIGS.items() if not config.player]
    manifest = describe(replayed_games(bundled_games(experts)), experts)
    others = [name for name in CONFIGS if name not in experts]
    manifest["configs"] |= describe(replayed_games(bundled_games(others)), others)["configs"]
    return manifest


def write_games(
    out: Path,
    games: Games,
    configs: Sequence[str],
    workers: int | None = None,
    ray: str | None = None,
    **facts: Any,
) -> Manifest:
    """Write logged games into `out` as `configs`. The dataset appears whole or not at all."""
    settings = {"command": "build", "configs": list(configs), "episodes": len(games)}
    settings["games"] = _short_hash([(log.plan, log.checksum) for log in games.logs])
    with open_draft(out, settings) as draft, open_workers(workers, ray) as pool:
        return draft.deliver(draft.sealed() or fill(draft, games, configs, pool, **facts))


def fill(
    draft: "Draft", games: Games, configs: Sequence[str], workers: int | Cluster, **facts: Any
) -> Manifest:
    """Write what the draft's contents lack of the dataset. `facts` go into its manifest."""
    manifest, folder = describe(games, configs) | facts, draft.contents
    shards = list(plan_shards(games, configs, manifest["format_version"]))
    _write_shards(draft, shards, workers)
    if EPISODES in configs:
        write_episodes(folder, games)
    if logs := games.logs:
        for config in {config for shard in shards for config in shard.features}:
            manifest["configs"][config] |= _variety(draft, shards, config)
        write_pictures(folder, games, manifest)
        write_logs(folder / LOGS_FILE, logs)
        players = {log.agent: log.plan.episode_id for log in logs}
        for digest, name in weights_files(logs).items():
            shutil.copyfile(str(games.get(players[digest]).weights), folder / name)

    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    paths_bar = progress_bar("Hashing", None, "file", iterable=paths, delay=PATIENCE)
    manifest["files"] = {p.relative_to(folder).as_posix(): describe_file(p) for p in paths_bar}
    write_card(folder, manifest)
    write_json(folder / MANIFEST_FILE, manifest)
    return manifest


def _write_shards(draft: "Draft", shards: Sequence[Shard], workers: int | Cluster) -> None:
    """Keep the shards that an earlier try finished, drop all else, and write the rest."""
    whole, missing = set(), {}
    for shard in shards:
        files = {draft.contents / name for name in shard.files.values()}
        if all(path.exists() for path in (draft.receipt(shard.name), *files)):
            whole |= files
        else:
            draft.receipt(shard.name).unlink(missing_ok=True)
            missing[shard.name] = shard
    draft.contents.mkdir(exist_ok=True)
    for path in set(draft.contents.rglob("*")) - whole:
        if path.is_file():
            path.unlink()

    is_remote = isinstance(workers, Cluster)  # Its machines share no disk with this one.
    jobs = [shard.with_networks() if is_remote else shard for shard in missing.values()]
    results = run_jobs(partial, (write_shard, None if is_remote else draft.contents), jobs, workers)
    rows, left = (sum(shard.rows for shard in group) for group in (shards, jobs))
    with progress_bar("Building", rows, "row", initial=rows - left) as bar, closing(results):
        for name, hashes, unwritten in results:
            for file, data in unwritten.items():
                write_atomically(draft.contents / file, data)
            write_atomically(draft.receipt(name), hashes)
            bar.update(missing[name].rows)


def _variety(draft: "Draft", shards: Sequence[Shard], config: str) -> dict[str, float]:
    """The share of a config's frames that is distinct, and that of its test frames in train."""
    parts: dict[str, list[np.ndarray]] = {}
    for shard in shards:
        if config in shard.features:
            found = np.fromfile(draft.receipt(shard.name), np.uint64)
            parts.setdefault(shard.split, []).append(found)
    hashes = {split: np.concatenate(arrays) for split, arrays in parts.items()}
    every = np.concatenate(list(hashes.values()))
    shares = {"distinct_frames": len(np.unique(every)) / len(every)}
    if "test" in hashes and "train" in hashes:
        shares["test_frames_in_train"] = float(np.isin(hashes["test"], hashes["train"]).mean())
    return shares


def describe(games: Games, configs: Sequence[str]) -> Manifest:
    """The part of a manifest that the games determine. Configs without games are left out."""
    from pong_mcts.game.emulator import emulator_identity  # Reading a folder needs no emulator.

    manifest: Manifest = {"format_version": FORMAT_VERSIONS["dataset"], "pong_mcts": VERSION}
    if (log := games[0].log) is not None:
        manifest |= emulator_identity() | {"expert_sha256": log.agent or None}
        manifest["simulations"] = log.search.simulations if log.search else None
    described = manifest["configs"] = {}
    for config in configs:
        if not (splits := games.splits(config)):
            continue
        columns = list(features_for(config, games))
        entry: dict[str, Any] = {"columns": columns}
        if log is None:
            entry["absent"] = [name for name in CONFIGS[config].columns if name not in columns]
        entry["splits"] = {s: _describe_split(config, splits[s]) for s in SPLITS if s in splits}
        described[config] = entry
    for shard in plan_shards(games, configs):
        for config, file in shard.files.items():
            described[config]["splits"][shard.split]["files"].append(file)
    return manifest


def _describe_split(config: str, games: Games) -> dict[str, Any]:
    scores = [game.score for game in games]
    has_games = not math.isnan(scores[0])  # Without rewards, their boundaries are unknown too.
    facts: dict[str, Any] = {
        "rows": len(games) if config == EPISODES else games.steps,
        "games": len(games) if has_games else None,
        "mean_return": float(np.mean(scores)) if has_games else None,
    }
    if plans := [log.plan for log in games.logs]:
        facts["return_range"] = [min(scores), max(scores)]
        facts["epsilon_range"] = [pick(plan.epsilon for plan in plans) for pick in (min, max)]
        facts["protocols"] = sorted({plan.start.protocol for plan in plans})
    return facts | {"files": [EPISODES_FILE] if config == EPISODES else []}


def describe_file(path: Path) -> dict[str, Any]:
    """A file's entry in a manifest."""
    return {"bytes": path.stat().st_size, "sha256": sha256_file(path)}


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
            stored = dict(json.loads(self._settings.read_bytes()))
        except (TypeError, ValueError):
            raise DataError(f"{self._settings} is damaged. Delete its folder.") from None
        if stored.get("format") == 1:  # Its games are kept, and its shards are written again.
            stored["format"] = settings["format"]
        changed = (name for name, value in settings.items() if stored.get(name) != value)
        if odd := ", ".join(f"{name}={stored.get(name)!r}" for name in changed):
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
