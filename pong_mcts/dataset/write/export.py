"""`export`: a dataset as one safetensors file in upstream's layout, or as a Minari dataset."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pong_mcts.dataset.stored import StoredGame, open_steps, stored_games
from pong_mcts.dataset.upstream.recording import KEYS, SHAPES
from pong_mcts.dataset.write.to_minari import write_minari
from pong_mcts.errors import UsageError, check_choice
from pong_mcts.runtime.files import StrPath, check_free, check_new_file, new_file
from pong_mcts.runtime.progress import progress_bar

FORMATS = ("safetensors", "minari")
# Widest first, which keeps every array aligned.
_TYPES = {"action": ("I64", "<i8"), "hidden_state": ("F32", "<f4"), "observation": ("U8", "u1")}


def export(
    source: StrPath | None,
    out: StrPath,
    format: str = "safetensors",
    *,
    config: str | None = None,
    split: str | None = None,
    dataset_id: str | None = None,
) -> dict[str, Any]:
    """Write the games in the order of their ids, to the new file or folder `out`.

    Args:
        config: The dataset's first if left out.
        split: All of them if left out.
        dataset_id: For Minari. If left out, `out`'s path in Minari's folder, or else its name.
    """
    check_choice("format", format, FORMATS)
    if dataset_id is not None and format != "minari":
        raise UsageError("Only the format minari has a dataset_id. Leave it out.")
    out = Path(out).expanduser()
    check_free(out) if format == "minari" else check_new_file(out)
    found, config = open_steps(source, config)
    games, columns = stored_games(found, config), found.manifest["configs"][config]["columns"]
    if split is not None:
        check_choice("split", split, found.manifest["configs"][config]["splits"])
        games = {episode: game for episode, game in games.items() if game.split == split}
    if format == "minari":
        write_minari(out, dataset_id, found, _with_progress(games), columns)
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
    with new_file(out) as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for _, game in _with_progress(games):
            for chunk in game.chunks(columns):
                for name, values in chunk.items():
                    file.seek(start + places[name])
                    places[name] += file.write(values.astype(_TYPES[name][1]).tobytes())
