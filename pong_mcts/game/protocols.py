"""The table of protocols, which are the rules that a game is played under, and a game's start."""

from dataclasses import dataclass

from pong_mcts.errors import check_choice, check_count
from pong_mcts.spec import MAX_NOOPS, MAX_SEED


@dataclass(frozen=True)
class Protocol:
    """The emulator's settings under one name.

    Attributes:
        repeat_chance: At each frame, that the console keeps the previous action.
        random_return, expert_return: The ends of a normalised score, from `results/`.
    """

    summary: str
    repeat_chance: float
    random_return: float
    expert_return: float


PROTOCOLS = {
    "v4": Protocol("actions never repeat", 0.0, -20.33, 20.77),
    "sticky": Protocol("actions repeat with probability 0.25", 0.25, -20.13, 20.73),
}


@dataclass(frozen=True)
class Start:
    """Everything that, with the actions, determines a game."""

    seed: int
    noops: int
    protocol: str

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0, MAX_SEED)
        check_count("noops", self.noops, 1, MAX_NOOPS)
        check_choice("protocol", self.protocol, PROTOCOLS)
