"""IMPALA's actor, and the fragments of play that it returns: as arrays, and as records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pong_mcts.errors import DataError
from pong_mcts.game.emulator import Pong
from pong_mcts.game.protocols import Start
from pong_mcts.nets.checkpoint import Weights, load_weights
from pong_mcts.nets.frames import court
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.ops.png import decode_png
from pong_mcts.records.record import RecordData, frame_message, png_of
from pong_mcts.spec import (
    ACTION_NAMES,
    COURT,
    COURT_SHAPE,
    FRAME_STACK,
    MAX_NOOPS,
    MAX_SEED,
    MAX_STEPS,
)
from pong_mcts.train.impala.learner import Rollouts

MAX_PARALLEL_GAMES = 1024
_STREAM = 3  # Apart from the streams that `collect` and `eval` draw their games from.
_STACK_OFFSETS = np.arange(1 - FRAME_STACK, 1)


@dataclass
class Fragment:
    """`T` consecutive steps, which may span games. Each frame is kept once, not once per stack.

    A game's final observation takes a step of its own, with no action and no reward.

    Attributes:
        courts: uint8 `[T + 4, 72, 96]`: three earlier frames, then one for each observation.
        timesteps: `[T + 1]`, each observation's step in its game.
        over: bool `[T]`, true where the observation is a game's final one.
        state: The recurrent core's state before the first step.
        returns: The returns of the games that ended.
        version: The number of updates behind the weights that played.
        frames: The whole frames behind `courts`, if they were asked for.
    """

    courts: np.ndarray
    timesteps: np.ndarray
    actions: np.ndarray
    logprobs: np.ndarray
    rewards: np.ndarray
    over: np.ndarray
    state: dict[str, np.ndarray] | None
    returns: list[float]
    version: int = 0
    frames: np.ndarray | None = None


class _GameStream:
    """One game after another, from its own random stream."""

    def __init__(
        self, seed: Sequence[int], protocol: str, max_steps: int, keep_frames: bool
    ) -> None:
        self._rng = np.random.default_rng([_STREAM, *seed])
        start = Start(int(self._rng.integers(MAX_SEED)), self._noops(), protocol)
        self.game, self._score = Pong(start, max_steps=max_steps), 0.0
        self._frames: list[np.ndarray] | None = [] if keep_frames else None
        self._courts: list[np.ndarray] = []
        self._timesteps = [0]
        for _ in range(FRAME_STACK):
            self._observe()
        self._steps: list[tuple[int, float, float, bool]] = []
        self._returns: list[float] = []

    def _noops(self) -> int:
        return int(self._rng.integers(MAX_NOOPS)) + 1

    def _observe(self) -> None:
        frame = self.game.observation()
        self._courts.append(frame[COURT].copy())
        if self._frames is not None:
            self._frames.append(frame)

    def stack(self) -> list[np.ndarray]:
        return [self._courts[offset - 1] for offset in np.maximum(_STACK_OFFSETS, -self.game.steps)]

    def advance(self, logprobs: np.ndarray) -> None:
        if self.game.over:
            self._returns.append(self._score)
            self._steps.append((0, 0.0, 0.0, True))
            self.game.restart(self._noops())
            self._score = 0.0
        else:
            action = int((logprobs + self._rng.gumbel(size=len(logprobs))).argmax())
            reward = self.game.step(action).reward
            self._score += reward
            self._steps.append((action, logprobs[action], reward, False))
        self._observe()
        self._timesteps.append(self.game.steps)

    def take_fragment(self, state: dict[str, np.ndarray] | None, version: int) -> Fragment:
        actions, logprobs, rewards, over = zip(*self._steps, strict=True)
        fragment = Fragment(
            np.stack(self._courts),
            np.array(self._timesteps),
            np.array(actions),
            np.array(logprobs, np.float32),
            np.array(rewards, np.float32),
            np.array(over),
            state,
            self._returns,
            version,
            None if self._frames is None else np.stack(self._frames),
        )
        self._frames = self._frames and self._frames[-FRAME_STACK:]
        self._courts, self._timesteps = self._courts[-FRAME_STACK:], self._timesteps[-1:]
        self._steps, self._returns = [], []
        return fragment


class Actor:
    """Plays several games side by side. Each call returns a `Fragment` of each.

    Args:
        seeds: One for each game that it plays side by side.
        steps: The length of a fragment.
    """

    def __init__(
        self,
        config: PolicyConfig,
        seeds: Sequence[Sequence[int]],
        steps: int,
        protocol: str,
        max_steps: int = MAX_STEPS,
        keep_frames: bool = False,
    ) -> None:
        self._policy, self._steps = Policy(config).eval(), steps
        self._streams = [_GameStream(seed, protocol, max_steps, keep_frames) for seed in seeds]
        self._state: Any = None

    @torch.inference_mode()
    def __call__(self, weights: Weights, version: int = 0) -> list[Fragment]:
        load_weights(self._policy, weights)
        first_states = self._state or [None] * len(self._streams)
        for _ in range(self._steps):
            courts = torch.from_numpy(np.array([[stream.stack() for stream in self._streams]]))
            resets = torch.tensor([[stream.game.steps == 0 for stream in self._streams]])
            features, self._state = self._policy.features(courts, self._state, resets=resets)
            logprobs = self._policy.head(features[0]).log_softmax(1).numpy()
            for stream, row in zip(self._streams, logprobs, strict=True):
                stream.advance(row)
        return [
            stream.take_fragment(state and {k: part.numpy() for k, part in state.items()}, version)
            for stream, state in zip(self._streams, first_states, strict=True)
        ]


def rollouts_of(fragments: Sequence[Fragment], device: torch.device) -> Rollouts:
    """Fragments side by side on `device`. Each point ends an episode."""

    def joined(name: str) -> torch.Tensor:
        return torch.from_numpy(np.stack([getattr(s, name) for s in fragments], 1)).to(device)

    timesteps, rewards = joined("timesteps"), joined("rewards")
    # In NumPy, which moves whole frames where torch would index pixel by pixel.
    stacks = np.empty((*timesteps.shape, FRAME_STACK, *COURT_SHAPE), np.uint8)
    newest = np.arange(len(timesteps))[:, None] + FRAME_STACK - 1
    for column, fragment in enumerate(fragments):
        stacks[:, column] = fragment.courts[
            newest + np.maximum(_STACK_OFFSETS, -fragment.timesteps[:, None])
        ]
    states: list[Any] = [
        None if s.state is None else {k: torch.from_numpy(v).to(device) for k, v in s.state.items()}
        for s in fragments
    ]
    return Rollouts(
        observations=torch.from_numpy(stacks).to(device),
        actions=joined("actions"),
        behaviour_logprobs=joined("logprobs"),
        rewards=rewards,
        terminated=rewards != 0,
        mask=~joined("over"),  # So a game that was cut off bootstraps from its final observation.
        state=states,
        resets=timesteps == 0,
    )


_EARLIER = FRAME_STACK - 1


class RecordingActor:
    """An `Actor` that answers in records."""

    def __init__(
        self, config: PolicyConfig, seeds: Sequence[Sequence[int]], **options: Any
    ) -> None:
        self._actor = Actor(config, seeds, **options, keep_frames=True)

    def __call__(self, weights: Weights, version: int) -> list[RecordData]:
        return [record_of(fragment) for fragment in self._actor(weights, version)]


def record_of(fragment: Fragment) -> RecordData:
    assert fragment.frames is not None
    messages = [frame_message(frame) for frame in fragment.frames[:_EARLIER]]
    if fragment.state is not None:
        messages[0]["state"] = {name: part.tolist() for name, part in fragment.state.items()}
    logprobs, returns = {}, iter(fragment.returns)
    for t, timestep in enumerate(fragment.timesteps.tolist()):
        messages.append(frame_message(fragment.frames[_EARLIER + t]) | {"step": timestep})
        if t == len(fragment.actions):
            break
        if fragment.over[t]:
            messages[-1]["return"] = next(returns)
        else:
            logprobs[len(messages)] = float(fragment.logprobs[t])
            action, reward = ACTION_NAMES[fragment.actions[t]], float(fragment.rewards[t])
            messages.append({"role": "assistant", "content": action, "reward": reward})
    return RecordData(
        messages=messages,
        tools=[],
        scores={},
        advantages={},
        created_at_step=dict.fromkeys(logprobs, fragment.version),
        reward=float(fragment.rewards.sum()),
        step=int(fragment.timesteps[0]),
        logprobs=logprobs,
    )


def fragment_of(record: RecordData, steps: int) -> Fragment:
    """Undo `record_of`, for a fragment of `steps`."""
    messages = record.messages
    try:
        shown = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(shown) != steps + FRAME_STACK:
            raise DataError(f"it has {len(shown)} frames, expected {steps + FRAME_STACK}")
        rows = [
            (0, 0.0, 0.0, True)
            if "return" in messages[index]
            else (
                ACTION_NAMES.index(messages[index + 1]["content"]),
                record.logprobs[index + 1],
                messages[index + 1]["reward"],
                False,
            )
            for index in shown[_EARLIER:-1]
        ]
        actions, logprobs, rewards, over = zip(*rows, strict=True)
        frames = np.stack([decode_png(png_of(messages[index])) for index in shown])
        state = messages[0].get("state")
        return Fragment(
            courts=court(frames).numpy().copy(),
            timesteps=np.array([messages[index]["step"] for index in shown[_EARLIER:]]),
            actions=np.array(actions),
            logprobs=np.array(logprobs, np.float32),
            rewards=np.array(rewards, np.float32),
            over=np.array(over),
            state=state and {name: np.array(part, np.float32) for name, part in state.items()},
            returns=[message["return"] for message in messages if "return" in message],
            version=max(record.created_at_step.values(), default=0),
        )
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        reason = error if isinstance(error, DataError) else repr(error)
        raise DataError(
            f"A record in the store is not from this run's actors: {reason}. "
            "Give each run a database of its own."
        ) from None
