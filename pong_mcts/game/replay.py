"""Replaying a logged game in the emulator: all of it, up to any step, or as an animated GIF."""

import atexit
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pong_mcts.errors import DataError, UsageError
from pong_mcts.game.emulator import (
    PONG_TILES,
    SCREEN_SHAPE,
    Outcome,
    Pong,
    Snapshot,
    emulator_identity,
)
from pong_mcts.game.log import GameLog
from pong_mcts.game.protocols import Start
from pong_mcts.ops.png import decode_png
from pong_mcts.runtime.files import check_new_file, new_file

_SNAPSHOT_EVERY = 20  # Steps. A snapshot takes 8 KB, so a typical game's take under 1 MB.
_GAMES_KEPT = 128
MAX_GIF_FRAMES = 4_500  # Five minutes of play. Pillow holds every frame in memory.
_FRAME_MILLISECONDS = 60  # A step lasts 67, but GIF delays are multiples of 10 ms.


class Replay(Pong):
    """A game that takes the actions of `log`. At its end it is checked against the log."""

    def __init__(self, log: GameLog, *, pixels: bool = True) -> None:
        super().__init__(log.plan.start, pixels=pixels, max_steps=len(log))
        self.log, self._logged, self._score = log, log.actions.tolist(), 0.0

    def advance(self, screens: np.ndarray | None = None) -> Outcome:
        """`step`, with the log's next action."""
        outcome = self.step(self._logged[self.steps], screens)
        self._score += outcome.reward
        if self.over:
            length, checksum = len(self.log), self.log.checksum
            self._check("checksum", self.steps == length and self.checksum == checksum)
            self._check("score", self._score == self.log.score)
        return outcome

    def check_final_frame(self, frame: np.ndarray) -> None:
        self._check("final frame", np.array_equal(frame, decode_png(self.log.final_frame)))

    def _check(self, what: str, agrees: bool) -> None:
        if not agrees:
            raise DataError(
                f"Game {self.log.plan.episode_id} does not replay: after {self.steps} of "
                f"{len(self.log)} steps the emulator's {what} differs from the log's. The log is "
                f"damaged, or was made with an emulator other than {emulator_identity()}."
            )


def replay(
    log: GameLog, look: Callable[[Pong], Any] = Pong.observation
) -> Iterator[tuple[Any, Outcome]]:
    """Yield, for each step, `look(game)` before the action and the action's outcome.

    Raises:
        DataError: At the last step, if the replay differs from the log.
    """
    game = Replay(log)
    while not game.over:
        seen, outcome = look(game), game.advance()
        if game.over:
            game.check_final_frame(game.observation())
        yield seen, outcome


class Steps(NamedTuple):
    """Consecutive steps: the observation and the RAM before each action, and its outcome."""

    frames: np.ndarray
    ram: np.ndarray
    outcomes: list[Outcome]


def replay_in_chunks(log: GameLog, size: int) -> Iterator[Steps]:
    """As `replay`, but `size` steps at a time. Resizing their screens together is faster."""
    game, screens = Replay(log, pixels=False), np.empty((size, 2, *SCREEN_SHAPE[:2]), np.uint8)
    frame = game.observation()
    while not game.over:
        first, ram, outcomes = game.steps, [], []
        for pair in screens[: len(log) - first]:
            ram.append(game.ram)
            outcomes.append(game.advance(pair))
        if (after := PONG_TILES.observations(screens[: len(outcomes)])) is None:
            after = _observations_after(log, first, game.steps)
        if game.over:
            game.check_final_frame(after[-1])
        frames, frame = np.concatenate([frame[None], after[:-1]]), after[-1]
        yield Steps(frames, np.stack(ram), outcomes)


def _observations_after(log: GameLog, first: int, end: int) -> np.ndarray:
    """Step by step, which learns the console's colours. Only a process's first steps need it."""
    game = Pong(log.plan.start)
    frames = (game.observation() for _ in map(game.step, log.actions[:end].tolist()))
    return np.stack(list(islice(frames, first, None)))


def seek(game: Pong, log: GameLog, step: int, frame_stack: int) -> list[np.ndarray]:
    """Put `game` at `step` of `log`, and return the last observations, oldest first.

    The first call for a game replays all of it. Later calls start from a nearby snapshot.
    """
    first = max(step + 1 - frame_stack, 0)
    snapshots = _snapshots(_SameGame(log.plan.start, log.actions.tobytes(), log.checksum, log))
    # Only the snapshot of step 0 has a screen, so at least one step follows any other.
    game.rewind(snapshots[max(first - 1, 0) // _SNAPSHOT_EVERY])
    frames = [game.observation()] if first == 0 else []
    for action in log.actions[game.steps : step].tolist():
        game.step(action)
        if game.steps >= first:
            frames.append(game.observation())
    return frames[:1] * (frame_stack - len(frames)) + frames


@dataclass(frozen=True)
class _SameGame:
    """A log as a cache's key, which equals that of any copy, such as a worker gets with a job."""

    start: Start
    actions: bytes
    checksum: str
    log: GameLog = field(compare=False)


@lru_cache(maxsize=_GAMES_KEPT)
def _snapshots(key: _SameGame) -> list[Snapshot]:
    """Replay the whole game, which is the only way to check it against its checksum."""
    game, snapshots = Replay(key.log, pixels=False), [Pong(key.start).snapshot()]
    while not game.over:
        game.advance()
        if game.steps % _SNAPSHOT_EVERY == 0:
            snapshots.append(game.snapshot())
    return snapshots


atexit.register(_snapshots.cache_clear)  # Or ale-py may list their states as leaks.


def check_gif_path(path: Path) -> None:
    if path.suffix.lower() != ".gif":
        raise UsageError(f"Videos are written as GIF, so {path} must end in .gif.")
    check_new_file(path)


def write_gif(path: Path, log: GameLog) -> None:
    """Write the game's first five minutes, at the console's own resolution."""
    check_gif_path(path)
    first, *rest = (
        Image.fromarray(screen).quantize(16, dither=Image.Dither.NONE)
        for screen, _ in islice(replay(log, Pong.screen), MAX_GIF_FRAMES)
    )
    buffer = io.BytesIO()
    first.save(
        buffer, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0
    )
    with new_file(path) as file:
        file.write(buffer.getvalue())
