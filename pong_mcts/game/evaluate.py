"""Scoring an agent in the emulator."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pong_mcts.errors import check_count
from pong_mcts.game.agent import Agent
from pong_mcts.game.log import GameLog, Plan
from pong_mcts.game.play import draw_starts, play
from pong_mcts.game.protocols import PROTOCOLS
from pong_mcts.runtime.processes import MAX_WORKERS
from pong_mcts.spec import MAX_STEPS


@dataclass(frozen=True)
class Evaluation:
    """The returns of an evaluation. Fields can also be read by name: `result["mean_return"]`."""

    mean_return: float
    standard_error: float | None  # of the mean; None for one game
    returns: list[float]
    lengths: list[int]
    protocol: str
    seed: int
    logs: list[GameLog] = field(repr=False, compare=False)
    cut: int = 0  # the number of games that `max_steps` ended early

    @property
    def normalised_score(self) -> float | None:
        """0 for random play, and 100 for the expert. Only whole games have one."""
        return None if self.cut else PROTOCOLS[self.protocol].normalised(self.mean_return)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the logs, ready for JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "logs"}
        return fields | {"normalised_score": self.normalised_score}

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]


def evaluate_agent(
    agent: Agent,
    episodes: int,
    protocol: str,
    seed: int,
    *,
    max_steps: int = MAX_STEPS,
    workers: int = 1,
    block_size: int | None = None,
) -> Evaluation:
    """Play the evaluation games of `seed`. See `evaluate`."""
    starts = draw_starts(episodes, protocol, seed, "evaluate")
    check_count("workers", workers, 1, MAX_WORKERS)
    plans = [Plan(i, start) for i, start in enumerate(starts)]
    logs = play(agent, plans, workers=workers, max_steps=max_steps, block_size=block_size)
    returns, lengths = [log.score for log in logs], [len(log) for log in logs]
    error = float(np.std(returns, ddof=1) / len(logs) ** 0.5) if len(logs) > 1 else None
    mean, cut = float(np.mean(returns)), lengths.count(max_steps) if max_steps < MAX_STEPS else 0
    return Evaluation(mean, error, returns, lengths, protocol, int(seed), logs, cut)
