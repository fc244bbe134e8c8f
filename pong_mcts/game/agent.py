"""The `Agent`, and asking one for its decisions: at given stacks, or along a recorded game."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn

from pong_mcts.errors import UsageError
from pong_mcts.nets.modules import device_of
from pong_mcts.nets.world_model import WorldModel
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.runtime.torch_state import seeded, threads_for
from pong_mcts.search.mcts import SearchResult, SearchSettings, Tree
from pong_mcts.spec import COURT, FRAME_STACK, NUM_ACTIONS

_NODES_AT_ONCE = 8_000  # In the search trees of one batch of recorded steps.


class Decision(NamedTuple):
    """An agent's output for `B` games. The game loop samples the actions from it.

    Only `probabilities` is required. `scores` and `q_values` are shown on the game page.

    Attributes:
        probabilities: `[B, A]`, the probability of each action.
        memories: Any state for each game, which is passed back at that game's next step.
        search: The result of the agent's search, if it has one.
        scores: `[B, A]`, its network's outputs, such as logits.
        q_values: `[B, A]`, its estimate of each action's value; NaN where it has none.
        details: Other `[B, A]` arrays by name, such as a behaviour model's probabilities.
        tree: The whole search trees, from an agent with a world model.
        hidden_states: A function that gives the states of those trees' nodes, `[B, N, 64, 6, 6]`.
        stated: False if the agent chose its actions itself, so that their true probabilities are
            unknown and `probabilities` only marks them.
    """

    probabilities: np.ndarray
    memories: Sequence[Any] | None = None
    search: SearchResult | None = None
    scores: np.ndarray | None = None
    q_values: np.ndarray | None = None
    details: dict[str, np.ndarray] | None = None
    tree: Tree | None = None
    hidden_states: Callable[[], np.ndarray] | None = None
    stated: bool = True

    def has_memories(self) -> bool:
        """Whether the agent wants anything passed back at the next step."""
        return self.memories is not None and any(each is not None for each in self.memories)


class Critic(NamedTuple):
    """A run's Q-function, where that is not what it plays with. Only `follow` calls it.

    Attributes:
        note: Sentences that say how to read the estimates, or why there are none.
        estimate: From uint8 stacks `[B, 4, 96, 96, 3]` to `[B, A]` arrays by name. `q` becomes a
            decision's `q_values`, and the others its `details`.
    """

    note: str
    estimate: Callable[[np.ndarray], dict[str, np.ndarray]] = lambda stacks: {}


class _NoDefault:
    """Hides an inherited default, so that a torch module finds its own layer of that name."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError


class Agent:
    """A policy that plays many games at once. Any object with this `act` can serve as one.

    If it has `observe(actions, rewards)`, that is called after each step, with one entry for each
    game in the preceding call of `act`. If it has `reset()`, that is called before each block of
    games. The attributes and the `with_` methods are those of the package's own agents, as
    `load_agent` gives them. A subclass of yours may use their names for anything.

    Attributes:
        name: What messages and pages call it.
        sha256: The hash of the file that its weights came from.
        network: The torch module that it runs, if that is known.
        storable: Whether a model file of `network` gives this agent again.
        world_model, search_settings: What it searches in, and how.
        temperature: The temperature at which it samples from a network's scores.
        critic: What it learned about actions besides the policy that it plays.
        frame_stack: The number of frames that it reads, or `None` for one without a stack axis.
        takes_cropped: Whether `act` also reads cropped stacks `[B, 4, 72, 96]`.
        batched: Whether `act` takes more than one game.
        local: Whether it must play in this process, because it may keep state here.
        observes: Whether it depends on being told of each game's start or of its steps.
    """

    name: str = "The agent"
    sha256: str = ""
    network: nn.Module | None = None
    storable: bool = False
    world_model: WorldModel | None = None
    search_settings: SearchSettings | None = None
    temperature: float | None = None
    critic: Critic | None = None
    frame_stack: int | None = FRAME_STACK
    takes_cropped: bool = False
    batched: bool = True
    local: bool = False
    observes: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.observe is not Agent.observe:
            cls.observes = True
        for name in Agent.__annotations__ if issubclass(cls, nn.Module) else ():
            if next(base for base in cls.__mro__ if name in vars(base)) is Agent:
                setattr(cls, name, _NoDefault())

    def act(self, stacks: np.ndarray, memories: Sequence[Any]) -> Decision:
        """Return the action probabilities for `B` games.

        Args:
            stacks: uint8 `[B, 4, 96, 96, 3]`, oldest first; a game's first frame repeats.
            memories: What the last `Decision` held for each game; `None` at its first step.
        """
        raise NotImplementedError

    def observe(self, actions: np.ndarray, rewards: np.ndarray) -> None:
        """Hear the actions `[B]` that were taken after the last `act`, and their rewards."""

    def with_simulations(self, simulations: int) -> "Agent":
        """The same agent, searching with this many simulations."""
        if simulations:
            raise UsageError(
                f"{self.name} has no world model to search in. Leave out `simulations`."
            )
        return self

    def with_temperature(self, temperature: float) -> "Agent":
        """The same agent, sampling at this temperature."""
        raise UsageError(
            f"{self.name} does not sample from a network's scores. Leave out `temperature`."
        )


def tree_size(agent: Agent) -> int:
    """The nodes in each of its search trees, the root included."""
    return 1 + (agent.search_settings.simulations if agent.search_settings else 0)


def decide(agent: Agent, stacks: np.ndarray, memories: Sequence[Any] | None = None) -> Decision:
    """`agent.act`, with its answer checked and copied, since an agent may reuse its arrays.

    Without `memories`, each game is at its first step.
    """
    games = len(stacks)
    decision = agent.act(stacks, [None] * games if memories is None else memories)
    if not isinstance(decision, Decision):
        raise UsageError(f"An agent's `act` must return a `Decision`, got {decision!r:.80}.")
    if decision.memories is not None and len(decision.memories) != games:
        raise UsageError(f"The agent gave {len(decision.memories)} memories for {games} games.")
    probabilities = _per_action("probabilities", decision.probabilities, games)
    if not ((probabilities >= 0).all() and (abs(probabilities.sum(axis=1) - 1) < 1e-3).all()):
        raise UsageError("The agent's probabilities must be finite, not negative, and sum to 1.")
    search = None if decision.search is None else _checked_search(decision.search, probabilities)
    return decision._replace(probabilities=probabilities, search=search)


def _checked_search(search: SearchResult, probabilities: np.ndarray) -> SearchResult:
    counts = as_array(getattr(search, "visit_counts", None))
    if counts.shape != probabilities.shape:
        raise UsageError(
            "A `Decision`'s search must be the result of `mcts`, with a row for each game and "
            f"Pong's {NUM_ACTIONS} actions. Got visit counts of shape {list(counts.shape)}."
        )
    return SearchResult(
        actions=probabilities.argmax(1),
        visit_counts=counts.astype(np.int64),
        root_values=as_array(search.root_values).astype(np.float64),
        lines=[[*map(int, line)] for line in search.lines],
        prior=_optional("prior", getattr(search, "prior", None), len(counts)),
        action_values=_optional(
            "action_values", getattr(search, "action_values", None), len(counts)
        ),
    )


def _optional(name: str, values: Any, games: int) -> Any:
    return None if values is None else _per_action(name, values, games)


def _per_action(name: str, values: Any, games: int) -> np.ndarray:
    if (array := as_array(values)).shape != (games, NUM_ACTIONS):
        raise UsageError(
            f"The agent gave {name} of shape {array.shape}, expected {(games, NUM_ACTIONS)}."
        )
    return array.astype(np.float64)


def as_array(answer: Any) -> np.ndarray:
    """From a list, an array, or a tensor on any device. Anything but numbers becomes NaN."""
    try:
        array = np.asarray(answer.tolist() if hasattr(answer, "detach") else answer)
    except (TypeError, ValueError):
        array = np.asarray(None)
    return array if array.dtype.kind in "biuf" else np.asarray(np.nan)


@contextmanager
def playing(agent: Agent, games: int, seed: int) -> Iterator[None]:
    """Seed the global generators and choose torch's threads for `agent`, and then restore both.

    An agent whose network is not known is taken to run a small one, on the GPU if that is in use.
    """
    networks = [] if agent.network is None else [agent.network]
    in_use = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    with seeded(seed, device_of(*networks) if networks else in_use), threads_for(networks, games):
        yield


class RecordedGame(Protocol):
    """What `follow` reads of a game: `observation`, and `action` and `reward` if it has them."""

    @property
    def length(self) -> int: ...

    @property
    def columns(self) -> Collection[str]: ...

    def chunks(self, columns: Sequence[str], *, steps: np.ndarray) -> Iterator[dict[str, Any]]:
        """The rows at the ascending `steps`, some at a time."""


class RecordedFrames(NamedTuple):
    """A game's frames `[T, ...]`, whole or cropped, for an agent that needs nothing else of it."""

    frames: np.ndarray
    columns: Collection[str] = ("observation",)

    @property
    def length(self) -> int:
        return len(self.frames)

    def chunks(self, columns: Sequence[str], *, steps: np.ndarray) -> Iterator[dict[str, Any]]:
        yield {"observation": self.frames if len(steps) == self.length else self.frames[steps]}


class Followed(NamedTuple):
    """Some steps `[n]` of a recorded game, the stacks that an agent saw, and its decisions."""

    steps: np.ndarray
    stacks: np.ndarray
    decision: Decision


def follow(
    agent: Agent, game: RecordedGame, steps: np.ndarray | None = None, batch_size: int = 100
) -> Iterator[Followed]:
    """The agent's decisions when its history is the recorded game, and not its own choices.

    An agent without a memory is asked about `batch_size` steps at once, or fewer if its trees are
    large. Any other is shown every step from the first, and observes the recorded actions and
    rewards. With a `batch_size` of 1, every agent is.

    Args:
        steps: The steps to report on, sorted and distinct; by default, all.
    """
    steps = np.arange(game.length) if steps is None else steps
    crop = agent.takes_cropped and agent.critic is None  # That leaves a quarter of the bytes.
    if agent.batched and not agent.observes and batch_size > 1:
        size = max(1, min(batch_size, _NODES_AT_ONCE // tree_size(agent)))
        for batch, stacks in _stacks_at(game, steps, size, crop):
            decision = _ask(agent, stacks, None, batch[0])
            if decision.has_memories():  # Only an answer tells. Show it the game from its start.
                break
            steps = steps[len(batch) :]
            yield Followed(batch, stacks, decision)
    if not len(steps):
        return
    wanted, shown, memories = set(steps.tolist()), np.arange(steps[-1] + 1), None
    actions, rewards = np.zeros(len(shown), int), np.zeros(len(shown))
    for name, values in {"action": actions, "reward": rewards}.items():
        if agent.observes and name in game.columns:
            values[:] = np.concatenate([chunk[name] for chunk in game.chunks([name], steps=shown)])
    for step, stack in _stacks_at(game, shown, 1, crop):
        decision = _ask(agent, stack, memories, step[0])
        memories = memories if decision.memories is None else [decision.memories[0]]
        agent.observe(actions[step], rewards[step])
        if step[0] in wanted:
            yield Followed(step, stack, decision)


def _stacks_at(
    game: RecordedGame, steps: np.ndarray, size: int, crop: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of `size` of `steps`, each with its stacks. No other frames are decoded."""
    needed, places = np.unique(stack_rows(steps, steps).ravel(), return_inverse=True)
    chunks = (chunk["observation"] for chunk in game.chunks(["observation"], steps=needed))
    if crop:
        chunks = (frames[COURT].copy() if frames.ndim == 4 else frames for frames in chunks)
    held, dropped = np.empty(0), 0  # The needed frames, but for the first `dropped`.
    for first in range(0, len(steps), size):
        rows = places.reshape(-1, FRAME_STACK)[first : first + size]
        held, dropped = held[rows.min() - dropped :], rows.min()
        while len(held) <= rows.max() - dropped:
            held = np.concatenate([held, next(chunks)]) if len(held) else next(chunks)
        yield steps[first : first + size], held[rows - dropped]


def _ask(agent: Agent, stacks: np.ndarray, memories: Sequence[Any] | None, seed: int) -> Decision:
    """Its decision, with its critic's estimates and everything that the game page shows."""
    with playing(agent, games := len(stacks), int(seed)):
        decision = decide(agent, stacks.copy(), memories)  # A user's code may write to them.
        estimates = agent.critic.estimate(stacks) if agent.critic else {}
    details = (decision.details or {}) | estimates
    return decision._replace(
        scores=_optional("scores", decision.scores, games),
        q_values=_optional("q_values", details.pop("q", decision.q_values), games),
        details={name: _per_action(name, values, games) for name, values in details.items()},
    )
