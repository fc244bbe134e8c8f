"""Replaying games straight into the frame store's encoding, with no PNG or Parquet between.

Workers import this module, so it imports neither torch nor `datasets`.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from pong_mcts.batching import frame_codec
from pong_mcts.game.emulator import Outcome, scoreboard_frames
from pong_mcts.game.log import GameLog
from pong_mcts.game.points import BOARD_ROWS
from pong_mcts.game.points import read_scoreboards as scoreboard_hashes
from pong_mcts.game.replay import replay_in_chunks
from pong_mcts.ops.png import decode_pngs
from pong_mcts.runtime.processes import default_workers, run_jobs

_FRAMES_AT_ONCE = 32  # Few enough to stay in the processor's cache.
_SCORES = 21

Arrays = dict[str, np.ndarray]


def background_before_replay(logs: Sequence[GameLog]) -> np.ndarray:
    """The median of the games' final frames, under the median scoreboard.

    Any background gives the same frames back. A typical one only makes the store smaller.
    """
    frames = decode_pngs([log.final_frame for log in logs[:65]])
    frames[:, BOARD_ROWS] = np.median(scoreboard_frames(_SCORES)[0][:, BOARD_ROWS], axis=0)
    return frame_codec.background_of(frames)


def replay_games(
    logs: Sequence[GameLog], background: np.ndarray, workers: int | None
) -> Iterator[Arrays]:
    """For each game in order: its encoded frames, their scoreboards, and each step's outcome."""
    finished, workers = dict[int, Arrays](), workers or default_workers()
    with closing(run_jobs(_Replayer, (background,), list(enumerate(logs)), workers)) as results:
        for number in range(len(logs)):
            while number not in finished:
                finished.update([next(results)])
            yield finished.pop(number)


class _Replayer:
    def __init__(self, background: np.ndarray) -> None:
        self._background = background

    def __call__(self, job: tuple[int, GameLog]) -> tuple[int, Arrays]:
        number, log = job
        chunks = []
        for frames, _, outcomes in replay_in_chunks(log, _FRAMES_AT_ONCE):
            encoded = frame_codec.encode(frames, self._background)
            chunks.append((*encoded, scoreboard_hashes(frames), *np.transpose(outcomes)))
        names = "counts", "places", "words", "scoreboards", *Outcome._fields
        return number, dict(zip(names, map(np.concatenate, zip(*chunks, strict=True)), strict=True))
