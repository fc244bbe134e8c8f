"""The card's pictures: rows of the dataset's first game, and each game's return."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pong_mcts.dataset.write.rows import game_chunks, load_encoder
from pong_mcts.game.log import GameLog
from pong_mcts.spec import FRAME_SHAPE

PICTURE_FILE, RETURNS_FILE = "sample.png", "returns.png"
_PANELS, _GAP = 8, 4


def hidden_state_picture(hidden_state: np.ndarray) -> np.ndarray:
    """uint8 `[48, 48]`: the 64 maps of `[64, 6, 6]` in an 8x8 grid, brighter where larger."""
    grid = hidden_state.reshape(8, 8, 6, 6).swapaxes(1, 2).reshape(48, 48).clip(0)
    return (255 * np.sqrt(grid / max(grid.max(), 1e-6))).astype(np.uint8)


def write_picture(path: Path, log: GameLog, weights: Path | None) -> None:
    """Frames from the game's first 100 steps; below them, if it was searched, hidden states."""
    chunk = next(game_chunks(log, load_encoder(weights, [log]) if weights and log.search else None))
    steps = np.linspace(len(chunk.frames) // 5, len(chunk.frames) - 1, _PANELS).astype(int)
    rows = [list(chunk.frames[steps])]
    if chunk.hidden_states is not None:
        rows.append([hidden_state_picture(state) for state in chunk.hidden_states[steps]])

    side = FRAME_SHAPE[0]
    pitch = side + _GAP
    sheet = Image.new("RGB", (_PANELS * pitch - _GAP, len(rows) * pitch - _GAP), "white")
    for y, row in enumerate(rows):
        for x, panel in enumerate(row):
            image = Image.fromarray(panel).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(image, (x * pitch, y * pitch))
    sheet.save(path)


def write_returns(path: Path, logs: Sequence[GameLog]) -> None:
    """Each config's games in order, against the steps that it has up to their ends."""
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    for config in dict.fromkeys(log.plan.config for log in logs):
        games = [log for log in logs if log.plan.config == config]
        ends = np.cumsum([len(log) for log in games]) / 1000
        axes.plot(ends, [log.score for log in games], ".", label=config)
    axes.set(xlabel="thousand steps of the config", ylabel="a game's return", ylim=(-22, 22))
    figure.legend(loc="outside right upper")
    figure.savefig(path, metadata={"Software": None})
