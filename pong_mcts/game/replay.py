"""Playing a log's actions again."""

from collections.abc import Callable, Iterator

import numpy as np

from pong_mcts.errors import DataError
from pong_mcts.game.emulator import Outcome, Pong, emulator_identity
from pong_mcts.game.log import GameLog


def replay(
    log: GameLog, look: Callable[[Pong], np.ndarray] = Pong.observation
) -> Iterator[tuple[np.ndarray, Outcome]]:
    """Yield what was seen before each action, and what the action led to.

    Raises:
        DataError: Instead of the last step, if the emulator's states were not the logged ones.
    """
    game = Pong(log.plan.start, max_steps=len(log))
    for action in log.actions.tolist():
        seen = look(game)
        outcome = game.step(action)
        if game.over and game.checksum != log.checksum:
            raise DataError(
                f"Game {log.plan.episode_id} does not replay: after {game.steps} of {len(log)} "
                "steps the emulator's checksum differs from the log's. The log is damaged, or "
                f"was made with another emulator than {emulator_identity()}."
            )
        yield seen, outcome
