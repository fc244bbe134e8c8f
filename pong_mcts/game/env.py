"""Pong as a Gymnasium environment, with the dataset's own observations."""

import operator
from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from pong_mcts.errors import UsageError, check_choice, check_count
from pong_mcts.game.emulator import Pong
from pong_mcts.game.protocols import PROTOCOLS, Start
from pong_mcts.spec import FRAME_SHAPE, FRAME_SKIP, MAX_NOOPS, MAX_SEED, MAX_STEPS, NUM_ACTIONS

Info = dict[str, Any]


class PongEnv(gymnasium.Env[np.ndarray, Any]):
    """What `make_env` gives. Each `info` has the game's `seed` and `noops`, which replay it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}  # noqa: RUF012

    def __init__(
        self,
        protocol: str = "sticky",
        frame_stack: int | None = None,
        max_steps: int = MAX_STEPS,
        render_mode: str | None = None,
    ) -> None:
        check_choice("protocol", protocol, PROTOCOLS)
        check_count("max_steps", max_steps, 1, MAX_STEPS)
        if frame_stack is not None:
            check_count("frame_stack", frame_stack, 1, 1024)
        if render_mode is not None:
            check_choice("render_mode", render_mode, self.metadata["render_modes"])
        shape = FRAME_SHAPE if frame_stack is None else (frame_stack, *FRAME_SHAPE)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(NUM_ACTIONS)
        self.protocol, self.max_steps, self.render_mode = protocol, max_steps, render_mode
        self._stacked, self._frames = (
            frame_stack is not None,
            deque[np.ndarray](maxlen=int(frame_stack or 1)),
        )
        self._game: Pong | None = None

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        """Start a game. `seed` is the emulator's, and the option `noops` is drawn if left out."""
        if seed is not None:
            check_count("seed", seed := _as_int(seed), 0)
        for name in options or ():
            check_choice("option", name, ["noops"])
        super().reset(seed=seed)
        drawn, noops = self.np_random.integers([0, 1], [MAX_SEED, MAX_NOOPS + 1]).tolist()
        seed = drawn if seed is None or seed > MAX_SEED else seed
        start = Start(seed, _as_int((options or {}).get("noops", noops)), self.protocol)
        self._game = Pong(start, max_steps=self.max_steps)
        self._frames.extend([self._game.observation()] * (self._frames.maxlen or 1))
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        game = self._current_game()
        check_count("An action", action := _as_int(action), 0, NUM_ACTIONS - 1)
        outcome = game.step(action)
        self._frames.append(game.observation())
        return self._observation(), *outcome, self._info()

    def render(self) -> Any:
        """With the mode `rgb_array`, the console's screen: uint8 `[210, 160, 3]`."""
        return self._current_game().screen() if self.render_mode else None

    def _current_game(self) -> Pong:
        if self._game is None:
            raise UsageError("There is no game yet. Call `reset` first.")
        return self._game

    def _observation(self) -> np.ndarray:
        return np.stack(self._frames) if self._stacked else self._frames[0]

    def _info(self) -> Info:
        start = self._current_game().start
        return {"seed": start.seed, "noops": start.noops}


def _as_int(value: Any) -> Any:
    """Convert a NumPy or torch integer. Other values are returned for the caller to refuse."""
    try:
        return operator.index(value)
    except TypeError:
        return value


def make_env(
    protocol: str = "sticky",
    *,
    frame_stack: int | None = None,
    max_steps: int = MAX_STEPS,
    render_mode: str | None = None,
) -> gymnasium.Env[np.ndarray, Any]:
    """Pong as the dataset saw it. `gymnasium.make(env.spec)` makes another.

    For a row `game` of `episodes`, `reset(seed=game["seed"], options={"noops": game["noops"]})`
    starts that game, so its actions replay.

    Args:
        frame_stack: Observe the last frames, `[frame_stack, 96, 96, 3]`, and not one `[96, 96, 3]`.
        max_steps: Truncate a game here.
    """
    env = PongEnv(protocol, frame_stack, max_steps, render_mode)
    given = {"protocol": protocol, "max_steps": int(max_steps), "render_mode": render_mode}
    env.spec = EnvSpec(
        f"pong_mcts/Pong-{protocol}-v0",
        entry_point=f"{__name__}:{PongEnv.__name__}",
        kwargs=given | {"frame_stack": frame_stack and int(frame_stack)},
    )
    return env
