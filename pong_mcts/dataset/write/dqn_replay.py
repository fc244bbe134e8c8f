"""Games in the layout of DQN Replay, which is that of Dopamine's `OutOfGraphReplayBuffer.save`."""

import gzip
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import GameLog
from pong_mcts.game.replay import replay_error
from pong_mcts.game.screen import PONG_TILES, SCREEN_SHAPE
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_STACK

CAPACITY = 1_000_000  # The rows of a DQN Replay checkpoint. Readers take it for granted.
SIDE = 84
_BLANKS = FRAME_STACK - 1  # Dopamine puts this many rows of zeros before each game.


def write_dqn_replay(folder: Path, logs: Sequence[GameLog]) -> None:
    """Write whole games into checkpoints 0, 1 and so on. None is full, so none wraps around."""
    checkpoints: list[list[GameLog]] = [[]]
    for log in logs:
        if _rows([*checkpoints[-1], log]) >= CAPACITY:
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
            arrays["invalid_range"] = np.arange(rows - 1, rows + FRAME_STACK) % CAPACITY
            for name, array in arrays.items():
                with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb") as file:
                    np.save(file, array)


def _rows(logs: Iterable[GameLog]) -> int:
    return sum(_BLANKS + len(log) for log in logs)


def _grey_steps(log: GameLog) -> Iterator[tuple[np.ndarray, float]]:
    """For each step, what Gymnasium's `AtariPreprocessing` shows before it, and its reward."""
    game = Pong(log.plan.start, max_steps=len(log))
    screen, colours = _grey(game.screen()), np.empty((2, *SCREEN_SHAPE[:2]), np.uint8)
    while not game.over:
        yield resize(screen), game.step(int(log.actions[game.steps]), colours).reward
        screen = np.maximum(*_grey(PONG_TILES.palette).take(colours))
    if game.steps != len(log) or game.checksum != log.checksum:
        raise replay_error(log.plan.episode_id, game.steps, len(log), "checksum")


def _grey(colours: np.ndarray) -> np.ndarray:
    """ALE's grey of each RGB colour."""
    return np.rint(colours @ np.array([0.2989, 0.587, 0.114])).astype(np.uint8)


def resize(screen: np.ndarray) -> np.ndarray:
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
