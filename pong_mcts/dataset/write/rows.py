"""From a game log to rows: replay for the frames, the expert's encoder for hidden states."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from datasets import Features, Image

from pong_mcts.dataset.schema import to_numpy
from pong_mcts.game.log import GameLog
from pong_mcts.game.objects import read_ram
from pong_mcts.game.replay import replay_in_chunks
from pong_mcts.ops.png import encode_pngs

if TYPE_CHECKING:
    from pong_mcts.dataset.write.encoder import Encoder

# The Hub's viewer reads whole row groups, and wants them about this small.
CHUNK_ROWS = 100


class Chunk:
    """Up to 100 consecutive rows of a game, with every column that can be made."""

    def __init__(
        self, frames: np.ndarray, hidden_states: np.ndarray | None, columns: dict[str, pa.Array]
    ) -> None:
        self.frames, self.hidden_states, self._columns = frames, hidden_states, columns
        if hidden_states is not None:
            self._columns = columns | {"hidden_state": _nest(hidden_states)}

    @cached_property
    def _images(self) -> pa.Array:
        pngs = pa.array(encode_pngs(self.frames), pa.binary())
        return pa.StructArray.from_arrays(
            [pngs, pa.nulls(len(pngs), pa.string())], ["bytes", "path"]
        )

    def table(self, features: Features) -> pa.Table:
        """The columns of one config."""
        columns = dict(self._columns)
        if kind := features.get("observation"):
            columns["observation"] = self._images if isinstance(kind, Image) else _nest(self.frames)
        schema = features.arrow_schema
        arrays = [
            field.type.wrap_array(columns[field.name])
            if isinstance(field.type, pa.ExtensionType)
            else columns[field.name].cast(field.type)
            for field in schema
        ]
        return pa.Table.from_arrays(arrays, schema=schema)

    def rows(self, features: Features) -> Iterator[dict[str, Any]]:
        """The same as dicts. Arrays stay in NumPy: nested lists are far slower."""
        table = self.table(features)
        columns = [
            to_numpy(column) if isinstance(column.type, pa.ExtensionType) else column.to_pylist()
            for column in table.columns
        ]
        return (dict(zip(features, row, strict=True)) for row in zip(*columns, strict=True))


def load_encoder(weights: Path, logs: Sequence[GameLog]) -> "Encoder":
    """Imported late, so that work without hidden states does not wait for torch, or hold it."""
    from pong_mcts.dataset.write.encoder import Encoder

    return Encoder(weights, logs)


def game_chunks(
    log: GameLog, encoder: "Encoder | None", wanted: Collection[str] = ("hidden_state",)
) -> Iterator[Chunk]:
    """Replay a game. The RAM's columns and the encoder's are made only if they are `wanted`."""
    logged = logged_columns(log)
    encode = encoder.new_game(log, wanted) if encoder else None
    for number, (frames, ram, outcomes) in enumerate(replay_in_chunks(log, CHUNK_ROWS)):
        first = number * CHUNK_ROWS
        columns = {name: column.slice(first, len(frames)) for name, column in logged.items()}
        columns |= zip(outcomes[0]._fields, map(pa.array, zip(*outcomes, strict=True)), strict=True)
        arrays = encode(frames) if encode else {}
        arrays |= read_ram(ram) | {"ram": ram} if "ram" in wanted else {}
        hidden_states = arrays.pop("hidden_state", None)
        yield Chunk(frames, hidden_states, columns | {k: _column(v) for k, v in arrays.items()})


def episodes_table(logs: Sequence[GameLog], features: Features) -> pa.Table:
    """The rows of the `episodes` config."""
    rows = [
        vars(log.plan)
        | vars(log.plan.start)
        | {"length": len(log), "return": log.score, "checksum": log.checksum}
        | {"final_frame": {"bytes": log.final_frame, "path": None}}
        for log in logs
    ]
    return pa.Table.from_pylist(rows, features.arrow_schema)


def logged_columns(log: GameLog) -> dict[str, pa.Array]:
    """The columns that need no replay."""
    columns = {
        "action": pa.array(log.actions),
        "episode_id": pa.array(np.full(len(log), log.plan.episode_id)),
        "step": pa.array(np.arange(len(log))),
        "behaviour_logprob": pa.array(log.behaviour_logprobs),
    }
    if log.created_at_steps is not None:
        columns["created_at_step"] = pa.array(log.created_at_steps)
    if search := log.search:
        ends = np.concatenate([[0], search.path_lengths.cumsum()]).astype(np.int32)
        columns |= {
            "visit_counts": _column(search.visit_counts.astype(np.int32)),
            "root_value": pa.array(search.root_values.astype(np.float32)),
            "search_path": pa.ListArray.from_arrays(ends, search.path_actions.astype(np.int8)),
        }
    return columns


def _column(array: np.ndarray) -> pa.Array:
    """From `[rows]`, or from `[rows, n]`."""
    flat = pa.array(array.ravel())
    return flat if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, array.shape[1])


def _nest(array: np.ndarray) -> pa.Array:
    """`[rows, ...]` as the nested lists that `Array3D` stores, without leaving NumPy."""
    nested = pa.array(array.ravel())
    for size in reversed(array.shape[1:]):
        offsets = np.arange(0, len(nested) + 1, size, dtype=np.int32)
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested
