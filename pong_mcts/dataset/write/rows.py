"""From a game log to rows: replay for the frames, the expert's encoder for hidden states."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from datasets import Features, Image

from pong_mcts.dataset.schema import to_numpy
from pong_mcts.errors import CheckpointError
from pong_mcts.game.log import GameLog
from pong_mcts.game.replay import replay
from pong_mcts.nets.checkpoint import load_model
from pong_mcts.nets.frames import court
from pong_mcts.nets.world_model import WorldModel, to_hidden_states
from pong_mcts.ops.png import encode_pngs
from pong_mcts.runtime.files import sha256_file
from pong_mcts.spec import FRAME_STACK, NUM_ACTIONS

# The Hub's viewer reads whole row groups, and wants them about this small.
CHUNK_ROWS = 100


def load_encoder(weights: Path, logs: Sequence[GameLog]) -> WorldModel:
    """The network in `weights`, which must be the one that played `logs`."""
    model, digest = load_model(weights), sha256_file(weights)
    if not isinstance(model, WorldModel) or any(log.agent != digest for log in logs):
        raise CheckpointError(
            f"{weights} is not the expert that played these games, so it cannot give their "
            f"hidden states. Give the weights whose SHA-256 is {logs[0].agent}."
        )
    return model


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
        as_image = isinstance(features["observation"], Image)
        columns = self._columns | {"observation": self._images if as_image else _nest(self.frames)}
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


def game_chunks(
    log: GameLog, encoder: WorldModel | None, long_work: bool = False
) -> Iterator[Chunk]:
    """Replay a game. Without an encoder the rows have no hidden states."""
    logged, steps = _logged_columns(log), replay(log, long_work=long_work)
    history = hidden_states = None
    for first in range(0, len(log), CHUNK_ROWS):
        seen, outcomes = zip(*islice(steps, CHUNK_ROWS), strict=True)
        frames = np.stack(seen)
        columns = {name: column.slice(first, len(frames)) for name, column in logged.items()}
        columns |= zip(outcomes[0]._fields, map(pa.array, zip(*outcomes, strict=True)), strict=True)
        if encoder is not None:
            courts = court(frames)
            before = courts[:1].repeat(FRAME_STACK - 1, 1, 1) if history is None else history
            courts = torch.cat([before, courts])
            history = courts[1 - FRAME_STACK :]
            with torch.inference_mode():
                cells = encoder.encoder(courts.unfold(0, FRAME_STACK, 1).permute(0, 3, 1, 2))
            hidden_states = to_hidden_states(cells).numpy()
        yield Chunk(frames, hidden_states, columns)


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


def _logged_columns(log: GameLog) -> dict[str, pa.Array]:
    columns = {
        "action": pa.array(log.actions),
        "episode_id": pa.array(np.full(len(log), log.plan.episode_id)),
        "step": pa.array(np.arange(len(log))),
        "behaviour_logprob": pa.array(log.behaviour_logprobs),
    }
    if search := log.search:
        counts = search.visit_counts.astype(np.int32).ravel()
        ends = np.concatenate([[0], search.path_lengths.cumsum()]).astype(np.int32)
        columns |= {
            "visit_counts": pa.FixedSizeListArray.from_arrays(counts, NUM_ACTIONS),
            "root_value": pa.array(search.root_values.astype(np.float32)),
            "search_path": pa.ListArray.from_arrays(ends, search.path_actions.astype(np.int8)),
        }
    return columns


def _nest(array: np.ndarray) -> pa.Array:
    """`[rows, ...]` as the nested lists that `Array3D` stores, without leaving NumPy."""
    nested = pa.array(array.ravel())
    for size in reversed(array.shape[1:]):
        offsets = np.arange(0, len(nested) + 1, size, dtype=np.int32)
        nested = pa.ListArray.from_arrays(offsets, nested)
    return nested
