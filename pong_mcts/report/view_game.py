"""What a dataset stores of one game, read for its page: frames, rows, result and hidden states."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pong_mcts.dataset.configs import CONFIGS
from pong_mcts.dataset.game import Game, ReplayedGame
from pong_mcts.dataset.write.card import hidden_state_picture
from pong_mcts.errors import DataError
from pong_mcts.game.agent import RecordedFrames
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import AGENTS, COURT, MAX_STEPS, NUM_ACTIONS, POLICY_FILES

SHEET = 100  # Pictures in one sprite sheet, which compresses better than separate files.
MAX_HIDDEN_STATES = 4_000
_NUMBERS = "action", "reward", "terminated", "root_value", "visit_counts"


class ShownGame:
    """A game up to its first 27,000 steps.

    Attributes:
        rows: Those of its numeric columns that are known, each `[T, ...]`.
        lines: Each step's principal variation, if it was searched.
        hidden_pictures, stride: A picture of every `stride`-th hidden state, if it has them.
        cropped: The frames that our networks read. All of a long game's whole ones take 750 MB.
    """

    def __init__(self, whole: Game, max_bytes: int) -> None:
        if whole.log is not None and "reward" not in whole.columns:  # As in OpenDILab's layout.
            columns = *whole.columns, "reward", "terminated"
            whole = ReplayedGame.of(whole.log, columns, config=whole.config, source=whole.source)
        self.whole, self.length = whole, min(whole.length, MAX_STEPS)
        self.stride = math.ceil(self.length / MAX_HIDDEN_STATES)
        self.lines: list[list[int]] = []
        self.hidden_pictures: list[np.ndarray] = []
        self._sheets: list[str] = []
        numbers: dict[str, list[np.ndarray]] = {n: [] for n in _NUMBERS if n in whole.columns}
        others = [n for n in ("observation", "search_path", "hidden_state") if n in whole.columns]
        # In one pass, because each may replay the game.
        chunks, cropped = whole.chunks([*numbers, *others], SHEET, np.arange(self.length)), []
        for first, chunk in zip(range(0, self.length, SHEET), chunks, strict=True):
            cropped.append(chunk["observation"][COURT].copy())
            self._sheets.append(_sheet(chunk["observation"]))
            if sum(map(len, self._sheets)) > max_bytes:
                raise DataError(
                    f"The first {sum(map(len, cropped)):,} frames of game {whole.id} already "
                    "fill the page, whose limit is 15 MB. View a shorter game."
                )
            for name, parts in numbers.items():
                parts.append(chunk[name])
            self.lines += [path[path >= 0].tolist() for path in chunk.get("search_path", [])]
            states = chunk.get("hidden_state", np.empty(0))[-first % self.stride :: self.stride]
            # 16 greys compress well.
            self.hidden_pictures += [hidden_state_picture(state) // 16 * 17 for state in states]
        self.rows = {name: np.concatenate(parts) for name, parts in numbers.items()}
        self.actions: np.ndarray = self.rows["action"]
        self.rewards: np.ndarray = self.rows.get("reward", np.zeros(self.length))
        self.cropped = RecordedFrames(np.concatenate(cropped))

    def contents(self) -> dict[str, Any]:
        """Its part of the page's data."""
        game, log = self.whole, self.whole.log
        name = "The bundled release" if game.source is None else Path(game.source.name).name
        data: dict[str, Any] = {
            "title": f"{name}: {game.config}/{game.split}, game {game.id}, {_who_played(game)}",
            "frames": self._sheets,
            "actions": self.actions.tolist(),
            "marks": {},
            "notes": [],
        }
        if "reward" in self.rows:
            data["rewards"] = thousandths(self.rewards)
            data["terminated"] = bool(self.rows.get("terminated", [False])[-1])
            data["marks"]["points"] = np.flatnonzero(self.rewards).tolist()
            data["marks"]["lost"] = np.flatnonzero(self.rewards < 0).tolist()
        if game.final_frame is not None:
            data["finalFrame"] = _sheet([game.final_frame])
        if log is not None and log.search is None:
            data["behaviour"] = thousandths(np.exp(log.behaviour_logprobs))
        if game.length > self.length:
            data["notes"].append(
                f"The page shows the first {self.length:,} of {game.length:,} steps."
            )
        return data


def _who_played(game: Game) -> str:
    if (log := game.log) is None:
        return "imported"
    if log.created_at_steps is not None:
        return "played by self-taught while it learned"
    if not log.agent:
        is_uniform = np.allclose(np.exp(log.behaviour_logprobs), 1 / NUM_ACTIONS, atol=1e-3)
        return "played at random" if is_uniform else "played by a user's own policy"
    for name, path in (AGENTS | POLICY_FILES).items():
        if sha256_file(path) == log.agent:
            return f"played by {name}"
    return "played by a trained run"


def hidden_states(game: ShownGame, room: int) -> dict[str, Any]:
    """Pictures of every `stride`-th hidden state in `room` bytes, or why there are none."""
    if "hidden_state" not in game.whole.columns:
        return {"missing": _why_no_hidden_states(game.whole)}
    pictures, stride = game.hidden_pictures, game.stride
    while True:
        sheets = [_sheet(pictures[i : i + SHEET]) for i in range(0, len(pictures), SHEET)]
        if sum(map(len, sheets)) <= room:
            return {"sheets": sheets, "stride": stride}
        if len(pictures) == 1:
            return {"missing": "The page has no room left for this game's hidden states."}
        pictures, stride = pictures[::2], 2 * stride


def _why_no_hidden_states(game: Game) -> str:
    log = game.log
    if log is None:
        configs = game.source.manifest["configs"] if game.source else {}
        if not any("hidden_state" in config["columns"] for config in configs.values()):
            return "This data was imported from a file that had no hidden states."
    elif log.search is None:
        return "This game has no hidden states, because its player had no world model."
    elif log.created_at_steps is not None:
        return "This game has no hidden states, because its player's weights changed as it learned."
    elif not log.agent:
        return "This game has no hidden states, because the dataset does not keep its player."
    games = "default" if log is None else log.plan.config
    missing = f"The config {game.config} leaves out the hidden states"
    if games in CONFIGS and games != game.config and "hidden_state" not in CONFIGS[games].without:
        return f"{missing}. The config {games} has them: view it with --config {games}."
    return f"{missing}, to stay small."


def thousandths(values: np.ndarray) -> list[Any]:
    """Whole numbers, which are short in JSON. A missing number, or row, becomes `None`."""
    known = np.isfinite(values)
    scaled = np.rint(1000 * np.where(known, values, 0).astype(np.float64).clip(-1e12, 1e12))
    numbers = np.where(known, scaled.astype(np.int64).astype(object), np.array(None)).tolist()
    if values.ndim == 1:
        return numbers
    return [
        row if any_known else None for row, any_known in zip(numbers, known.any(1), strict=True)
    ]


def _sheet(pictures: Sequence[np.ndarray] | np.ndarray) -> str:
    buffer = io.BytesIO()
    # Lossless WebP takes 40% of PNG's room for frames. `method` and `quality` set only its effort.
    image = Image.fromarray(np.concatenate(pictures))
    image.save(buffer, "WEBP", lossless=True, method=1, quality=30)
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
