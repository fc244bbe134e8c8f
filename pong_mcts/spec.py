"""Shapes, actions and format versions: the facts that every layer shares."""

from pathlib import Path
from typing import Final

VERSION: Final = "0.5.0"

FRAME_SHAPE: Final = (96, 96, 3)
# The "court" is the cropped frame that our networks read: the rows between the walls, which hides
# the score. Background, ball and paddles all differ in green, so that one channel loses nothing.
COURT: Final = ..., slice(16, 88), slice(None), 1  # An index into frames.
COURT_SHAPE: Final = (72, 96)
COURT_COLOUR: Final = (144, 72, 17)
HIDDEN_SHAPE: Final = (64, 6, 6)
SEARCH_PATH_STEPS: Final = 8  # Of the search's principal variation, in a batch.

ACTION_NAMES: Final = ("NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE")
NUM_ACTIONS: Final = len(ACTION_NAMES)

FRAME_SKIP: Final = 4
FRAME_STACK: Final = 4
MAX_NOOPS: Final = 30
MAX_STEPS: Final = 27_000
MAX_GAMES: Final = 100_000  # In one collection or evaluation.
MAX_SEED: Final = 2**31 - 1  # The emulator takes a signed 32-bit seed.

SPLITS: Final = ("train", "validation", "test")

# One version for each kind of stored file. Readers refuse a higher one.
FORMAT_VERSIONS: Final = {
    "dataset": 2,
    "game log": 1,
    "checkpoint": 3,
    "run": 3,
    "record": 1,
    "score": 2,
    "loader state": 2,
}

# In a run's folder.
RUN_FILE: Final = "run.json"
MODEL_FILE: Final = "model.safetensors"
STATE_FILE: Final = "state.safetensors"

ASSETS: Final = Path(__file__).parent / "assets"
EXPERT_WEIGHTS: Final = ASSETS / "expert.safetensors"
RELEASE_LOGS: Final = ASSETS / "games.parquet"
AGENTS: Final = {
    name: ASSETS / f"{name}.safetensors" for name in ("expert", "self-taught", "medium")
}
# The policies of the off-policy evaluation benchmark.
POLICY_FOLDER: Final = ASSETS / "policies"
POLICY_FILES: Final = {path.stem: path for path in sorted(POLICY_FOLDER.glob("*.safetensors"))}
