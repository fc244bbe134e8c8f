"""Replaying a logged game in the emulator."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pong_mcts.errors import DataError
from pong_mcts.game.emulator import Outcome, Pong, emulator_identity
from pong_mcts.game.log import GameLog
from pong_mcts.ops.png import decode_png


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
            _check_ending(log, game, score)
        yield seen, outcome


def _check_ending(log: GameLog, game: Pong, score: float) -> None:
    agrees = {
        "checksum": game.checksum == log.checksum,
        "score": score == log.score,
        "final frame": np.array_equal(game.observation(), decode_png(log.final_frame)),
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
