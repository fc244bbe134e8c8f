"""`view`: one game as a self-contained HTML page."""

import base64
import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pong_mcts.dataset.stored import StoredGame, open_steps, stored_games
from pong_mcts.dataset.write.picture import hidden_state_picture
from pong_mcts.errors import DataError, UsageError
from pong_mcts.ops.png import decode_png
from pong_mcts.report.view_search import search_contents
from pong_mcts.runtime.files import StrPath, check_new_file, new_file
from pong_mcts.spec import ACTION_NAMES, ASSETS, COURT, MAX_STEPS

MAX_BYTES = 15_000_000
_MAX_HIDDEN_STATES = 4_000  # A longer game shows only every second or third, to fit the page.
_SPARE_BYTES = 100_000  # For what `search_contents` adds beside its trees.
_SHEET = 100  # Pictures in one PNG sprite sheet, which compresses better than separate files.
_NUMBERS = ("action", "reward", "root_value", "visit_counts", "search_path")


def view(
    source: StrPath | None = None,
    out: StrPath | None = None,
    *,
    episode: int | None = None,
    config: str | None = None,
) -> dict[str, Any]:
    """Write a game's page to the new file `out`; `game-ID.html` if that is left out.

    Args:
        episode: The game's id. By default, the config's first game.
        config: By default, the dataset's first config.
    """
    found, config = open_steps(source, config, None if episode is None else [episode])
    games = stored_games(found, config)
    episode = next(iter(games)) if episode is None else episode
    if episode not in games:
        raise UsageError(
            f"The config {config} has no game {episode!r}. Its ids run from {min(games)} to "
            f"{max(games)}; another config is chosen with --config."
        )
    out = Path(f"game-{episode}.html" if out is None else out).expanduser()
    check_new_file(out)

    game = games[episode]
    data, cropped = _contents(game, found.manifest["configs"][config]["columns"])
    data["title"] = f"{Path(found.name).name}: {config}/{game.split}, game {episode}"
    log = next((log for log in found.logs() if log.plan.episode_id == episode), None)
    if log is not None:
        data["finalFrame"] = _sheet([decode_png(log.final_frame)])
    room = MAX_BYTES - len(_page(data)) - _SPARE_BYTES
    page = _page(data | search_contents(found, log, cropped, "visit_counts" in data, room))
    if len(page) > MAX_BYTES:
        raise DataError(f"The page would take {len(page) / 1e6:.0f} MB; the limit is 15 MB.")
    with new_file(out) as file:
        file.write(page)
    return {"page": str(out), "episode_id": episode, "bytes": len(page)}


def _page(data: dict[str, Any]) -> bytes:
    page = (ASSETS / "view.html").read_text(encoding="utf-8")
    for name in ("view.css", "view.js"):
        page = page.replace(f"{{{{{name}}}}}", (ASSETS / name).read_text(encoding="utf-8"))
    # Without "<", no text in the data can close the element that holds it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return page.replace("{{data}}", text).encode()


def _contents(game: StoredGame, columns: list[str]) -> tuple[dict[str, Any], np.ndarray]:
    """The page's data for at most 27,000 rows, and those rows' cropped frames."""
    names = [name for name in ("observation", "hidden_state", *_NUMBERS) if name in columns]
    stride = math.ceil(min(game.rows, MAX_STEPS) / _MAX_HIDDEN_STATES)
    data: dict[str, Any] = {name: [] for name in names}
    frames: list[np.ndarray] = []
    cropped = []
    for chunk in game.chunks(names, pad_paths=False):
        step = len(data["action"])
        if step >= MAX_STEPS:
            break
        cropped.append(chunk["observation"][COURT].copy())
        frames += list(chunk.pop("observation"))
        while len(frames) >= _SHEET:
            data["observation"].append(_sheet(frames[:_SHEET]))
            del frames[:_SHEET]
        for state in chunk.pop("hidden_state", ())[-step % stride :: stride]:
            data["hidden_state"].append(hidden_state_picture(state) // 16 * 17)  # 16 greys
        for name, values in chunk.items():
            rounded = values.astype(float).round(3) if values.dtype.kind == "f" else values
            data[name] += [value.tolist() for value in rounded]
    data["observation"] += [_sheet(frames)] if frames else []
    if pictures := data.get("hidden_state"):
        starts = range(0, len(pictures), _SHEET)
        data["hidden_state"] = [_sheet(pictures[first : first + _SHEET]) for first in starts]
    data |= {"actionNames": ACTION_NAMES, "sheet": _SHEET, "hiddenStride": stride}
    return data, np.concatenate(cropped)


def _sheet(pictures: list[np.ndarray]) -> str:
    buffer = io.BytesIO()
    Image.fromarray(np.concatenate(pictures)).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
