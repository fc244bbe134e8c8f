"""`RecordData`: consecutive steps as a conversation, in AgentCPM's form."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pong_mcts.batching import collate
from pong_mcts.batching.batch import Batch, check_batch_bytes, step_bytes
from pong_mcts.dataset.schema import check_one_game, to_numbers
from pong_mcts.errors import DataError, UsageError
from pong_mcts.ops.png import encode_png
from pong_mcts.spec import ACTION_NAMES

_DATA_URL = "data:image/png;base64,"
# Each dict of a record, and the column that it fills.
_DICTS = {
    "scores": ("score", np.float32),
    "advantages": ("advantage", np.float32),
    "created_at_step": ("created_at_step", np.int32),
    "logprobs": ("behaviour_logprob", np.float32),
}
# What an assistant message carries beside its action, so that a batch can be made again.
_EXTRAS = ("episode_id", "reward", "terminated", "truncated")


@dataclass
class RecordData:
    """Play as a conversation: each user message is a frame, and each reply is an action's name.

    The four dicts are keyed by the index of an assistant message. A message that is in none of
    them is only context, like a window's burn-in.

    Attributes:
        reward: The summed reward.
        step: The index of the first step in its game.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    scores: dict[int, float]
    advantages: dict[int, float]
    created_at_step: dict[int, int]
    reward: float | None
    step: int | None
    logprobs: dict[int, float]
    record_id: str | None = None

    def __post_init__(self) -> None:
        # JSON and MongoDB turn keys into text.
        for name in _DICTS:
            try:
                setattr(self, name, {int(k): v for k, v in (getattr(self, name) or {}).items()})
            except (AttributeError, TypeError, ValueError):
                raise DataError(f"A record's {name} must be a dict keyed by index.") from None
        self.check_values()

    def check_values(self) -> None:
        """Refuse a null, NaN or infinity. Only `reward` and `step` may be `None`, for unknown."""
        for name in _DICTS:
            for value in getattr(self, name).values():
                if not (isinstance(value, int | float) and math.isfinite(value)):
                    to_numbers(name, value)
        for name in ("reward", "step"):
            if (value := getattr(self, name)) is not None:
                to_numbers(name, value)
        for message in self.messages if isinstance(self.messages, list) else ():
            for name in _EXTRAS if isinstance(message, Mapping) else ():
                if name in message:
                    to_numbers(name, message[name])

    @classmethod
    def from_window(cls, rows: collate.Rows, **options: Any) -> "RecordData":
        """Make a record from one sequence of rows. `options` are those of `collate_sequences`."""
        return cls.from_batch(collate.collate_sequences([rows], **options))[0]

    @classmethod
    def from_batch(cls, batch: Batch) -> list["RecordData"]:
        """Make a record of each window, with each step's newest frame and no search results."""
        batch, records = batch.to("cpu"), []
        labels, scores = batch.labels, iter(batch.labels.scores)
        for b, length in enumerate(batch.lengths.tolist()):
            labelled = labels.assistant_mask[b].nonzero().flatten().tolist()
            sources = {
                "advantages": labels.advantage_mask if labels.advantages else None,
                "created_at_step": labels.create_step_mask,
                "logprobs": labels.per_token_logprobs,
            }
            dicts: dict[str, Any] = {
                name: {} if values is None else {2 * t + 1: values[b, t].item() for t in labelled}
                for name, values in sources.items()
            }
            record = cls(
                messages=[message for t in range(length) for message in _exchange(batch, b, t)],
                tools=[],
                scores={2 * t + 1: next(scores) for t in labelled} if labels.scores else {},
                reward=labels.rewards[b] if labels.rewards else None,
                step=labels.steps[b] if labels.steps else None,
                **dicts,
            )
            records.append(record)
        return records

    def to_json(self) -> str:
        self.check_values()
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "RecordData":
        try:
            return cls(**json.loads(text))
        except DataError:
            raise
        except (TypeError, ValueError) as error:
            raise DataError(f"This is not a record's JSON: {error}") from None


def collate_records(records: Sequence[RecordData | Mapping[str, Any]]) -> Batch:
    """Pad records, or dicts of their fields, to the longest. The labels are the records' own."""
    collate.check_not_empty(records := list(records))
    read, totals = [], []
    for index, item in enumerate(records):
        try:
            record = item if isinstance(item, RecordData) else RecordData(**item)
            steps = sum(message["role"] == "assistant" for message in record.messages)
            check_batch_bytes(len(records) * steps * step_bytes(1), "Use fewer or shorter records.")
            read.append(_columns(record))
        except UsageError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            reason = error if isinstance(error, DataError) else repr(error)
            raise DataError(f"Record {index} is malformed: {reason}") from None
        check_one_game(read[-1], f"Record {index}")
        collate.add_points(read[-1])
        totals.append(record.reward)
    batch = collate.pad_and_assemble(read)
    batch.labels.rewards = [] if None in totals else [float(total or 0) for total in totals]
    return batch


def frame_message(frame: np.ndarray) -> dict[str, Any]:
    url = _DATA_URL + base64.b64encode(encode_png(frame)).decode()
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def png_of(message: dict[str, Any]) -> bytes:
    """The frame in a user message; empty unless it holds exactly one PNG data URL."""
    parts = message["content"] if isinstance(message["content"], list) else []
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    if len(urls) != 1 or not urls[0].startswith(_DATA_URL):
        return b""
    return base64.b64decode(urls[0].removeprefix(_DATA_URL))


def _exchange(batch: Batch, b: int, t: int) -> list[dict[str, Any]]:
    reply: dict[str, Any] = {"role": "assistant", "content": ACTION_NAMES[batch.actions[b, t]]}
    known = batch.episode_ids, batch.rewards, batch.terminated, batch.truncated
    for name, values in zip(_EXTRAS, known, strict=True):
        if values is not None:
            reply[name] = (values[b] if values.ndim == 1 else values[b, t]).item()
    return [frame_message(batch.observations[b, t, -1].numpy()), reply]


def _columns(record: RecordData) -> dict[str, np.ndarray]:
    record.check_values()  # It may have been changed since it was made.
    replies = [i for i, message in enumerate(record.messages) if message["role"] == "assistant"]
    columns = collate.read_rows([_row(record.messages, i) for i in replies])
    labelled = {key for name in _DICTS for key in getattr(record, name)}
    if strays := labelled - set(replies):
        raise DataError(f"the keys {sorted(strays)} are not indices of assistant messages.")
    for name, (column, dtype) in _DICTS.items():
        if values := getattr(record, name):
            if missing := labelled - values.keys():
                raise DataError(f"{name} has no entry for the messages {sorted(missing)}.")
            # An action is one token, so a list of per-token values has one item.
            columns[column] = np.array(
                [np.asarray(values.get(i, 0)).item() for i in replies], dtype
            )
    columns["labelled"] = np.array([i in labelled or not labelled for i in replies])
    if record.step is not None:
        columns["step"] = record.step + np.arange(len(replies))
    return columns


def _row(messages: list[dict[str, Any]], index: int) -> dict[str, Any]:
    reply = messages[index]
    if not (index and (png := png_of(messages[index - 1]))):
        raise DataError(f"message {index} does not follow one that holds a PNG data URL.")
    if reply["content"] not in ACTION_NAMES:
        raise DataError(f"message {index} says {reply['content']!r}, not one of {ACTION_NAMES}.")
    return {
        "observation": png,
        "action": ACTION_NAMES.index(reply["content"]),
        **{name: reply[name] for name in _EXTRAS if name in reply},
    }
