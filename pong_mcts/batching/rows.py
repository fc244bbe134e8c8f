"""Reading rows in any of the forms that `datasets` hands out."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from pong_mcts.batching.batch import COLUMNS
from pong_mcts.dataset.missing import missing_values, only_finite, refuse_nulls
from pong_mcts.dataset.schema import to_numpy
from pong_mcts.errors import DataError
from pong_mcts.ops.png import decode_png, image_to_frame
from pong_mcts.spec import FRAME_SHAPE, NUM_ACTIONS, SEARCH_PATH_STEPS

# A list of rows, a slice of a dataset (a dict or a table of columns), or a small dataset.
Rows = Iterable[Mapping[str, Any]] | Mapping[str, Any]

_READ = {"observation", *COLUMNS}
_CHANNELS_FIRST = (FRAME_SHAPE[2], *FRAME_SHAPE[:2])


def to_frame(value: Any, name: str = "observation") -> np.ndarray:
    """uint8 `[96, 96, 3]` from an image, PNG bytes, or an array with channels first or last."""
    if isinstance(value, Mapping):
        value = value.get("bytes")
    if isinstance(value, bytes):
        return decode_png(value)
    if isinstance(value, Image.Image):
        return image_to_frame(value)
    frame = to_numbers(name, value)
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
    found = _search_paths(values) if name == "search_path" else to_numbers(name, values)
    if found.shape[1:] != shape or found.ndim == 0:
        raise DataError(f"A row's {name!r} has shape {found.shape[1:]}, expected {shape}.")
    column = _cast(found, dtype)
    if column is None:
        raise DataError(f"{name!r} holds values that {dtype.__name__} cannot hold.")
    if name == "action" and len(wrong := column[(column < 0) | (column >= NUM_ACTIONS)]):
        raise DataError(f"An action must be from 0 to {NUM_ACTIONS - 1}, got {wrong[0]}.")
    return column


def from_arrow(name: str, column: pa.ChunkedArray) -> Any:
    """One value a row. Nulls are refused."""
    refuse_nulls(name, column)
    return column.to_pylist() if pa.types.is_struct(column.type) else to_numpy(column)


def episode_ids(table: pa.Table) -> np.ndarray:
    return to_column("episode_id", from_arrow("episode_id", table["episode_id"]))


def is_columns(rows: Any) -> bool:
    """Whether `rows` is a slice of a dataset in any format, and not a list of rows."""
    return isinstance(rows, Mapping | pa.Table | pd.DataFrame)


def as_row(row: Any) -> Any:
    """A dict of values. In the formats `arrow` and `pandas`, a row is a table of one row."""
    if isinstance(row, pa.Table | pd.DataFrame) and len(row) == 1:
        return {name: None if cells is None else cells[0] for name, cells in _as_dict(row).items()}
    return row


def read_rows(rows: Rows) -> dict[str, np.ndarray]:
    """`observation` and the `COLUMNS` that `rows` have, each as `[steps, ...]`."""
    rows = _as_dict(rows) if is_columns(rows) else _by_column(list(rows))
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


def _as_dict(rows: Any) -> Mapping[str, Any]:
    if isinstance(rows, Mapping):
        return rows
    if len(rows) == 0:
        raise DataError("A sequence is empty: it has no rows.")
    if isinstance(rows, pa.Table):
        return {n: from_arrow(n, rows[n]) if n in _READ else None for n in rows.column_names}
    return {name: list(rows[name]) for name in rows.columns}


def _by_column(rows: list[Any]) -> dict[str, list[Any]]:
    if not rows:
        raise DataError("A sequence is empty: it has no rows.")
    rows = [as_row(row) for row in rows]
    for row in rows:
        if not isinstance(row, Mapping):
            raise DataError(
                f"A row must be a dict of columns, got {type(row).__name__}. "
                "Use `collate_sequences` for sequences and `collate_records` for records."
            )
        if odd := row.keys() ^ rows[0].keys():
            raise DataError(f"Only some of the rows have the columns {sorted(odd)}.")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _search_paths(values: Any) -> np.ndarray:
    """Lists of actions of any length, each cut or padded with -1 to `SEARCH_PATH_STEPS`."""
    paths = np.full((len(values), SEARCH_PATH_STEPS), -1.0)
    found = [_to_array("search_path", value) for value in values]
    for row, path in zip(paths, found, strict=True):
        if path.ndim != 1:
            to_numbers("search_path", path)  # A null may have become one NaN.
            raise DataError(f"A row's 'search_path' must be a list of actions, got {path!r:.80}.")
        row[: len(path)] = path[:SEARCH_PATH_STEPS]
    actions = to_numbers("search_path", np.concatenate(found))
    if len(wrong := actions[(actions < -1) | (actions >= NUM_ACTIONS)]):
        raise DataError(f"A row's 'search_path' must be a list of actions, but holds {wrong[0]}.")
    return paths


def to_numbers(name: str, value: Any) -> np.ndarray:
    """`value` as an array of finite numbers or booleans."""
    return only_finite(name, _to_array(name, value))


def _to_array(name: str, value: Any) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":  # Not a masked array.
        return value
    if value is None or value is pd.NA or np.ma.is_masked(value):
        raise missing_values(name)
    try:
        array = np.asarray(value)
    except TypeError:
        array = np.asarray("")
    except ValueError:  # Its parts differ in shape, perhaps because one is null.
        array = np.fromiter(value, object)
    if array.dtype == object and array.ndim and len(array):  # Arrow gives lists as such arrays.
        parts = [_to_array(name, part) for part in array]
        if len({part.shape for part in parts}) == 1:
            return np.stack(parts)
        for part in parts:  # A null list may have become one NaN.
            to_numbers(name, part)
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name!r} must hold numbers, of one shape in every row.")
    return array


def _cast(array: np.ndarray, dtype: type[np.generic]) -> np.ndarray | None:
    """`array` as `dtype`, or `None` if that would change a value by more than rounding a float."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
    if cast is array:
        return cast
    return cast if (np.isfinite(cast) if dtype is np.float32 else cast == array).all() else None
