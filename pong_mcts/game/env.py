"""Pong as a Gymnasium environment, with the dataset's own observations."""

import operator
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np

from pong_mcts.errors import UsageError, check_choice, check_count
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import GameLog
from pong_mcts.game.objects import read_ram
from pong_mcts.game.protocols import PROTOCOLS, Start
from pong_mcts.game.replay import seek
from pong_mcts.spec import FRAME_SHAPE, FRAME_SKIP, MAX_NOOPS, MAX_SEED, MAX_STEPS, NUM_ACTIONS

Info = dict[str, Any]

_ROW_OPTIONS = "episode_id", "step", "source"


class PongEnv(gymnasium.Env[np.ndarray, Any]):
    """Pong, with the arguments of `make_env`.

    Args:
        find_row: From a source, an episode id and a step to that game's log and the checked step.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}  # noqa: RUF012

    def __init__(
        self,
        protocol: str = "sticky",
        frame_stack: int | None = None,
        max_steps: int = MAX_STEPS,
        render_mode: str | None = None,
        details: bool = False,
        find_row: Callable[[Any, int, int], tuple[GameLog, int]] | None = None,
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
        self.details, self._find_row = details, find_row
        self._stacked, self._stack_size = frame_stack is not None, int(frame_stack or 1)
        self._frames = deque[np.ndarray](maxlen=self._stack_size)
        self._game: Pong | None = None
        self._episode_id: int | None = None  # Set if the game began at a dataset's row.

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        """Start a new game, or continue from a row of a dataset. `make_env` lists the options."""
        if seed is not None:
            check_count("seed", seed := _as_int(seed), 0)
        options = {name: _as_int(value) for name, value in (options or {}).items()}
        for name in options:
            check_choice("option", name, ["noops", *_ROW_OPTIONS])
        super().reset(seed=seed)
        drawn, noops = self.np_random.integers([0, 1], [MAX_SEED, MAX_NOOPS + 1]).tolist()
        if seed is not None and seed > MAX_SEED:
            seed = drawn
        if options.keys() & _ROW_OPTIONS:
            self._reset_to_row(options, seed)
        else:
            noops = options.get("noops", noops)
            start = Start(drawn if seed is None else seed, noops, self.protocol)
            self._game, self._episode_id = Pong(start, max_steps=self.max_steps), None
            self._frames.extend([self._game.observation()] * self._stack_size)
        return self._observation(), self._info()

    def _reset_to_row(self, options: Info, seed: int | None) -> None:
        if "episode_id" not in options or "noops" in options:
            raise UsageError(
                f"A reset to a row takes the option `episode_id`, and may take `step` and "
                f"`source`, but not `noops`. Got {', '.join(options)}."
            )
        if self._find_row is None:
            raise UsageError("Only an environment from `make_env` can reset to a row.")
        row: Info = {"source": None, "step": 0} | options
        log, step = self._find_row(row["source"], row["episode_id"], row["step"])
        if step >= self.max_steps:
            raise UsageError(
                f"This environment truncates games at max_steps={self.max_steps}, so it cannot "
                f"start at step {step}. To limit the steps after a reset, leave out `max_steps` "
                "and use `gymnasium.wrappers.TimeLimit`."
            )
        game = Pong(log.plan.start, max_steps=self.max_steps)
        self._frames.extend(seek(game, log, step, self._stack_size))
        if seed is not None:
            game.rewind(game.snapshot(), seed)
        self._game, self._episode_id = game, log.plan.episode_id

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        game = self._current_game()
        check_count("An action", action := _as_int(action), 0, NUM_ACTIONS - 1)
        outcome = game.step(action)
        self._frames.append(game.observation())
        return self._observation(), *outcome, self._info()

    def render(self) -> Any:
        """With the mode `rgb_array`, the console's screen: uint8 `[210, 160, 3]`."""
        return self._current_game().screen() if self.render_mode else None

    def __copy__(self) -> "PongEnv":
        """A deep copy, since two environments on one emulator would step each other's game."""
        return deepcopy(self)

    def _current_game(self) -> Pong:
        if self._game is None:
            raise UsageError("There is no game yet. Call `reset` first.")
        return self._game

    def _observation(self) -> np.ndarray:
        return np.stack(self._frames) if self._stacked else self._frames[0]

    def _info(self) -> Info:
        game = self._current_game()
        info: Info = {"seed": game.start.seed, "noops": game.start.noops}
        if self._episode_id is not None:
            info.update(episode_id=self._episode_id, step=game.steps, protocol=game.start.protocol)
        if self.details:
            info["ram"] = game.ram.copy()
            info |= {name: column.item() for name, column in read_ram(game.ram[None]).items()}
        return info


def _as_int(value: Any) -> Any:
    """Convert a NumPy or torch integer. Other values are returned for the caller to refuse."""
    try:
        return operator.index(value)
    except TypeError:
        return value
