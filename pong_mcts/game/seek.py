"""Putting the emulator at any step of a logged game."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pong_mcts.game.emulator import Pong, Snapshot
from pong_mcts.game.log import GameLog
from pong_mcts.game.protocols import Start
from pong_mcts.game.replay import replay_error

_SNAPSHOT_EVERY = 20  # Steps. A snapshot takes 8 KB, so a typical game's take under 1 MB.
_GAMES_KEPT = 128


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
