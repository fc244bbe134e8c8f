"""`make_env`: Pong as a Gymnasium environment that can start from any row of a dataset."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from pong_mcts.game.env import PongEnv
from pong_mcts.game.log import GameLog
from pong_mcts.game.protocols import spec_fields
from pong_mcts.spec import MAX_STEPS


def make_env(
    protocol: str = "sticky",
    *,
    frame_stack: int | None = None,
    max_steps: int = MAX_STEPS,
    render_mode: str | None = None,
    details: bool = False,
) -> gymnasium.Env[np.ndarray, Any]:
    """A Gymnasium environment with the dataset's observations. It can be copied and pickled.

    `reset(seed=S, options={"noops": N})` starts a new game, and draws whichever is left out. Every
    `info` has both numbers, and so does each row of the config `episodes`.

    `reset(options={"episode_id": E, "step": T, "source": None})` continues from that row of a
    dataset folder, a Hub id or the bundled release. The game keeps its own protocol, and its
    recorded actions replay exactly. With a `seed`, other sticky actions are drawn from there on.

    `gymnasium.make(env.spec)` makes another environment with the same arguments, and so does
    `gymnasium.make("pong_mcts/Pong-sticky-v0", ...)`. Each protocol has such an id.

    Args:
        frame_stack: Observe the last frames, `[frame_stack, 96, 96, 3]`, and not one `[96, 96, 3]`.
        max_steps: Truncate a game at this step, counted from the game's start.
        details: Add to `info` the console's `ram`, and the positions and scores that the config
            `details` reads from it.
    """
    env = PongEnv(protocol, frame_stack, max_steps, render_mode, details, _find_row)
    sizes = {"max_steps": int(max_steps), "frame_stack": frame_stack and int(frame_stack)}
    options = {"render_mode": render_mode, "details": bool(details)}
    env.spec = EnvSpec(**spec_fields(protocol, "pong_mcts:make_env", **sizes, **options))
    return env


# `gymnasium.make` reads the render modes from its entry point.
make_env.metadata = PongEnv.metadata  # type: ignore[attr-defined]


def _find_row(source: Any, episode_id: int, step: int) -> tuple[GameLog, int]:
    from pong_mcts.dataset.games import find_row  # New games need none of its libraries.

    game, step = find_row(source, episode_id, step)
    assert game.log is not None
    return game.log, step
