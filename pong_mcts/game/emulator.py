"""One game of Atari Pong, and its screen as an observation. Only this module imports `ale_py`."""

import atexit
import hashlib
import os
import sys
import threading
import weakref
from collections import deque
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import numpy as np
import xxhash
from ale_py import roms

from pong_mcts.errors import UsageError, summary
from pong_mcts.game.objects import RAM_FACTS
from pong_mcts.game.protocols import PROTOCOLS, Start
from pong_mcts.spec import FRAME_SHAPE, FRAME_SKIP, MAX_NOOPS, MAX_STEPS, NUM_ACTIONS

SCREEN_SHAPE = (210, 160, 3)
_SCORE_ADDRESSES = RAM_FACTS["enemy_score"], RAM_FACTS["player_score"]
_MAX_IDLE_CONSOLES = 64  # Each takes under 1 MB.
_FIRST_FRAMES = 2**13  # Sticky actions are drawn ahead, for twice as many whenever they run out.


class Outcome(NamedTuple):
    """The reward and the end-of-episode flags of one step."""

    reward: float
    terminated: bool
    truncated: bool


@dataclass
class StickyActions:
    """Decides at each frame whether the console gets the new action or repeats the previous one.

    These are the sticky actions of Machado et al. (arXiv 1709.06009). ALE's saved state leaves out
    the action that a sticky frame repeats, so a restored game can differ from the original. We
    therefore turn ALE's sticky actions off and apply them here, where their whole state is three
    integers. The games are identical to ALE's own for the same seed.

    Attributes:
        frame: The number of frames since the random stream began.
        previous: The action that the console got at the last frame.
    """

    probability: float
    seed: int
    frame: int = 0
    previous: int = 0
    _repeats: bytes = field(default=b"", init=False, repr=False, compare=False)

    def __call__(self, action: int) -> int:
        """The action that the console gets at the next frame, when the player sends `action`."""
        if self.frame >= len(self._repeats):
            frames = max(_FIRST_FRAMES, 2 ** self.frame.bit_length())
            self._repeats = _draw_repeats(self.probability, self.seed, frames)
        if not self._repeats[self.frame]:
            self.previous = action
        self.frame += 1
        return self.previous


@lru_cache(maxsize=256)
def _draw_repeats(probability: float, seed: int, frames: int) -> bytes:
    """One byte for each frame, which is 1 if that frame repeats the previous action.

    `RandomState` is the Mersenne Twister that ALE uses, and NumPy never changes its stream. ALE
    draws one number per frame for each of two players, and ours is the first.
    """
    draws = np.random.RandomState(seed).randint(2**32, size=(frames, 2), dtype=np.uint32)
    return (draws[:, 0] < probability * 2**32).tobytes()


class Snapshot(NamedTuple):
    """The whole state of a game between two steps. It can be pickled."""

    console: ale_py.ALEState
    sticky: StickyActions
    start: Start
    steps: int
    screen: np.ndarray | None  # What `Pong.screen` gave, which the console's state does not hold.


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
            path = Path(str(roms.get_rom_path("pong")))
    except OSError as error:
        way_out = f"Check ALE_ROMS_DIR, which is {folder}." if folder else "Install ale-py again."
        raise UsageError(f"Pong's ROM cannot be used ({summary(error)}). {way_out}") from None
    try:
        if os.name == "nt":
            str(path).encode("mbcs")
    except UnicodeError:
        raise UsageError(
            f"The emulator cannot open {path}, because the system's code page lacks some of its "
            "characters. Copy the file to a folder such as C:\\roms, and set ALE_ROMS_DIR to that."
        ) from None
    return path


def scoreboard_frames(scores: int) -> np.ndarray:
    """An observation of each score below `scores`, shown on both sides of the scoreboard."""
    game, screens = Pong(Start(0, MAX_NOOPS, "v4")), []
    for score in range(scores):
        for address in _SCORE_ADDRESSES:
            game._ale.setRAM(address, score)
        for _ in range(2):  # A score is drawn one frame late.
            game._ale.act(game._actions[0])
        screens.append(game._ale.getScreenRGB())
    return np.stack([*map(resize_screen, screens)])


class _Consoles:
    """The emulators for one setting of the console's switches.

    Making an emulator takes as long as hundreds of steps, so those of discarded games are reused.
    """

    def __init__(self, rom: Path, mode: int, difficulty: int) -> None:
        self._rom, self._mode, self._difficulty = rom, mode, difficulty
        self._idle = deque([self._load()], _MAX_IDLE_CONSOLES)
        self._initial_state = self._idle[0].cloneState()

    def _load(self) -> ale_py.ALEInterface:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", 0)  # `StickyActions` applies them.
        ale.loadROM(self._rom)  # As a str, a path with accents fails on Windows.
        if self._difficulty or self._mode:
            ale.setMode(self._mode)
            ale.setDifficulty(self._difficulty)
        ale.reset_game()
        return ale

    def lend(self, game: "Pong") -> ale_py.ALEInterface:
        """A freshly reset emulator, which returns to the pool when `game` is garbage collected."""
        try:
            ale = self._idle.pop()
        except IndexError:
            ale = self._load()
        ale.restoreState(self._initial_state)
        weakref.finalize(game, self._idle.append, ale)
        return ale


_consoles = cache(_Consoles)
# Python need not free a module's globals, and ale-py lists its surviving objects as leaks at exit.
atexit.register(_consoles.cache_clear)


class Pong:
    """A game, from its no-op start to 21 points or `max_steps`. It can be copied and pickled.

    Args:
        start: The seed, no-ops and protocol.
        pixels: If false, the screen is not read, which is faster for code that needs only `ram`.
        max_steps: The step at which the game is truncated.
    """

    def __init__(self, start: Start, *, pixels: bool = True, max_steps: int = MAX_STEPS) -> None:
        protocol = PROTOCOLS[start.protocol]
        self._ale = _consoles(_rom_path(), protocol.mode, protocol.difficulty).lend(self)
        self._actions = self._ale.getMinimalActionSet()
        self._sticky = StickyActions(protocol.repeat_probability, start.seed)
        self._pixels, self._max_steps, self.start = pixels, max_steps, start
        self._begin(start.noops)

    def restart(self, noops: int) -> None:
        """Begin another game on this emulator. A restarted game cannot be replayed from a log."""
        self._ale.reset_game()
        self._sticky.previous = 0
        self._begin(noops)

    def _begin(self, noops: int) -> None:
        for _ in range(noops):
            self._ale.act(self._actions[self._sticky(0)])
        self._screens = Screens(self._ale)
        self._rewound_to: Snapshot | None = None  # Until the next step draws a screen.
        self.steps = 0
        self.over = False
        self.ram: np.ndarray = self._ale.getRAM()
        self._digest: Any = hashlib.sha256(self.ram.tobytes())

    @property
    def checksum(self) -> str:
        """SHA-256 of the console's RAM at the start and after every step so far."""
        if self._digest is None:
            raise UsageError("A game that was rewound or copied has no checksum. Replay it.")
        return str(self._digest.hexdigest())

    def screen(self) -> np.ndarray:
        """uint8 `[210, 160, 3]`: the pixel-wise maximum of the last two frames."""
        if self._rewound_to is None:
            return self._screens.maximum()
        if self._rewound_to.screen is None:
            raise UsageError("This snapshot was taken without pixels. Take a step to draw some.")
        return self._rewound_to.screen.copy()

    def observation(self) -> np.ndarray:
        """uint8 `[96, 96, 3]`: what agents see and the dataset stores."""
        if self._rewound_to is None:
            return self._screens.observation()
        return resize_screen(self.screen())

    def snapshot(self, *, pixels: bool = True) -> Snapshot:
        """The game's state. Without `pixels` it is far smaller, and has no screen to show."""
        if not (pixels and self._pixels):
            screen = None
        else:
            screen = self._rewound_to.screen if self._rewound_to else self.screen()
        sticky = replace(self._sticky)
        return Snapshot(self._ale.cloneState(), sticky, self.start, self.steps, screen)

    def rewind(self, snapshot: Snapshot, seed: int | None = None) -> None:
        """Continue from a snapshot of any game, exactly as that game would.

        Args:
            seed: Draw the sticky actions from here on with this seed, in place of the game's own.
        """
        self._ale.restoreState(snapshot.console)
        sticky = snapshot.sticky
        self._sticky = replace(sticky) if seed is None else replace(sticky, seed=seed, frame=0)
        self.start, self.steps, self.ram = snapshot.start, snapshot.steps, self._ale.getRAM()
        self.over = self._ale.game_over(with_truncation=False) or self.steps >= self._max_steps
        self._rewound_to, self._digest = snapshot, None

    def __getstate__(self) -> tuple[Snapshot, bool, int]:
        return self.snapshot(), self._pixels, self._max_steps

    def __setstate__(self, state: tuple[Snapshot, bool, int]) -> None:
        snapshot, pixels, max_steps = state
        Pong.__init__(self, snapshot.start, pixels=pixels, max_steps=max_steps)
        self.rewind(snapshot)

    def step(self, action: int, screens: np.ndarray | None = None) -> Outcome:
        """Repeat `action` for four frames.

        Args:
            screens: uint8 `[2, 210, 160]`, to be filled with the last two frames' colour numbers.
        """
        if self.over:
            raise UsageError("This game is over. Start a new one.")
        if not 0 <= action < NUM_ACTIONS:
            raise UsageError(f"An action must be from 0 to {NUM_ACTIONS - 1}, got {action!r}.")
        reward = 0
        for frames_left in reversed(range(FRAME_SKIP)):
            reward += self._ale.act(self._actions[self._sticky(action)])
            if self._pixels and frames_left < 2:
                self._screens.take(frames_left)
            if screens is not None and frames_left < 2:
                self._ale.getScreen(screens[frames_left])
        self.steps += 1
        self.ram, self._rewound_to = self._ale.getRAM(), None
        if self._digest is not None:
            self._digest.update(self.ram.tobytes())
        terminated = self._ale.game_over(with_truncation=False)
        truncated = not terminated and self.steps >= self._max_steps
        self.over = terminated or truncated
        return Outcome(float(reward), terminated, truncated)


# The rest is the area resize from the console's screen to an observation. Pillow's box filter
# ignores partly covered pixels, so it is not this resize. All sums here are whole numbers that
# float32 holds exactly, so every machine computes the same frame.


def _overlaps(source: int, target: int) -> np.ndarray:
    """`[target, source]`: how much of each source pixel lies in each target pixel."""
    fine = np.repeat(np.eye(source, dtype=np.float32), target, axis=0)
    return fine.reshape(target, source, source).sum(axis=1)


# The weights repeat: every 35 rows become 16, and every 5 columns become 3.
_ROWS = _overlaps(35, 16)
_COLUMNS = np.kron(_overlaps(5, 3).T, np.eye(3, dtype=np.float32))
_AREA = 35 * 5  # Odd, so rounding never meets a tie.

# So a tile of 35 x 20 pixels can be resized alone, to 16 x 12. These are its sizes and their count.
_HEIGHT, _WIDTH, _DOWN, _ACROSS = 35, 20, 6, 8
_TILE_OF_WORD = (np.arange(210)[:, None] // _HEIGHT * _ACROSS + np.arange(40) // 5).ravel()
_MOST_TILES = 40_000  # 30 MB


def _shrink(bands: np.ndarray) -> np.ndarray:
    """uint8 `[n, 35, 5 * k, 3]` to `[n * 16, 3 * k, 3]`."""
    rows = _ROWS @ bands.reshape(len(bands), _HEIGHT, -1).astype(np.float32)
    sums = rows.reshape(2 * len(bands), -1, 15) @ _COLUMNS
    sums *= 1 / _AREA
    return np.rint(sums, out=sums).astype(np.uint8).reshape(16 * len(bands), -1, 3)


def resize_screen(screen: np.ndarray) -> np.ndarray:
    """Average uint8 `[210, 160, 3]` down to `[96, 96, 3]`, as OpenCV's `INTER_AREA` does."""
    return _shrink(screen.reshape(_DOWN, _HEIGHT, -1, 3))


class Tiles:
    """A console's colours, learned as they appear, and the tiles that were resized before."""

    def __init__(self) -> None:
        self.palette, self._known = np.zeros((256, 3), np.uint8), b""
        self._places, self._lock = dict[bytes, int](), threading.Lock()
        # One array: many small ones among a network's large ones would pin gigabytes of heap.
        self._resized = np.empty((_MOST_TILES, 16, 12, 3), np.uint8)

    def learn(self, ale: Any, numbers: np.ndarray) -> None:
        """`numbers` holds colours of the screen that `ale` now shows."""
        if not self._knows(numbers):
            self.palette[screen := ale.getScreen()] = ale.getScreenRGB()
            self._known += np.unique(screen).tobytes()

    def _knows(self, numbers: np.ndarray) -> bool:
        return not numbers.tobytes().translate(None, self._known)

    def resize(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` `[16, 12, 3]` from the maximum of two frames' tiles `[2, 35, 20]`."""
        key = xxhash.xxh3_128_digest(numbers.tobytes())
        with self._lock:
            if (place := self._places.get(key)) is None:
                if len(self._places) == _MOST_TILES:
                    self._places.clear()
                self._add({key: numbers})
                place = self._places[key]
            out[:] = self._resized[place]

    def _add(self, tiles: dict[bytes, np.ndarray]) -> None:
        colours, first = self.palette.take(list(tiles.values()), axis=0), len(self._places)
        resized = _shrink(np.maximum(colours[:, 0], colours[:, 1]))
        self._resized[first : first + len(tiles)] = resized.reshape(-1, 16, 12, 3)
        self._places.update(zip(tiles, range(first, first + len(tiles)), strict=True))

    def observations(self, screens: np.ndarray) -> np.ndarray | None:
        """`[n, 96, 96, 3]` from the last two frames of consecutive steps, `[n, 2, 210, 160]`.

        It is `None` if they hold a colour that has not been learned. `n` is at most 800.
        """
        words = screens.view(np.uint32).reshape(len(screens), -1)
        step, word = np.divmod(np.flatnonzero(words[1:] != words[:-1]), words.shape[1])
        changed = np.zeros((len(screens), _DOWN * _ACROSS), bool)
        changed[0] = changed[step + 1, _TILE_OF_WORD[word % len(_TILE_OF_WORD)]] = True
        if not (self._knows(screens[0]) and self._knows(words[step + 1, word])):
            return None

        step, tile = changed.nonzero()
        # Each row of a tile is viewed as one item, which NumPy moves far faster than its bytes.
        rows = screens.view(f"V{_WIDTH}").reshape(-1, 2, _DOWN, _HEIGHT, _ACROSS)
        tiles = np.ascontiguousarray(rows[step, :, tile // _ACROSS, :, tile % _ACROSS])
        tiles = tiles.view(np.uint8).reshape(-1, 2, _HEIGHT, _WIDTH)
        keys = [xxhash.xxh3_128_digest(tile.data) for tile in tiles]
        with self._lock:
            if len(self._places) + len(keys) > _MOST_TILES:
                self._places.clear()
            if new := {key: tiles[i] for i, key in enumerate(keys) if key not in self._places}:
                self._add(new)
            resized = self._resized[[self._places[key] for key in keys]]

        # A tile that did not change is the one from its latest change.
        latest = np.maximum.accumulate(changed * (changed.cumsum().reshape(changed.shape) - 1))
        rows = resized.reshape(-1, 16, 36).view("V36").take(latest, axis=0)
        frames = np.ascontiguousarray(rows.reshape(-1, _DOWN, _ACROSS, 16).swapaxes(2, 3))
        return frames.view(np.uint8).reshape(-1, *FRAME_SHAPE)


PONG_TILES = Tiles()


class Screens:
    """The console's last two frames, as colour numbers.

    Few tiles change in a step, and the ball and the paddles soon repeat their looks in one.
    """

    def __init__(self, ale: Any, tiles: Tiles = PONG_TILES) -> None:
        self._ale, self._tiles, self._new = ale, tiles, ale.getScreen()
        tiles.learn(ale, self._new)
        self._numbers, self._frame = np.stack([self._new] * 2), np.empty(FRAME_SHAPE, np.uint8)
        self._stale = set(range(_DOWN * _ACROSS))

    def take(self, slot: int) -> None:
        """Read the console's screen as frame 0 or 1."""
        self._ale.getScreen(self._new)
        new, old = self._new.view(np.uint32).ravel(), self._numbers[slot].view(np.uint32).ravel()
        (changed,) = (new != old).nonzero()
        old[changed] = words = new[changed]
        self._tiles.learn(self._ale, words)
        self._stale.update(_TILE_OF_WORD[changed].tolist())

    def maximum(self) -> np.ndarray:
        """uint8 `[210, 160, 3]`."""
        return np.maximum(*self._tiles.palette.take(self._numbers, axis=0))

    def observation(self) -> np.ndarray:
        """`resize_screen` of the maximum."""
        large = self._numbers.reshape(2, _DOWN, _HEIGHT, _ACROSS, _WIDTH)
        small = self._frame.reshape(_DOWN, 16, _ACROSS, 12, 3)
        while self._stale:
            y, x = divmod(self._stale.pop(), _ACROSS)
            self._tiles.resize(large[:, y, :, x], small[y, :, x])
        return self._frame.copy()
