"""The self-taught agent's settings, and how they move along a run."""

import numpy as np
from pydantic import Field

from pong_mcts.errors import UsageError
from pong_mcts.search.gumbel import GumbelSettings
from pong_mcts.search.mcts import MAX_SIMULATIONS
from pong_mcts.spec import MAX_STEPS
from pong_mcts.train.impala.actor import MAX_PARALLEL_GAMES
from pong_mcts.train.muzero import MuZeroSettings
from pong_mcts.train.settings import Updates

_MAX_HELD = 65_536  # With their frames, a little over 2 GB.


class SelfTaughtSettings(MuZeroSettings):
    """A round plays one segment of each game, then learns from those and from older segments."""

    steps: Updates = Field(1_000_000, description="Game steps, rounded up to whole rounds.")
    simulations: int = Field(
        16, ge=0, le=MAX_SIMULATIONS, description="Simulations in a search; 0 uses the prior alone."
    )
    num_envs: int = Field(
        16, ge=1, le=MAX_PARALLEL_GAMES, description="The number of games played in parallel."
    )
    segment: int = Field(
        128, ge=1, le=MAX_STEPS, description="The steps played in each game in each round."
    )
    reanalysed: int = Field(
        64, ge=0, le=1024, description="The number of old segments reanalysed in each round."
    )
    updates: int = Field(48, ge=1, description="Updates in each round.")
    buffer: int = Field(300_000, ge=1, description="The replay buffer's size, in steps.")
    save_every: int = Field(5, ge=1, description="Rounds between checkpoints.")

    def model_post_init(self, context: object) -> None:
        if (held := (self.num_envs + self.reanalysed) * self.segment) > _MAX_HELD:
            raise UsageError(
                f"A round would hold {held:,} steps, past the limit of {_MAX_HELD:,}. "
                "Use fewer games, or fewer or shorter segments."
            )

    @property
    def round_steps(self) -> int:
        return self.num_envs * self.segment

    @property
    def rounds(self) -> int:
        return -(-self.steps // self.round_steps)

    def rate(self, done: int) -> float:
        """After `done` rounds: a rise over three, then a plateau, then a fall over the last 60%."""
        return self.learning_rate * min(1, (done + 1) / 3, (1 - done / self.rounds) / 0.6 + 0.02)

    def discount(self, done: int) -> float:
        """A short horizon learns sooner to return the ball; a longer one then learns to aim.

        At 0.99 it pays to risk a miss for a quicker point, so the last is longer still.
        """
        steps, discounts = [100_000, 400_000, 770_000, 810_000], [0.98, 0.99, 0.99, 0.997]
        return float(np.interp(done * self.round_steps, steps, discounts))

    def search(self, done: int) -> GumbelSettings:
        """As the values' noise falls, smaller gaps between actions are trusted."""
        steps = done * self.round_steps
        floor = np.exp(np.interp(steps, [100_000, 600_000], np.log([0.2, 0.05])))
        return GumbelSettings(self.simulations, min_value_range=float(floor))
