"""Replaying a logged game in the emulator: all of it, up to any step, or as an animated GIF."""

import atexit
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


def replay(
    log: GameLog, look: Callable[[Pong], Any] = Pong.observation
) -> Iterator[tuple[Any, Outcome]]:
    """Yield, for each step, `look(game)` before the action and the action's outcome.

    Raises:
        DataError: At the last step, if the replay differs from the log.
    """
    game, score = Pong(log.plan.start, max_steps=len(log)), 0.0
    for action in log.actions.tolist():
        seen = look(game)
        outcome = game.step(action)
        score += outcome.reward
        if game.over:
            _check_ending(log, game, score, game.observation())
        yield seen, outcome


class Steps(NamedTuple):
    """Consecutive steps: the observation and the RAM before each action, and its outcome."""

    frames: np.ndarray
    ram: np.ndarray
    outcomes: list[Outcome]


def replay_in_chunks(log: GameLog, size: int) -> Iterator[Steps]:
    """As `replay`, but `size` steps at a time. Resizing their screens together is faster."""
    game, score = Pong(log.plan.start, pixels=False, max_steps=len(log)), 0.0
    frame, screens = game.observation(), np.empty((size, 2, *SCREEN_SHAPE[:2]), np.uint8)
    for first in range(0, len(log), size):
        ram, outcomes = [], []
        for action, pair in zip(log.actions[first : first + size].tolist(), screens, strict=False):
            ram.append(game.ram)
            outcomes.append(game.step(action, pair))
            if game.over:
                break
        if (after := PONG_TILES.observations(screens[: len(outcomes)])) is None:
            after = _observations_after(log, first, game.steps)
        score += sum(outcome.reward for outcome in outcomes)
        if game.over:
            _check_ending(log, game, score, after[-1])
        frames, frame = np.concatenate([frame[None], after[:-1]]), after[-1]
        yield Steps(frames, np.stack(ram), outcomes)


def _observations_after(log: GameLog, first: int, end: int) -> np.ndarray:
    """Step by step, which learns the console's colours. Only a process's first steps need it."""
    game = Pong(log.plan.start)
    frames = (game.observation() for _ in map(game.step, log.actions[:end].tolist()))
    return np.stack(list(islice(frames, first, None)))


@dataclass(frozen=True)
class Trajectory:
    """The part of a game's log that determines its states. It is hashable, and small to send."""

    episode_id: int
    start: Start
    actions: bytes
    checksum: str

    @classmethod
    def of(cls, log: GameLog) -> "Trajectory":
        actions = log.actions.astype(np.uint8).tobytes()
        return cls(log.plan.episode_id, log.plan.start, actions, log.checksum)


def seek(game: Pong, trajectory: Trajectory, step: int, frame_stack: int) -> list[np.ndarray]:
    """Put `game` at `step` of `trajectory`, and return the last observations, oldest first.

    The first call for a trajectory replays all of it. Later calls start from a nearby snapshot.
    """
    first = max(step + 1 - frame_stack, 0)
    # Only the snapshot of step 0 has a screen, so at least one step follows any other.
    game.rewind(_snapshots(trajectory)[max(first - 1, 0) // _SNAPSHOT_EVERY])
    frames = [game.observation()] if first == 0 else []
    for action in trajectory.actions[game.steps : step]:
        game.step(action)
        if game.steps >= first:
            frames.append(game.observation())
    return frames[:1] * (frame_stack - len(frames)) + frames


@lru_cache(maxsize=_GAMES_KEPT)
def _snapshots(trajectory: Trajectory) -> list[Snapshot]:
    """Replay the whole game, which is the only way to check it against its checksum."""
    length = len(trajectory.actions)
    game = Pong(trajectory.start, pixels=False, max_steps=length)
    snapshots = [Pong(trajectory.start).snapshot()]
    while not game.over:
        game.step(trajectory.actions[game.steps])
        if game.steps % _SNAPSHOT_EVERY == 0:
            snapshots.append(game.snapshot())
    if game.steps != length or game.checksum != trajectory.checksum:
        raise replay_error(trajectory.episode_id, game.steps, length, "checksum")
    return snapshots


atexit.register(_snapshots.cache_clear)  # Or ale-py may list their states as leaks.


def _check_ending(log: GameLog, game: Pong, score: float, final_frame: np.ndarray) -> None:
    agrees = {
        "checksum": game.checksum == log.checksum,
        "score": score == log.score,
        "final frame": np.array_equal(final_frame, decode_png(log.final_frame)),
    }
    if differing := [name for name, same in agrees.items() if not same]:
        raise replay_error(log.plan.episode_id, game.steps, len(log), differing[0])


def replay_error(episode_id: int, steps: int, length: int, what: str) -> DataError:
    """The error for a game of `length` steps whose `what` differed from its log after `steps`."""
    return DataError(
        f"Game {episode_id} does not replay: after {steps} of {length} steps the emulator's "
        f"{what} differs from the log's. The log is damaged, or was made with an emulator other "
        f"than {emulator_identity()}."
    )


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
