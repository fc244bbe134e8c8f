"""A game as an animated GIF."""

import io
from itertools import islice
from pathlib import Path

from PIL import Image

from pong_mcts.errors import UsageError
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import GameLog
from pong_mcts.game.replay import replay
from pong_mcts.runtime.files import check_new_file, new_file

MAX_FRAMES = 4_500  # Five minutes of play. Pillow holds every frame in memory.
_FRAME_MILLISECONDS = 60  # A step lasts 67, but GIF delays are multiples of 10 ms.


def check_gif_path(path: Path) -> None:
    if path.suffix.lower() != ".gif":
        raise UsageError(f"Videos are written as GIF, so {path} must end in .gif.")
    check_new_file(path)


def write_gif(path: Path, log: GameLog, max_frames: int = MAX_FRAMES) -> None:
    """Write the game's first `max_frames` steps, at the console's own resolution."""
    check_gif_path(path)
    first, *rest = (
        Image.fromarray(screen).quantize(16, dither=Image.Dither.NONE)
        for screen, _ in islice(replay(log, Pong.screen), max_frames)
    )
    buffer = io.BytesIO()
    first.save(
        buffer, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0
    )
    with new_file(path) as file:
        file.write(buffer.getvalue())
