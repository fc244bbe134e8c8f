"""The protocols, which are the emulator's settings for a game, and a game's initial state."""

from dataclasses import dataclass

from pong_mcts.errors import check_choice, check_count
from pong_mcts.spec import MAX_NOOPS, MAX_SEED


@dataclass(frozen=True)
class Protocol:
    """The emulator's settings under one name.

    Attributes:
        repeat_probability: The probability, at each frame, that the previous action is repeated
            (sticky actions).
        random_return, expert_return: The returns that normalise to 0 and 100, from `results/`.
            The variants use those of `sticky`, the protocol that the expert was trained on.
        difficulty, mode: The console's switches, as ALE numbers them.
    """

    summary: str
    repeat_probability: float
    random_return: float
    expert_return: float
    difficulty: int = 0
    mode: int = 0

    def normalised(self, mean_return: float) -> float:
        """The normalised score: 0 for random play, and 100 for the expert."""
        return 100 * (mean_return - self.random_return) / (self.expert_return - self.random_return)


_STICKY = 0.25, -20.13, 20.73

PROTOCOLS = {
    "v4": Protocol("actions never repeat", 0.0, -20.33, 20.77),
    "sticky": Protocol("actions repeat with probability 0.25", *_STICKY),
    "small-opponent": Protocol("sticky, and the opponent's paddle is half as long", *_STICKY, 1),
    "small-paddle": Protocol("sticky, and the player's paddle is half as long", *_STICKY, 2),
    "small-paddles": Protocol("sticky, and both paddles are half as long", *_STICKY, 3),
    "whammy": Protocol("sticky, and FIRE gives a sharper angle, not more speed", *_STICKY, 0, 1),
}


@dataclass(frozen=True)
class Start:
    """The seed, no-op count and protocol. Together with the actions, they determine a game."""

    seed: int
    noops: int
    protocol: str

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0, MAX_SEED)
        check_count("noops", self.noops, 1, MAX_NOOPS)
        check_choice("protocol", self.protocol, PROTOCOLS)
