"""Checking a dataset by making its rows again from its logs."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from datasets import Features
from datasets.info import DatasetInfosDict
from huggingface_hub import CardData, DatasetCard

from pong_mcts.dataset.configs import CONFIGS, EPISODES
from pong_mcts.dataset.game import Game, ReplayedGame
from pong_mcts.dataset.games import Games
from pong_mcts.dataset.schema import OF_NETWORKS, to_numpy
from pong_mcts.dataset.source import (
    LOGS_FILE,
    Manifest,
    damaged,
    find_source,
    is_imported,
    weights_files,
)
from pong_mcts.dataset.write.build import cached_release, describe, describe_file
from pong_mcts.dataset.write.card import CARD_FILE, card_metadata, read_card
from pong_mcts.dataset.write.shards import (
    EPISODES_FILE,
    Shard,
    episodes_table,
    features_for,
    plan_shards,
    step_tables,
)
from pong_mcts.errors import DataError, PongError
from pong_mcts.game.log import read_logs
from pong_mcts.ops.png import decode_png
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.processes import default_workers, run_jobs
from pong_mcts.runtime.progress import PATIENCE, progress_bar, say

# Convolutions round differently on other processors.
HIDDEN_STATE_TOLERANCE = 1e-3
_SEARCHES_ASTRAY = 5  # Of a chunk's 100. That rounding can send a search down another branch.
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a dataset, and where."""

    file: str
    what: str
    game: int | None = None
    step: int | None = None

    def __str__(self) -> str:
        spots = {"game": self.game, "step": self.step}
        place = "".join(f", {name} {at}" for name, at in spots.items() if at is not None)
        return f"{self.file}{place}: {self.what}"


@dataclass(frozen=True)
class Report:
    """What `verify` checked, and the problems that it found."""

    files: int
    games: int
    rows: int
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def raise_problems(self) -> None:
        if self.problems:
            lines = [f"  {problem}" for problem in self.problems[:_PROBLEMS_SHOWN]]
            heading = f"The dataset has {len(self.problems)} problem(s). Build or copy it again."
            raise DataError("\n".join([heading, *lines]))


def verify(source: StrPath | None = None, *, workers: int | None = None) -> Report:
    """Check a dataset folder, a Hub id, or the release's `default` config.

    It replays every game, and reports the first wrong row of each game in each file.
    """
    found = find_source(cached_release("default", workers=workers) if source is None else source)
    if unknown := [name for name in found.manifest["configs"] if name not in CONFIGS]:
        raise DataError(
            f"{found.name} has the config {unknown[0]!r}, which this release does not know and so "
            "cannot check. Upgrade pong-mcts."
        )
    folder, manifest = found.folder(), found.manifest
    problems = list(_check_files(folder, manifest))
    if is_imported(manifest):
        say("This data was imported, so it cannot be replayed. Only its files are checked.")
        problems += _check_description(folder, manifest, manifest)
        splits = manifest["configs"]["default"]["splits"].values()
        count, rows = (sum(split[key] or 0 for split in splits) for key in ("games", "rows"))
        return Report(len(manifest["files"]), count, rows, problems)
    try:
        games = _logged_games(folder)
        expected = describe(games, list(manifest["configs"]))
    except PongError as error:
        problems.append(Problem(LOGS_FILE, f"no game can be replayed. {error}"))
        return Report(len(manifest["files"]), 0, 0, problems)
    problems += _check_description(folder, manifest, expected)

    shards = list(plan_shards(games, list(manifest["configs"]), manifest["format_version"]))
    in_rows = list(_check_episodes(folder, games)) if EPISODES in manifest["configs"] else []
    workers = default_workers() if workers is None else workers
    with progress_bar("Verifying", sum(shard.rows for shard in shards), "row") as bar:
        for rows, found_there in run_jobs(partial, (_check_shard, folder), shards, workers):
            in_rows += found_there
            bar.update(rows)
    in_rows.sort(key=lambda problem: (problem.file, problem.game or 0))
    # A wrong row says more than its file's wrong hash does.
    named = {problem.file for problem in in_rows}
    problems = in_rows + [problem for problem in problems if problem.file not in named]
    rows = sum(shard.rows * len(shard.files) for shard in shards)
    return Report(len(manifest["files"]), len(games), rows, problems)


def _logged_games(folder: Path) -> Games:
    """The games of a folder's logs, to be replayed with the folder's own copy of the weights."""
    logs = read_logs(folder / LOGS_FILE)
    if not logs:
        raise DataError("It holds no games.")
    weights = {digest: folder / name for digest, name in weights_files(logs).items()}
    return Games(ReplayedGame.of(log, weights_file=weights.get(log.agent)) for log in logs)


def _check_files(folder: Path, manifest: Manifest) -> Iterator[Problem]:
    files = manifest["files"].items()
    for name, facts in progress_bar("Hashing", None, "file", iterable=files, delay=PATIENCE):
        if not (folder / name).is_file():
            yield Problem(name, "the file is missing")
        elif facts != describe_file(folder / name):
            yield Problem(name, "its size or SHA-256 is not the manifest's")


def _check_description(folder: Path, manifest: Manifest, expected: Manifest) -> Iterator[Problem]:
    for key in ("expert_sha256", "simulations", "rom_md5"):
        if manifest.get(key) != expected.get(key):
            yield Problem("manifest.json", f"{key} should be {expected[key]}")
    for name, config in manifest["configs"].items():
        true = expected["configs"].get(name, {})
        if any(config[key] != true.get(key) for key in ("columns", "splits")):
            yield Problem("manifest.json", f"the columns or counts of {name} are not the logs'")
        files = {file for split in true.get("splits", {}).values() for file in split["files"]}
        for file in files - manifest["files"].keys():
            yield Problem(file, "the manifest has no hash for it")
        patterns = (f"{name}/{split}-*.parquet" for split in config["splits"])
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
            if (file := path.relative_to(folder).as_posix()) not in files:
                yield Problem(file, "it is not part of the dataset, but would be loaded with it")
    try:
        card = _by_config(DatasetCard(read_card(folder)).data)
    except (AttributeError, KeyError, OSError, TypeError, ValueError, yaml.YAMLError) as error:
        yield Problem(CARD_FILE, f"it cannot be read ({error})")
        return
    if card != _by_config(card_metadata(expected | {"files": manifest["files"]})):
        yield Problem(CARD_FILE, "its YAML does not describe the dataset's configs")


def _by_config(card: CardData) -> dict[str, dict[str, Any]]:
    """What a card says of each config and its columns.

    The description only keys caches, and format 1 could name another config as the default.
    """
    infos = DatasetInfosDict.from_dataset_card_data(card)
    return {
        entry["config_name"]: entry
        | {"features": infos[entry["config_name"]].features, "description": None, "default": None}
        for entry in card.get("configs") or []
    }


def _read(path: Path, features: Features, rows: int) -> pa.Table:
    """A file that has these columns and this many rows."""
    if not path.is_file():
        raise DataError("the file is missing")
    try:
        with pq.ParquetFile(path) as file:
            if file.metadata.num_rows != rows:
                raise DataError(f"it has {file.metadata.num_rows:,} rows, expected {rows:,}")
            table = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"it is not readable Parquet. {str(damaged(path, error)).rstrip('.')}"
        ) from None
    if not table.schema.equals(features.arrow_schema):
        raise DataError(f"its columns or their types are not those of the format: {list(features)}")
    return table


def _check_episodes(folder: Path, games: Games) -> Iterator[Problem]:
    features = features_for(EPISODES, games)
    try:
        stored = _read(folder / EPISODES_FILE, features, len(games))
    except DataError as error:
        yield Problem(EPISODES_FILE, str(error))
        return
    if difference := _first_difference(stored, episodes_table(games, features)):
        yield Problem(EPISODES_FILE, difference[1], games[difference[0]].id)


def _check_shard(folder: Path, shard: Shard) -> tuple[int, list[Problem]]:
    """Compare the files of a shard with a replay. Returns its number of rows, and its problems."""
    problems, stored = [], {}
    for config, name in shard.files.items():
        try:
            stored[name] = _read(folder / name, shard.features[config], shard.rows)
        except DataError as error:
            ids = [game.id for game in shard.games]
            problems.append(Problem(name, f"{error}; it should hold the games {ids}", ids[0], 0))
    try:
        shard = shard.with_networks()
    except (OSError, PongError) as error:
        return shard.rows, [*problems, Problem(Path(str(shard.games[0].weights)).name, str(error))]
    for game in shard.games:
        problems += _check_game(game, shard, stored)
        stored = {name: table.slice(game.length) for name, table in stored.items()}
    return shard.rows, problems


def _check_game(game: Game, shard: Shard, stored: dict[str, pa.Table]) -> Iterator[Problem]:
    """The game's first wrong row in each file. The `stored` tables begin with its rows."""
    step, unspoilt = 0, set(stored)
    try:
        for frames, tables in step_tables(game, list(shard.features.values()), shard.path_width):
            for name, true in zip(shard.files.values(), tables, strict=True):
                if name in unspoilt and (found := _first_difference(stored[name][step:], true)):
                    yield Problem(name, found[1], game.id, step + found[0])
                    unspoilt.remove(name)
            step += len(frames)
    except DataError as error:
        yield Problem(LOGS_FILE, str(error), game.id)


def _first_difference(stored: pa.Table, true: pa.Table) -> tuple[int, str] | None:
    """The first of the `true` rows that is stored wrongly, and how."""
    stored = stored[: len(true)]
    found: list[tuple[int, str]] = []
    for name in true.column_names:
        if stored[name].equals(true[name]):
            continue
        is_array = isinstance(true[name].type, pa.ExtensionType)
        convert = to_numpy if is_array else pa.ChunkedArray.to_pylist
        pairs = enumerate(zip(convert(stored[name]), convert(true[name]), strict=True))
        hows = ((row, how) for row, (a, b) in pairs if (how := _describe(name, a, b)))
        allowed = _SEARCHES_ASTRAY if name == "action_values" else 0
        found += islice(hows, allowed, allowed + 1)
    return min(found, default=None)


def _describe(name: str, stored: Any, true: Any) -> str | None:
    if isinstance(true, dict):  # The same pixels may be compressed to other bytes.
        try:
            stored, true = decode_png((stored or {}).get("bytes") or b""), decode_png(true["bytes"])
        except DataError as error:
            return f"{name}: {error}"
    if name in OF_NETWORKS:
        stored, true = np.array(stored, float), np.array(true)
    if not isinstance(true, np.ndarray):
        return None if stored == true else f"{name} is {stored!r}, but the replay gives {true!r}"
    tolerance = HIDDEN_STATE_TOLERANCE if name in OF_NETWORKS else 0
    wrong = np.argwhere(~np.isclose(stored, true, rtol=tolerance, atol=tolerance))
    if len(wrong) == 0:
        return None
    return f"{name} differs from the replay in {len(wrong)} value(s), first at {wrong[0].tolist()}"
