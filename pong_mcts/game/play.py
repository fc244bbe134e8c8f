"""Playing an agent in several games at once, and logging them."""

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pong_mcts.errors import UsageError, check_count
from pong_mcts.game.emulator import Pong
from pong_mcts.game.log import GameLog, Plan, SearchRecord
from pong_mcts.game.protocols import Start
from pong_mcts.ops.png import encode_png
from pong_mcts.runtime.processes import Cluster, run_jobs
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.spec import FRAME_STACK, MAX_GAMES, MAX_NOOPS, MAX_SEED, MAX_STEPS, NUM_ACTIONS

if TYPE_CHECKING:
    from pong_mcts.search.mcts import SearchResult

# Each purpose draws from its own stream, so no seed scores an agent on games it was trained on.
_STREAMS = {"collect": 1, "evaluate": 2}
_BLOCK = 32


class Decision(NamedTuple):
    """An agent's answer for `B` games. The game loop draws the actions."""

    probabilities: np.ndarray  # [B, A]
    memories: Sequence[Any] | None = None  # one for each game, handed back at its next step
    search: "SearchResult | None" = None


@runtime_checkable
class Agent(Protocol):
    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        """Decide for `B` games.

        Args:
            stacks: uint8 `[B, 4, 96, 96, 3]`, oldest first; a game's first frame repeats.
            memories: What the last `Decision` held for each game; `None` at its first step.
        """
        ...


def draw_starts(count: int, protocol: str, seed: int, purpose: str) -> list[Start]:
    """Game `i` depends on `seed` and `i` alone. Every 30 games use each no-op count once."""
    check_count("episodes", count, 1, MAX_GAMES)
    check_count("seed", seed, 0, MAX_SEED)
    rng = np.random.default_rng([seed, _STREAMS[purpose]])
    noops = rng.permutation(MAX_NOOPS) + 1
    return [
        Start(int(rng.integers(MAX_SEED)), int(noops[i % MAX_NOOPS]), protocol)
        for i in range(count)
    ]


class _Recorder:
    """One game under way."""

    def __init__(self, plan: Plan, max_steps: int) -> None:
        self.plan = plan
        self.game = Pong(plan.start, max_steps=max_steps)
        self.frames = [self.game.observation()] * FRAME_STACK
        self.memory: Any = None
        self._rng = np.random.default_rng(plan.start.seed)
        self._score = 0.0
        self._actions: list[int] = []
        self._chances: list[float] = []
        self._verdicts: list[tuple[np.ndarray, float, list[int]]] = []

    def advance(self, decision: Decision, row: int) -> None:
        epsilon = self.plan.epsilon
        wanted = decision.probabilities[row].astype(np.float64)
        chances = (1 - epsilon) * wanted / wanted.sum() + epsilon / NUM_ACTIONS
        cumulative = chances.cumsum()
        action = int(cumulative.searchsorted(self._rng.random() * cumulative[-1], side="right"))
        self._actions.append(action)
        self._chances.append(chances[action])
        if found := decision.search:
            verdict = found.visit_counts[row], found.root_values[row], found.lines[row]
            self._verdicts.append(verdict)
        if decision.memories is not None:
            self.memory = decision.memories[row]
        self._score += self.game.step(action).reward
        self.frames = [*self.frames[1:], self.game.observation()]

    def log(self, agent: str) -> GameLog:
        search = None
        if self._verdicts:
            counts, values, lines = zip(*self._verdicts, strict=True)
            search = SearchRecord(
                visit_counts=np.array(counts, np.uint16),
                root_values=np.array(values, np.float16),
                path_lengths=np.array([len(line) for line in lines], np.uint16),
                path_actions=np.array([action for line in lines for action in line], np.uint8),
            )
        return GameLog(
            plan=self.plan,
            actions=np.array(self._actions, np.uint8),
            behaviour_logprobs=np.log(self._chances).astype(np.float32),
            score=self._score,
            checksum=self.game.checksum,
            final_frame=encode_png(self.frames[-1]),
            agent=agent,
            search=search,
        )


class Player:
    """Plays a block of games side by side, with one call of the agent for each step of all."""

    def __init__(self, agent: Agent, max_steps: int = MAX_STEPS) -> None:
        check_count("max_steps", max_steps, 1, MAX_STEPS)
        self._agent, self._max_steps = agent, max_steps

    def __call__(self, plans: Sequence[Plan]) -> list[GameLog]:
        recorders = [_Recorder(plan, self._max_steps) for plan in plans]
        while live := [recorder for recorder in recorders if not recorder.game.over]:
            stacks = np.array([recorder.frames for recorder in live])
            decision = self._agent.act(stacks, [recorder.memory for recorder in live])
            _check_probabilities(decision.probabilities, len(live))
            for row, recorder in enumerate(live):
                recorder.advance(decision, row)
        return [recorder.log(getattr(self._agent, "sha256", "")) for recorder in recorders]


def _check_probabilities(probabilities: np.ndarray, games: int) -> None:
    if probabilities.shape != (games, NUM_ACTIONS):
        raise UsageError(
            f"The agent gave probabilities of shape {probabilities.shape}, "
            f"expected {(games, NUM_ACTIONS)}."
        )
    if not ((probabilities >= 0).all() and (abs(probabilities.sum(axis=1) - 1) < 1e-3).all()):
        raise UsageError("The agent's probabilities must be finite, not negative, and sum to 1.")


def in_blocks(plans: Sequence[Plan]) -> list[Sequence[Plan]]:
    """An even number of blocks of at most 32 games.

    A network's rounding can depend on its batch. Blocks depend on the plans alone, so the games
    are the same for any number of workers.
    """
    count = 2 * -(-len(plans) // (2 * _BLOCK))
    return [plans[first::count] for first in range(min(count, len(plans)))]


def play(
    agent: Agent,
    blocks: Sequence[Sequence[Plan]],
    workers: int | Cluster = 1,
    max_steps: int = MAX_STEPS,
) -> Generator[list[GameLog], None, None]:
    """Yield each block's logs as it ends."""
    with progress_bar("Playing", sum(map(len, blocks)), "game") as bar:
        for logs in run_jobs(Player, (agent, max_steps), blocks, workers):
            bar.update(len(logs))
            yield logs
