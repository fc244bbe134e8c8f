"""An actor's fragment as a `RecordData`, and back.

Every frame is a user message, and each action is the reply to its frame. So the three earlier
frames, a game's final frame and the frame to bootstrap from have no reply.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pong_mcts.errors import DataError
from pong_mcts.nets.checkpoint import Weights
from pong_mcts.nets.frames import court
from pong_mcts.nets.policy import PolicyConfig
from pong_mcts.ops.png import decode_png
from pong_mcts.records.record import RecordData, frame_message, png_of
from pong_mcts.spec import ACTION_NAMES, FRAME_STACK
from pong_mcts.train.impala.actor import Actor, Fragment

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
