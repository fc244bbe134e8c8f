"""Filtered cloning: clone only the best games (arXiv 2106.01345 calls it percentile cloning)."""

import math
from collections.abc import Mapping
from typing import Self

from pydantic import Field

from pong_mcts.train.methods.bc import Cloning
from pong_mcts.train.settings import Updates


class FilteredCloning(Cloning):
    """Cloning, on the games with the highest returns. Of equal games it takes the earlier."""

    CONFIG = "mixed"
    COLUMNS = ("reward",)
    CROPPED = True

    steps: Updates = 1_500
    share: float = Field(
        0.1, gt=0, le=1, description="The share of the games to clone, rounded up."
    )

    def for_games(self, returns: Mapping[int, float]) -> tuple[Self, list[int]]:
        ranked = sorted(returns, key=lambda game: -returns[game])
        return self, sorted(ranked[: math.ceil(round(self.share * len(ranked), 6))])
