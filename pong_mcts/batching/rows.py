"""Reading rows in any of the forms that `datasets` hands out."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from pong_mcts.batching.batch import COLUMNS
from pong_mcts.errors import DataError
from pong_mcts.ops.png import decode_png, image_to_frame
from pong_mcts.spec import FRAME_SHAPE, NUM_ACTIONS, SEARCH_PATH_STEPS

# A list of rows, a slice of a dataset (a dict of columns), or a small dataset.
Rows = Iterable[Mapping[str, Any]] | Mapping[str, Any]

_CHANNELS_FIRST = (FRAME_SHAPE[2], *FRAME_SHAPE[:2])


def to_frame(value: Any) -> np.ndarray:
    """uint8 `[96, 96, 3]` from an image, PNG bytes, or an array with channels first or last."""
    if isinstance(value, Mapping):
        value = value.get("bytes")
    if isinstance(value, bytes):
        return decode_png(value)
    if isinstance(value, Image.Image):
        return image_to_frame(value)
    frame = to_numbers("observation", value)
    if frame.shape == _CHANNELS_FIRST:
        frame = frame.transpose(1, 2, 0)
    if frame.shape != FRAME_SHAPE:
        raise DataError(
            f"An observation has shape {frame.shape}, expected {FRAME_SHAPE} or {_CHANNELS_FIRST}."
        )
    narrow = _cast(frame, np.uint8)
    if narrow is None:
        raise DataError(
            f"An observation holds {frame.dtype} values from {frame.min()} to {frame.max()}, "
            "expected whole numbers from 0 to 255. Scale frames after collating."
        )
    return narrow


def to_column(name: str, values: Any) -> np.ndarray:
    """`[steps, ...]` of the type that `COLUMNS` gives, from one value a step."""
    dtype, shape = COLUMNS[name]
    found = _lines(values) if name == "search_path" else to_numbers(name, values)
    if found.shape[1:] != shape or found.ndim == 0:
        raise DataError(f"A row's {name!r} has shape {found.shape[1:]}, expected {shape}.")
    column = found.astype(dtype, copy=False) if dtype is np.float32 else _cast(found, dtype)
    if column is None:
        raise DataError(f"{name!r} holds values that {dtype.__name__} cannot hold.")
    if name == "action" and len(wrong := column[(column < 0) | (column >= NUM_ACTIONS)]):
        raise DataError(f"An action must be from 0 to {NUM_ACTIONS - 1}, got {wrong[0]}.")
    return column


def read_rows(rows: Rows) -> dict[str, np.ndarray]:
    """`observation` and the `COLUMNS` that `rows` have, each as `[steps, ...]`."""
    if not isinstance(rows, Mapping):
        rows = _by_column(list(rows))
    for name in ("observation", "action"):
        if name not in rows:
            raise DataError(f"The rows have no {name!r} column; they have {list(rows)}.")
    if to_numbers("action", rows["action"]).ndim == 0:
        raise DataError("Got one row where a sequence of rows belongs. Use `collate_steps`.")
    if len(rows["action"]) == 0:
        raise DataError("A sequence is empty: it has no rows.")
    columns = {name: to_column(name, rows[name]) for name in COLUMNS if name in rows}
    columns["observation"] = np.stack([to_frame(value) for value in rows["observation"]])
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {name: len(column) for name, column in columns.items()}
        raise DataError(f"The columns differ in length: {lengths}.")
    return columns


def _by_column(rows: list[Any]) -> dict[str, list[Any]]:
    if not rows:
        raise DataError("A sequence is empty: it has no rows.")
    for row in rows:
        if not isinstance(row, Mapping):
            raise DataError(
                f"A row must be a dict of columns, got {type(row).__name__}. "
                "Use `collate_sequences` for sequences and `collate_records` for records."
            )
        if odd := row.keys() ^ rows[0].keys():
            raise DataError(f"Only some of the rows have the columns {sorted(odd)}.")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _lines(values: Any) -> np.ndarray:
    """Lines of any length, cut or padded with -1 to one."""
    lines = np.full((len(values), SEARCH_PATH_STEPS), -1.0)
    for row, value in zip(lines, values, strict=True):
        line = to_numbers("search_path", value)
        if line.ndim != 1 or not ((line >= -1) & (line < NUM_ACTIONS)).all():
            raise DataError(f"A row's 'search_path' must be a list of actions, got {value!r:.80}.")
        row[: len(line)] = line[:SEARCH_PATH_STEPS]
    return lines


def to_numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:  # Arrow's lists come as arrays of arrays.
            array = np.stack([to_numbers(name, part) for part in array])
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name!r} must hold numbers, of one shape in every row.")
    return array


def _cast(array: np.ndarray, dtype: type[np.generic]) -> np.ndarray | None:
    """`array` as `dtype`, or `None` if that would change a value."""
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype, copy=False)
    return cast if cast is array or (cast == array).all() else None
