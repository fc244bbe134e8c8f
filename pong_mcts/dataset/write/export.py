"""`export`: games in OpenDILab's layout, as a Minari dataset, or in DQN Replay's layout."""

import gzip
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.dataset.configs import CONFIGS, bundled_games, bundled_players
from pong_mcts.dataset.env import make_env
from pong_mcts.dataset.game import Game
from pong_mcts.dataset.games import Games, open_games
from pong_mcts.dataset.schema import BATCHED, COLUMNS, padded_to
from pong_mcts.dataset.tasks import TASKS
from pong_mcts.dataset.upstream import KEYS
from pong_mcts.dataset.write.build import epsilon_range
from pong_mcts.dataset.write.shards import path_width_of
from pong_mcts.errors import DataError, UsageError, check_choice, needs_extra
from pong_mcts.game.emulator import PONG_TILES, SCREEN_SHAPE
from pong_mcts.game.log import GameLog
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.game.replay import Replay
from pong_mcts.runtime.files import StrPath, check_free, check_new_file, new_file, staged_folder
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS, VERSION

FORMATS = ("safetensors", "minari", "dqn-replay")
_MINARI_ID = re.compile(r"([\w-]{2,}/)*[\w-]+-v\d+", re.ASCII)
_CHUNK_BYTES = 2**20  # What HDF5 keeps decompressed by default.
_INFOS = ("behaviour_logprob", "visit_counts", "root_value", "created_at_step", "hidden_state")
CHECKPOINT_ROWS = 1_000_000  # The rows of a DQN Replay checkpoint. Readers take it for granted.
SIDE = 84
_BLANKS = FRAME_STACK - 1  # Dopamine puts this many rows of zeros before each game.


def export(
    source: StrPath | None,
    out: StrPath,
    format: str = "safetensors",
    *,
    config: str | None = None,
    split: str | None = None,
    dataset_id: str | None = None,
    task: str | None = None,
    author: str | None = None,
) -> dict[str, Any]:
    """Export games for other libraries, in the order of their ids.

    In Minari, each game includes its final frame, and `recover_environment` gives an environment
    that replays it. In DQN Replay's layout, three rows of zeros come before each game, `terminal`
    also marks truncation, and a checkpoint holds whole games and fewer than a million rows.
    Imported data can be exported only to safetensors.

    Args:
        source: A dataset folder, a Hub id, or `None` for the bundled release.
        format: `safetensors` writes one file. `minari` and `dqn-replay` write a folder.
        config: The dataset's default if left out.
        split: All of them if left out; for a task, `train`.
        dataset_id: For Minari. If left out, `out`'s path in Minari's folder, or else its name.
        task: A benchmark task's name, in place of `config`: its games, with only the columns that
            it offers. A safetensors file then has all of those, and not just OpenDILab's three.
        author: For Minari, who made the data. If left out, the release's games are credited to
            the project's contributors, and other games to the version that recorded them.
    """
    check_choice("format", format, FORMATS)
    for name, value in {"dataset_id": dataset_id, "author": author}.items():
        if value is not None and format != "minari":
            raise UsageError(f"Only the format minari has a `{name}`. Leave it out.")
    out = Path(out).expanduser()
    check_new_file(out) if format == "safetensors" else check_free(out)
    if format == "minari":
        _check_minari_options(out, dataset_id, author)

    games = open_games(source, config=config, split=split, task=task, all_splits=True)
    config = " and ".join(dict.fromkeys(str(game.config) for game in games))
    what = f"the config {config}"
    if task is not None:  # It may validate on games that their config has in `train`.
        what, split = f"the task {task} (hash {TASKS[task].hash})", split or "train"
        games = Games(replace(game, split=split) for game in games)
    if format == "minari":
        if "reward" not in games.columns or len(games.logs) < len(games):
            raise DataError(
                "Minari needs rewards and each game's final frame, which imported data and the "
                "upstream-layout config lack. Use `--format safetensors`, or another config."
            )
        about = _credits(games, author, what if split is None else f"{what}, split {split}")
        _write_minari(out, games, dataset_id, about)
    elif format == "dqn-replay":
        if len(logs := games.logs) < len(games):
            raise DataError(
                "DQN Replay's frames are drawn by replaying the games, and imported data has no "
                "logs to replay. Use `--format safetensors`."
            )
        with staged_folder(out) as folder:
            _write_dqn_replay(folder, logs)
    else:
        _write_safetensors(out, games.only(BATCHED if task else KEYS))
    result = {"out": str(out), "format": format, "config": config}
    return result | ({} if task is None else {"task": task}) | {"rows": games.steps}


def _with_progress(games: Games) -> Iterator[Game]:
    with progress_bar("Exporting", games.steps, "row") as bar:
        for game in games:
            yield game
            bar.update(game.length)


def _write_safetensors(out: Path, games: Games) -> None:
    """Chunk by chunk: the library's writer needs every array whole in memory."""
    types = {name: np.dtype(COLUMNS[name].dtype).newbyteorder("<") for name in games.columns}
    # The widest type goes first, which keeps every array aligned.
    columns = sorted(types, key=lambda name: (-types[name].itemsize, "fuib".find(types[name].kind)))
    shapes = {name: COLUMNS[name].shape for name in columns}
    if "search_path" in shapes:  # Padded as in a dataset.
        shapes["search_path"] = (width := path_width_of(games),)
    header, places, end = {}, {}, 0
    for name in columns:
        kind, size = types[name].kind, types[name].itemsize
        shape = [games.steps, *shapes[name]]
        places[name], end = end, end + math.prod(shape) * size
        header[KEYS[name][0] if name in KEYS else name] = {
            "dtype": "BOOL" if kind == "b" else f"{kind.upper()}{8 * size}",
            "shape": shape,
            "data_offsets": [places[name], end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with new_file(out) as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for game in _with_progress(games):
            for chunk in game.chunks(columns):
                if "search_path" in chunk:
                    chunk["search_path"] = padded_to(chunk["search_path"], width)
                for name, values in chunk.items():
                    file.seek(start + places[name])
                    places[name] += file.write(values.astype(types[name]).tobytes())


def _check_minari_options(out: Path, dataset_id: str | None, author: str | None) -> None:
    """Refuse what would fail later, before any game is read."""
    with needs_extra("minari", "Exporting to Minari"):
        import h5py  # noqa: F401
        import minari  # noqa: F401
    _identify(out, dataset_id)
    if author is not None and not (isinstance(author, str) and author.strip()):
        raise UsageError(f"author must be a name, got {author!r}.")


def _write_minari(out: Path, games: Games, dataset_id: str | None, about: dict[str, Any]) -> None:
    import h5py
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces

    starts = [log.plan.start for log in games.logs]
    protocol, *others = {start.protocol for start in starts}
    if others:
        raise DataError("A Minari dataset has one environment, but these games' protocols differ.")
    dataset_id, in_place = _identify(out, dataset_id)
    infos = [name for name in _INFOS if name in games.columns]

    with staged_folder(out) as folder:
        spec = make_env(protocol).spec
        storage = MinariStorage.new(folder.resolve() / "data", env_spec=spec, jpeg_encoding=False)
        for index, game in enumerate(_with_progress(games)):
            rows = game.read(["observation", "action", "reward", "terminated", "truncated", *infos])
            buffer = EpisodeBuffer(
                id=index,
                seed=starts[index].seed,
                options={"noops": starts[index].noops},
                observations=None,
                actions=rows["action"],
                rewards=rows["reward"],
                terminations=rows["terminated"],
                truncations=rows["truncated"],
            )
            storage.update_episodes([buffer])
            large = {f"infos/{name}": _with_blank_row(rows.pop(name)) for name in infos}
            large["observations"] = np.concatenate([rows.pop("observation"), [game.final_frame]])
            # Minari writes these only raw or as JPEG, but reads any compression that HDF5 has.
            with h5py.File(storage.data_path / "main_data.hdf5", "a") as file:
                for name, values in large.items():
                    chunks = min(len(values), _CHUNK_BYTES // values[0].nbytes), *values.shape[1:]
                    file[f"episode_{index}"].create_dataset(
                        name, data=values, chunks=chunks, compression="gzip", shuffle=True
                    )
            storage.update_episode_metadata([{"episode_id": game.id, "split": game.split}], [index])
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                **about,
                "ref_min_score": PROTOCOLS[protocol].random_return,
                "ref_max_score": PROTOCOLS[protocol].expert_return,
            }
        )
    namespace = dataset_id.rpartition("/")[0]
    if in_place and namespace and namespace not in list_local_namespaces():
        create_namespace(namespace)


def _with_blank_row(values: np.ndarray) -> np.ndarray:
    """Minari has an entry for each observation, and no choice was made at the final one."""
    blank = np.full_like(values[:1], np.nan if values.dtype.kind == "f" else 0)
    return np.concatenate([values, blank])


def _credits(games: Games, author: str | None, what: str) -> dict[str, Any]:
    """Minari's fields for who made the data and how. No address is known, so none is given."""
    logs = games.logs
    released = {log.checksum for log in bundled_games(list(CONFIGS))}
    recorder = f"Recorded with pong-mcts {VERSION}"
    if all(log.checksum in released for log in logs):
        recorder = "The pong-mcts contributors"
    names = {digest: path.stem for digest, path in bundled_players().items()}
    players = "; ".join(dict.fromkeys(_player(log, names) for log in logs))
    return {
        "author": {author or recorder},
        "algorithm_name": f"{players}; epsilon {epsilon_range(logs)}",
        "requirements": [f"pong-mcts>={VERSION}", "ale-py>=0.12,<0.13"],
        "description": f"Atari Pong from pong-mcts: {len(logs)} game(s) of {what}.",
    }


def _player(log: GameLog, names: Mapping[str, str]) -> str:
    """Who played a game. `names` has the bundled agents' names, by the hash of their weights."""
    if log.created_at_steps is not None:
        return "the self-taught agent (Gumbel MuZero) during its training"
    if log.agent in names:
        kind = "EfficientZero-style MCTS" if names[log.agent] == "expert" else "Gumbel MuZero"
        return f"the bundled {kind} agent `{names[log.agent]}`"
    if log.agent:
        return f"a policy whose weights have SHA-256 {log.agent}"
    is_random = np.allclose(log.behaviour_logprobs, -np.log(NUM_ACTIONS))
    return "uniformly random play" if is_random else "a user's policy"


def _identify(out: Path, asked: str | None) -> tuple[str, bool]:
    """The dataset's id, and whether `out` is where Minari looks for that id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    out = out.resolve()
    place = out.relative_to(root).as_posix() if out.is_relative_to(root) else None
    if asked is not None and not _MINARI_ID.fullmatch(asked):
        raise UsageError(f"A Minari id looks like name-v0 or namespace/name-v0, not {asked!r}.")
    chosen = asked or next(filter(_MINARI_ID.fullmatch, (place or "", out.name)), "pong-mcts-v0")
    return chosen, chosen == place


def _write_dqn_replay(folder: Path, logs: Sequence[GameLog]) -> None:
    """Write whole games as Dopamine's `OutOfGraphReplayBuffer.save` does.

    They go into checkpoints 0, 1 and so on. None is full, so none wraps around.
    """
    checkpoints: list[list[GameLog]] = [[]]
    for log in logs:
        if _rows([*checkpoints[-1], log]) >= CHECKPOINT_ROWS:
            checkpoints.append([])
        checkpoints[-1].append(log)
    with progress_bar("Exporting", sum(map(len, logs)), "row") as bar:
        for number, held in enumerate(checkpoints):
            rows, end = _rows(held), 0
            small = {"action": np.int32, "reward": np.float32, "terminal": np.uint8}
            store = {name: np.zeros(rows, dtype) for name, dtype in small.items()}
            with gzip.open(folder / f"$store$_observation_ckpt.{number}.gz", "wb", 4) as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": (rows, SIDE, SIDE)}
                np.lib.format.write_array_header_1_0(file, header)
                for log in held:
                    first, end = end + _BLANKS, end + _BLANKS + len(log)
                    file.write(bytes(_BLANKS * SIDE * SIDE))
                    for row, (frame, reward) in enumerate(_grey_steps(log), first):
                        file.write(frame.tobytes())
                        store["reward"][row] = reward
                    store["action"][first:end], store["terminal"][end - 1] = log.actions, 1
                    bar.update(len(log))
            arrays = {f"$store$_{name}": values for name, values in store.items()}
            arrays["add_count"] = np.array(rows)
            arrays["invalid_range"] = np.arange(rows - 1, rows + FRAME_STACK) % CHECKPOINT_ROWS
            for name, array in arrays.items():
                with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb") as file:
                    np.save(file, array)


def _rows(logs: Iterable[GameLog]) -> int:
    return sum(_BLANKS + len(log) for log in logs)


def _grey_steps(log: GameLog) -> Iterator[tuple[np.ndarray, float]]:
    """For each step, what Gymnasium's `AtariPreprocessing` shows before it, and its reward."""
    game = Replay(log)
    screen, colours = _grey(game.screen()), np.empty((2, *SCREEN_SHAPE[:2]), np.uint8)
    while not game.over:
        yield resize_grey(screen), game.advance(colours).reward
        screen = np.maximum(*_grey(PONG_TILES.palette).take(colours))


def _grey(colours: np.ndarray) -> np.ndarray:
    """ALE's grey of each RGB colour."""
    return np.rint(colours @ np.array([0.2989, 0.587, 0.114])).astype(np.uint8)


def resize_grey(screen: np.ndarray) -> np.ndarray:
    """uint8 `[210, 160]` to `[84, 84]` by area, as OpenCV's `INTER_AREA` does.

    Means can tie, so this adds in float32 and in OpenCV's order: along rows, and then down.
    """
    image = screen.astype(np.float32)
    for _ in range(2):
        image = np.ascontiguousarray(image.T)
        pixels, weights = _overlaps(len(image))
        first, second, third = image[pixels] * weights
        image = first + second + third
    return np.rint(image).astype(np.uint8)


@cache
def _overlaps(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The three of `size` pixels that each of 84 may cover, `[3, 84]`, and their weights."""
    starts = np.arange(SIDE) * size  # In 84ths of a pixel.
    pixels = starts // SIDE + np.arange(3)[:, None]
    covered = np.minimum((pixels + 1) * SIDE, starts + size) - np.maximum(pixels * SIDE, starts)
    return pixels.clip(max=size - 1), (covered.clip(0) / size).astype(np.float32)[..., None]
