"""IMPALA's actor, and the fragments of play that it returns: as arrays, and as records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pong_mcts.errors import DataError
from pong_mcts.game.emulator import Pong
from pong_mcts.game.protocols import Start
from pong_mcts.nets.checkpoint import Weights, load_weights
from pong_mcts.nets.frames import court
from pong_mcts.nets.policy import Policy, PolicyConfig
from pong_mcts.ops.png import decode_png
from pong_mcts.ops.stacks import stack_rows
from pong_mcts.records.record import RecordData, frame_message, png_of
from pong_mcts.spec import ACTION_NAMES, COURT_SHAPE, FRAME_STACK, MAX_NOOPS, MAX_SEED, MAX_STEPS
from pong_mcts.train.actor import EARLIER, Actor, Seeds
from pong_mcts.train.impala.learner import Rollouts

_STREAM = 3  # Apart from the streams that `collect` and `eval` draw their games from.


@dataclass
class Fragment:
    """One row of `Segments`, with what the learner needs to know of the policy that played it.

    A game's final observation takes a step of its own, with no action and no reward.

    Attributes:
        state: The recurrent core's state before the first step.
        returns: The returns of the games that ended.
        version: The number of updates behind the weights that played.
    """

    courts: np.ndarray
    timesteps: np.ndarray
    actions: np.ndarray
    logprobs: np.ndarray
    rewards: np.ndarray
    state: dict[str, np.ndarray] | None
    returns: list[float]
    version: int

    @property
    def over(self) -> np.ndarray:
        """bool `[T]`, true where the observation is a game's final one."""
        return self.timesteps[1:] == 0


class _GameStream:
    """One game after another, from its own random stream."""

    def __init__(self, seed: Sequence[int], protocol: str, max_steps: int) -> None:
        self._rng = np.random.default_rng([_STREAM, *seed])
        start = Start(int(self._rng.integers(MAX_SEED)), self._noops(), protocol)
        self.game, self._score = Pong(start, max_steps=max_steps), 0.0
        self.frame = self.game.observation()
        self.returns: list[float] = []

    def _noops(self) -> int:
        return int(self._rng.integers(MAX_NOOPS)) + 1

    def advance(self, logprobs: np.ndarray) -> tuple[int, float, float]:
        """Sample an action and take it, or begin the next game if this one is over."""
        if self.game.over:
            self.returns.append(self._score)
            self.game.restart(self._noops())
            self._score, outcome = 0.0, (0, 1.0, 0.0)
        else:
            action = int((logprobs + self._rng.gumbel(size=len(logprobs))).argmax())
            self._score += (reward := self.game.step(action).reward)
            outcome = action, np.exp(float(logprobs[action])), reward
        self.frame = self.game.observation()
        return outcome


class PolicyActor(Actor):
    """Samples from a policy with the weights that it is handed. A call returns a fragment a game.

    Args:
        seeds: One for each game that it plays side by side.
        steps: The length of a fragment.
        as_records: Return each fragment as a `RecordData`, for a queue.
    """

    def __init__(
        self,
        config: PolicyConfig,
        seeds: Seeds,
        steps: int,
        protocol: str,
        max_steps: int = MAX_STEPS,
        as_records: bool = False,
    ) -> None:
        self._policy, self._steps, self._as_records = Policy(config).eval(), steps, as_records
        self._streams = [_GameStream(seed, protocol, max_steps) for seed in seeds]
        self._state: Any = None
        super().__init__([stream.frame] * FRAME_STACK for stream in self._streams)

    def observe(self) -> list[tuple[np.ndarray, int]]:
        return [(stream.frame, stream.game.steps) for stream in self._streams]

    def step(self, stacks: Tensor) -> list[tuple[int, float, float]]:
        resets = torch.tensor([[stream.game.steps == 0 for stream in self._streams]])
        features, self._state = self._policy.features(stacks[None], self._state, resets=resets)
        logprobs = self._policy.head(features[0]).log_softmax(1).numpy()
        return [stream.advance(row) for stream, row in zip(self._streams, logprobs, strict=True)]

    def __call__(self, weights: Weights, version: int = 0) -> list[Any]:
        load_weights(self._policy, weights)
        states = self._state or [None] * len(self._streams)
        played, fragments = self.play(self._steps), []
        for row, (stream, state) in enumerate(zip(self._streams, states, strict=True)):
            fragment = Fragment(
                courts=played.courts[row],
                timesteps=played.timesteps[row],
                actions=played.actions[row],
                logprobs=np.log(played.behaviour_probs[row]).astype(np.float32),
                rewards=played.rewards[row],
                state=state and {name: part.numpy() for name, part in state.items()},
                returns=stream.returns,
                version=version,
            )
            fragments.append(fragment)
            stream.returns = []
        return [*map(record_of, fragments, self.frames)] if self._as_records else fragments


def rollouts_of(fragments: Sequence[Fragment], device: torch.device) -> Rollouts:
    """Fragments side by side on `device`. Each point ends an episode."""

    def joined(name: str) -> torch.Tensor:
        return torch.from_numpy(np.stack([getattr(s, name) for s in fragments], 1)).to(device)

    timesteps, rewards = joined("timesteps"), joined("rewards")
    # In NumPy, which moves whole frames where torch would index pixel by pixel.
    stacks = np.empty((*timesteps.shape, FRAME_STACK, *COURT_SHAPE), np.uint8)
    newest = np.arange(len(timesteps)) + EARLIER
    for column, fragment in enumerate(fragments):
        stacks[:, column] = fragment.courts[stack_rows(newest, fragment.timesteps)]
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


def record_of(fragment: Fragment, frames: Sequence[np.ndarray]) -> RecordData:
    """Every frame is a user message, and each action is the reply to its frame.

    So the three earlier frames, a game's final frame and the frame to bootstrap from have no reply.

    Args:
        frames: The whole frames behind the fragment's `courts`.
    """
    messages = [frame_message(frame) for frame in frames[:EARLIER]]
    if fragment.state is not None:
        messages[0]["state"] = {name: part.tolist() for name, part in fragment.state.items()}
    logprobs, returns = {}, iter(fragment.returns)
    for t, timestep in enumerate(fragment.timesteps.tolist()):
        messages.append(frame_message(frames[EARLIER + t]) | {"step": timestep})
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
            (0, 0.0, 0.0)
            if "return" in messages[index]
            else (
                ACTION_NAMES.index(messages[index + 1]["content"]),
                record.logprobs[index + 1],
                messages[index + 1]["reward"],
            )
            for index in shown[EARLIER:-1]
        ]
        actions, logprobs, rewards = zip(*rows, strict=True)
        frames = np.stack([decode_png(png_of(messages[index])) for index in shown])
        state = messages[0].get("state")
        return Fragment(
            courts=court(frames).numpy().copy(),
            timesteps=np.array([messages[index]["step"] for index in shown[EARLIER:]]),
            actions=np.array(actions),
            logprobs=np.array(logprobs, np.float32),
            rewards=np.array(rewards, np.float32),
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
