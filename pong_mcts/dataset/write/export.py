"""`export`: a dataset as one safetensors file in upstream's layout, or as a Minari dataset."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.dataset.manifest import LOGS_FILE
from pong_mcts.dataset.source import Source, open_source
from pong_mcts.dataset.stored import StoredGame, config_of_steps, stored_games
from pong_mcts.dataset.upstream.recording import KEYS, SHAPES
from pong_mcts.errors import DataError, check_choice, needs_extra
from pong_mcts.game.log import read_logs
from pong_mcts.ops.png import decode_png
from pong_mcts.runtime.files import StrPath, check_free, check_new_file, staged_file, staged_folder
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_SHAPE, NUM_ACTIONS

FORMATS = ("safetensors", "minari")
# Widest first, which keeps every array aligned.
_TYPES = {"action": ("I64", "<i8"), "hidden_state": ("F32", "<f4"), "observation": ("U8", "u1")}
_INFOS = ("behaviour_logprob", "visit_counts", "root_value", "hidden_state")


def export(
    source: StrPath | None,
    out: StrPath,
    format: str = "safetensors",
    *,
    config: str | None = None,
    split: str | None = None,
) -> dict[str, Any]:
    """Write the games in the order of their ids, to the new file or folder `out`.

    Args:
        config: The dataset's first if left out.
        split: All of them if left out.
    """
    check_choice("format", format, FORMATS)
    out = Path(out).expanduser()
    check_free(out) if format == "minari" else check_new_file(out)
    found = open_source(source, config or "default")
    config = config_of_steps(found, config)
    games, columns = stored_games(found, config), found.manifest["configs"][config]["columns"]
    if split is not None:
        check_choice("split", split, found.manifest["configs"][config]["splits"])
        games = {episode: game for episode, game in games.items() if game.split == split}
    if format == "minari":
        _write_minari(out, found, games, columns)
    else:
        _write_safetensors(out, games, [name for name in _TYPES if name in columns])
    rows = sum(game.rows for game in games.values())
    return {"out": str(out), "format": format, "config": config, "rows": rows}


def _with_progress(games: dict[int, StoredGame]) -> Iterator[tuple[int, StoredGame]]:
    with progress_bar("Exporting", sum(game.rows for game in games.values()), "row") as bar:
        for episode, game in games.items():
            yield episode, game
            bar.update(game.rows)


def _write_safetensors(out: Path, games: dict[int, StoredGame], columns: list[str]) -> None:
    """Chunk by chunk: the library's writer needs every array whole in memory."""
    rows, header, places, end = sum(game.rows for game in games.values()), {}, {}, 0
    for name in columns:
        (code, dtype), shape = _TYPES[name], [rows, *SHAPES[name]]
        places[name], end = end, end + math.prod(shape) * np.dtype(dtype).itemsize
        header[KEYS[name][0]] = {"dtype": code, "shape": shape, "data_offsets": [places[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with staged_file(out) as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for _, game in _with_progress(games):
            for chunk in game.chunks(columns):
                for name, values in chunk.items():
                    file.seek(start + places[name])
                    places[name] += file.write(values.astype(_TYPES[name][1]).tobytes())


def _write_minari(
    out: Path, source: Source, games: dict[int, StoredGame], columns: list[str]
) -> None:
    with needs_extra("minari", "Exporting to Minari"):
        import h5py  # noqa: F401
        import minari
        from gymnasium import spaces
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage
    if "reward" not in columns or LOGS_FILE not in source.manifest["files"]:
        raise DataError(
            "Minari needs rewards and each game's final frame, which imported data and the "
            "upstream-layout config lack. Use `--format safetensors`, or another config."
        )
    logs = {log.plan.episode_id: log for log in read_logs(source.path(LOGS_FILE))}
    infos = [name for name in _INFOS if name in columns]
    names = ["observation", "action", "reward", "terminated", "truncated", *infos]

    with staged_folder(out) as folder:
        storage = MinariStorage.new(
            folder.resolve() / "data",
            observation_space=spaces.Box(0, 255, FRAME_SHAPE, np.uint8),
            action_space=spaces.Discrete(NUM_ACTIONS),
            data_format="hdf5",
            jpeg_encoding=False,
        )
        for index, (episode, game) in enumerate(_with_progress(games)):
            chunks, log = list(game.chunks(names)), logs[episode]
            chunks[-1]["observation"] = np.concatenate(
                [chunks[-1]["observation"], decode_png(log.final_frame)[None]]
            )
            whole: dict[str, Any] = {n: np.concatenate([c.pop(n) for c in chunks]) for n in names}
            buffer = EpisodeBuffer(
                id=index,
                seed=log.plan.start.seed,
                observations=whole["observation"],
                actions=whole["action"],
                rewards=whole["reward"],
                terminations=whole["terminated"],
                truncations=whole["truncated"],
                infos={name: whole[name] for name in infos},
            )
            storage.update_episodes([buffer])
            storage.update_episode_metadata([{"episode_id": episode, "split": game.split}], [index])
        name = out.resolve().name
        dataset_id = name if re.fullmatch(r"[\w-]+-v\d+", name, re.ASCII) else "pong-mcts-v0"
        storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
