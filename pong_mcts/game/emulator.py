"""One game of Atari Pong. The only module that imports `ale_py`."""

import hashlib
import os
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ale_py
import numpy as np
from ale_py import roms

from pong_mcts.errors import UsageError, summary
from pong_mcts.game.protocols import PROTOCOLS, Start
from pong_mcts.game.ram import RAM_FACTS
from pong_mcts.game.screen import Screens, resize_screen
from pong_mcts.spec import FRAME_SKIP, MAX_NOOPS, MAX_STEPS, NUM_ACTIONS

_SCORE_ADDRESSES = RAM_FACTS["enemy_score"], RAM_FACTS["player_score"]
Snapshot = ale_py.ALEState


class Outcome(NamedTuple):
    """The reward and the end-of-episode flags of one step."""

    reward: float
    terminated: bool
    truncated: bool


def emulator_identity() -> dict[str, str]:
    """The version of ale-py and the MD5 of its Pong ROM."""
    md5 = hashlib.md5(_rom_path().read_bytes(), usedforsecurity=False)
    return {"ale_py": ale_py.__version__, "rom_md5": md5.hexdigest()}


def _rom_path() -> Path:
    return _find_rom(os.environ.get("ALE_ROMS_DIR"))


@cache
def _find_rom(folder: str | None) -> Path:
    try:
        with redirect_stdout(sys.stderr):  # ale-py announces `folder`, and stdout is for results.
            return Path(str(roms.get_rom_path("pong")))
    except OSError as error:
        way_out = f"Check ALE_ROMS_DIR, which is {folder}." if folder else "Install ale-py again."
        raise UsageError(f"Pong's ROM cannot be used ({summary(error)}). {way_out}") from None


def scoreboard_frames(scores: int) -> tuple[np.ndarray, np.ndarray]:
    """Two observations of each score below `scores`, shown on both sides of the scoreboard.

    The first shows the score alone. The second is max-pooled with the previous score, as happens
    on the step when the score changes.
    """
    game, screens = Pong(Start(0, MAX_NOOPS, "v4")), []
    for score in range(scores):
        for address in _SCORE_ADDRESSES:
            game._ale.setRAM(address, score)
        for _ in range(2):  # A score is drawn one frame late.
            game._ale.act(game._actions[0])
        screens.append(game._ale.getScreenRGB())
    mixed = np.maximum(screens, [screens[0], *screens[:-1]])
    return np.stack([*map(resize_screen, screens)]), np.stack([*map(resize_screen, mixed)])


class Pong:
    """A game, from its no-op start to 21 points or `max_steps`.

    Args:
        start: The seed, no-ops and protocol.
        pixels: If false, the screen is not read, which is faster for code that needs only `ram`.
        max_steps: The step at which the game is truncated.
    """

    def __init__(self, start: Start, *, pixels: bool = True, max_steps: int = MAX_STEPS) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale_py.ALEInterface()
        self._ale.setInt("random_seed", start.seed)
        protocol = PROTOCOLS[start.protocol]
        self._ale.setFloat("repeat_action_probability", protocol.repeat_probability)
        self._ale.loadROM(str(_rom_path()))
        if protocol.difficulty or protocol.mode:
            self._ale.setMode(protocol.mode)
            self._ale.setDifficulty(protocol.difficulty)
        self._actions = self._ale.getMinimalActionSet()
        self._pixels, self._max_steps, self.start = pixels, max_steps, start
        self.restart(start.noops)

    def restart(self, noops: int) -> None:
        """Begin another game on this emulator. A restarted game cannot be replayed from a log."""
        self._ale.reset_game()
        for _ in range(noops):
            self._ale.act(self._actions[0])
        self._screens = Screens(self._ale)
        self.steps = 0
        self.over = False
        self.ram: np.ndarray = self._ale.getRAM()
        self._digest = hashlib.sha256(self.ram.tobytes())

    @property
    def checksum(self) -> str:
        """SHA-256 of the console's RAM at the start and after every step so far."""
        return self._digest.hexdigest()

    def screen(self) -> np.ndarray:
        """uint8 `[210, 160, 3]`: the pixel-wise maximum of the last two frames."""
        return self._screens.maximum()

    def observation(self) -> np.ndarray:
        """uint8 `[96, 96, 3]`: what agents see and the dataset stores."""
        return self._screens.observation()

    def snapshot(self) -> Snapshot:
        """The console's state, without the randomness of sticky actions."""
        return self._ale.cloneState()

    def rewind(self, snapshot: Snapshot) -> None:
        """Go on from a snapshot of any game. For practice only: such a game cannot be logged."""
        self._ale.restoreState(snapshot)
        self.ram, self.steps, self.over = self._ale.getRAM(), 0, False

    def step(self, action: int) -> Outcome:
        """Repeat `action` for four frames."""
        if self.over:
            raise UsageError("This game is over. Start a new one.")
        if not 0 <= action < NUM_ACTIONS:
            raise UsageError(f"An action must be from 0 to {NUM_ACTIONS - 1}, got {action!r}.")
        reward = 0
        for frames_left in reversed(range(FRAME_SKIP)):
            reward += self._ale.act(self._actions[action])
            if self._pixels and frames_left < 2:
                self._screens.take(frames_left)
        self.steps += 1
        self.ram = self._ale.getRAM()
        self._digest.update(self.ram.tobytes())
        terminated = self._ale.game_over(with_truncation=False)
        truncated = not terminated and self.steps >= self._max_steps
        self.over = terminated or truncated
        return Outcome(float(reward), terminated, truncated)
