"""Sticky actions (Machado et al., arXiv 1709.06009), with the same random draws as ALE makes.

ALE's saved state leaves out the action that a sticky frame repeats, so a restored game can differ
from the original. We therefore turn ALE's sticky actions off and apply them here, where their whole
state is three integers. The games are identical to ALE's own for the same seed.
"""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

_FIRST_FRAMES = 2**13  # The draws are made ahead, for twice as many frames whenever they run out.


@dataclass
class StickyActions:
    """Decides at each frame whether the console gets the new action or repeats the previous one.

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
