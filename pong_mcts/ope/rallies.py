"""What an estimator is given: a task's games as rallies, and agents that state probabilities."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from pong_mcts.agents.policy import AnyPolicy, ObjectAgent
from pong_mcts.batching.frame_store import FrameStore
from pong_mcts.dataset.games import open_games
from pong_mcts.dataset.tasks import find_task
from pong_mcts.dynamics import LoggedRallies
from pong_mcts.errors import PongError, UsageError
from pong_mcts.game.agent import Agent, Decision, RecordedFrames, decide, follow
from pong_mcts.run.load import open_agent
from pong_mcts.runtime.files import StrPath
from pong_mcts.runtime.progress import progress_bar
from pong_mcts.runtime.torch_state import threads_for
from pong_mcts.spec import COURT_COLOUR, COURT_SHAPE, FRAME_SHAPE, FRAME_STACK, NUM_ACTIONS

Agents: TypeAlias = Mapping[Any, "AnyPolicy | Candidate"] | Sequence[str | os.PathLike[str]]

_STACK = FRAME_STACK, *FRAME_SHAPE
_CROPPED_STACK = FRAME_STACK, *COURT_SHAPE
_NEEDS_MEMORY = (
    "It needs a memory of its own play, which logged games cannot give it. Only an agent that "
    f"decides from the last {FRAME_STACK} frames can be estimated; play this one with `evaluate`."
)

_BATCH = 256


class Candidate:
    """An agent that shows its action probabilities, and not its values, weights or search.

    Attributes:
        takes_cropped: Whether it also reads cropped stacks `[B, 4, 72, 96]`, which is faster.
    """

    def __init__(self, name: object, agent: Agent) -> None:
        self.takes_cropped = agent.takes_cropped
        self._name, self._agent = name, agent

    def probabilities(self, stacks: np.ndarray) -> np.ndarray:
        """`[B, 6]`, from uint8 `[B, 4, 96, 96, 3]`."""
        stacks = np.asarray(stacks)
        shapes = [_STACK, _CROPPED_STACK] if self.takes_cropped else [_STACK]
        if stacks.dtype != np.uint8 or stacks.shape[1:] not in shapes:
            raise UsageError(
                f"`probabilities` takes a batch of uint8 frame stacks, each of shape {_STACK}, "
                f"but got {stacks.dtype} of shape {stacks.shape}."
            )
        if not len(stacks):
            return np.empty((0, NUM_ACTIONS))
        if not self.takes_cropped or not stacks.flags.writeable or min(stacks.strides) < 0:
            stacks = stacks.copy()  # A user's code may write to frames that other agents also read.
        return self._ask(stacks)

    def act(self, stacks: np.ndarray, memories: Sequence[Any] = ()) -> Decision:
        """The same, as an `Agent` gives it."""
        return Decision(self.probabilities(stacks))

    def _ask(self, stacks: np.ndarray) -> np.ndarray:
        """Refuses the agent by name if its answer is not probabilities from the frames alone."""
        agent, found = self._agent, []
        networks = [] if agent.network is None else [agent.network]
        with naming(self._name), threads_for(networks, len(stacks)):
            for part in [stacks] if agent.batched else stacks[:, None]:
                decision = decide(agent, part)
                if not decision.stated:
                    raise UsageError(
                        "It gives actions and states no probabilities. Return six probabilities "
                        "from a function (all on one action, if it is deterministic), or scores "
                        "from a module."
                    )
                if decision.has_memories():
                    raise UsageError(_NEEDS_MEMORY)
                found.append(decision.probabilities)
        probabilities = np.concatenate(found, dtype=np.float64)
        return probabilities / probabilities.sum(1, keepdims=True)


def as_candidates(agents: Agents) -> dict[Any, Candidate]:
    """Load each agent, and refuse by name any that cannot be estimated."""
    if isinstance(agents, list | tuple) and all(isinstance(a, str | os.PathLike) for a in agents):
        names = [*map(os.fspath, agents)]
        refuse_duplicates(names)
        agents = dict(zip(names, agents, strict=True))
    if not isinstance(agents, Mapping):
        raise UsageError(
            "agents must be a dict from names to agents, such as {'mine': 'runs/cql'}, or a list "
            f"of runs. Got {agents!r:.80}."
        )
    if not agents:
        raise UsageError("agents is empty. Give at least one, such as {'mine': 'runs/cql'}.")
    return {name: _candidate(name, agent) for name, agent in agents.items()}


def refuse_duplicates(runs: Sequence[str]) -> None:
    """Refuse a run that is listed twice, even if the two paths to it are spelled differently."""
    seen: dict[object, str] = {}
    for run in runs:
        path = Path(run).expanduser()
        if (key := path.resolve() if path.exists() else run) in seen:
            raise UsageError(f"{run} is given twice, first as {seen[key]}. Give each run once.")
        seen[key] = run


@contextmanager
def naming(name: object) -> Iterator[None]:
    """Say which agent an error in the block is about."""
    try:
        yield
    except PongError as error:
        if isinstance(error, OSError):
            raise
        raise type(error)(f"The agent {name!r} cannot be estimated. {error}") from None
    except Exception as error:
        error.add_note(f"This error was raised by the agent {name!r}.")
        raise


def _candidate(name: object, given: AnyPolicy | Candidate) -> Candidate:
    if isinstance(given, Candidate):
        return given
    with naming(name):
        agent = open_agent(given)
        if agent.observes:
            raise UsageError(_NEEDS_MEMORY)
    candidate, stacks = Candidate(name, agent), _trial_stacks()
    first, rng = candidate.probabilities(stacks), np.random.default_rng(0)
    # A user's code is asked often enough to show a rare random action, or a count of steps.
    for _ in range(1 if candidate.takes_cropped else 20):
        order = rng.permutation(len(stacks))
        if not np.allclose(first[order], candidate.probabilities(stacks[order]), atol=1e-3):
            with naming(name):
                raise UsageError(
                    "It gave other probabilities when it was shown the same frames again, so it "
                    "keeps state or draws its own action. Decide from the frames alone, and return "
                    "the probabilities that the action is drawn from."
                )
    return candidate


def _trial_stacks(count: int = 12) -> np.ndarray:
    """Stacks to try an agent on before any data is built.

    As in Pong, some show no ball, and one of those shows no opponent either.
    """
    stacks = np.full((count, *_STACK), COURT_COLOUR, np.uint8)
    places = np.random.default_rng(0).integers(20, 76, (count, 4))
    for index, (stack, (x, y, player, opponent)) in enumerate(zip(stacks, places, strict=True)):
        stack[:, player : player + 7, 84:86] = 92, 186, 92
        if index > 0:
            stack[:, opponent : opponent + 7, 10:12] = 213, 130, 74
        if index % 3 > 0:
            for step, frame in enumerate(stack):
                frame[y + step : y + step + 2, x + 2 * step] = 236
    return stacks


class Rallies(LoggedRallies):
    """`N` logged steps, in the order of play. A rally ends at each step that has a reward.

    Attributes:
        actions: int64 `[N]`.
        rewards: float32 `[N]`: 1 or -1 at a rally's last step, and otherwise 0.
        behaviour_probs: `[N]`, the probability that the data's player gave to its action.
        steps: int64 `[N]`, each step's index in its game.
        frames: `frames(rows, cropped)` gives uint8 `[*rows.shape, 96, 96, 3]`, or with `cropped`
            `[*rows.shape, 72, 96]`.
    """

    def taken(self, per_action: np.ndarray) -> np.ndarray:
        """`[N]`: the entries of `[N, A]` for the logged actions."""
        return per_action[np.arange(len(self)), self.actions]

    def probabilities(self, agents: Agents) -> dict[Any, np.ndarray]:
        """For each agent, its action probabilities at every logged step: float32 `[N, 6]`."""
        candidates = as_candidates(agents)
        found = {name: np.empty((len(self), NUM_ACTIONS), np.float32) for name in candidates}
        kinds = {candidate.takes_cropped for candidate in candidates.values()}
        with progress_bar("Asking the agents", len(self), "step") as bar:
            for game in np.split(np.arange(len(self)), np.flatnonzero(self.steps == 0)[1:]):
                frames = {cropped: RecordedFrames(self.frames(game, cropped)) for cropped in kinds}
                for name, candidate in candidates.items():
                    agent, shown = ObjectAgent(candidate), frames[candidate.takes_cropped]
                    for steps, _, decision in follow(agent, shown, batch_size=_BATCH):
                        found[name][game[steps]] = decision.probabilities
                bar.update(len(game))
        return found


def load_rallies(task: str, source: StrPath | None = None) -> Rallies:
    """The steps of a task's training games, for writing an off-policy estimator.

    A truncated game's unfinished rally is left out.

    Args:
        source: A dataset folder or a Hub id that holds the task's games; the bundled release if
            left out.
    """
    find_task(task)
    return Rallies.from_store(FrameStore(open_games(source, task=task, columns=[])))
