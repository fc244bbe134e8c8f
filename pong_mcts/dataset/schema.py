"""The one table of the columns, and converting their values from and to whatever holds them.

Workers that replay games import this module, so it imports `datasets` only to make `Features`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from pong_mcts.errors import DataError
from pong_mcts.game.log import GameLog
from pong_mcts.game.objects import RAM_FACTS
from pong_mcts.ops.png import decode_png, decode_pngs, encode_pngs, image_to_frame
from pong_mcts.spec import ACTION_NAMES, FRAME_SHAPE, HIDDEN_SHAPE, NUM_ACTIONS, SEARCH_PATH_STEPS

if TYPE_CHECKING:
    from datasets import Features


class Column(NamedTuple):
    """A column of steps.

    Attributes:
        shape: Of one row. A `search_path` is stored longer, and this is its shape in a batch.
        made_by: Where its values come from when a game is replayed.
        batched: Whether a batch has a place for it. Others are loaded only as extra columns.
    """

    dtype: type[np.generic]
    shape: tuple[int, ...]
    made_by: Literal["log", "search", "emulator", "ram", "network"]
    batched: bool = True


COLUMNS = {
    "observation": Column(np.uint8, FRAME_SHAPE, "emulator"),
    "action": Column(np.int64, (), "log"),
    "hidden_state": Column(np.float32, HIDDEN_SHAPE, "network"),
    "reward": Column(np.float32, (), "emulator"),
    "terminated": Column(np.bool_, (), "emulator"),
    "truncated": Column(np.bool_, (), "emulator"),
    "episode_id": Column(np.int64, (), "log"),
    "step": Column(np.int64, (), "log"),
    "behaviour_logprob": Column(np.float32, (), "log"),
    "visit_counts": Column(np.int32, (NUM_ACTIONS,), "search"),
    "root_value": Column(np.float32, (), "search"),
    "search_path": Column(np.int8, (SEARCH_PATH_STEPS,), "search"),
    "created_at_step": Column(np.int32, (), "log"),
    "ram": Column(np.uint8, (128,), "ram", batched=False),
    **dict.fromkeys(RAM_FACTS, Column(np.int16, (), "ram", batched=False)),
    "ball_off_court": Column(np.bool_, (), "ram", batched=False),
    "prior": Column(np.float32, (NUM_ACTIONS,), "network", batched=False),
    "action_values": Column(np.float32, (NUM_ACTIONS,), "network", batched=False),
}
BATCHED = tuple(name for name, column in COLUMNS.items() if column.batched)


def made_by(*makers: str) -> tuple[str, ...]:
    """The names of the columns that come from any of `makers`."""
    return tuple(name for name, column in COLUMNS.items() if column.made_by in makers)


DETAILED = tuple(name for name in COLUMNS if name not in BATCHED)  # Only `details` stores them.
OF_NETWORKS = made_by("network")
# The config `episodes` has a row for each game, with columns of these types.
OF_GAMES = {
    "episode_id": "int64",
    "config": "string",
    "split": "string",
    "length": "int64",
    "return": "float32",
    "seed": "int64",
    "noops": "int64",
    "protocol": "string",
    "epsilon": "float64",
    "checksum": "string",
    "final_frame": "image",
}
END_FLAGS = "terminated", "truncated"
SAME_ID = "Two games may have the same id: to join datasets, give `make_loader` a list of them."
_PATH_WIDTH = 64  # No path is longer than its search's simulations, which are usually 50.
_CHANNELS_FIRST = (FRAME_SHAPE[2], *FRAME_SHAPE[:2])


def absent_from(log: GameLog) -> set[str]:
    """The columns that cannot be made from `log`."""
    absent = set(made_by("search", "network") if log.search is None else ())
    if not log.agent:
        absent.update(OF_NETWORKS)
    if np.isnan(log.behaviour_logprobs).any():
        absent.add("behaviour_logprob")
    if log.created_at_steps is None:
        absent.add("created_at_step")
    return absent


def features_of(names: Iterable[str], png: bool = True) -> "Features":
    """The types that `datasets` gives to these columns. Without `png`, frames are arrays."""
    import datasets

    def feature(name: str) -> Any:
        if name == "final_frame" or (name == "observation" and png):
            return datasets.Image()
        if name == "action":
            return datasets.ClassLabel(names=list(ACTION_NAMES))
        if name not in COLUMNS:
            return datasets.Value(OF_GAMES[name])
        dtype, shape = np.dtype(COLUMNS[name].dtype).name, COLUMNS[name].shape
        if len(shape) == 1:  # `datasets` could not concatenate paths of two fixed lengths.
            return datasets.List(datasets.Value(dtype), -1 if name == "search_path" else shape[0])
        return datasets.Array3D(shape, dtype) if shape else datasets.Value(dtype)

    return datasets.Features({name: feature(name) for name in names})


def to_column(name: str, values: Any) -> np.ndarray:
    """`[rows, ...]` from an Arrow column, or from one value a row. Every value is checked.

    A column that batches have gets the table's type. Any other keeps its own. Search paths are
    padded with -1 to the longest, and to at least their length in a batch.
    """
    if isinstance(values, pa.ChunkedArray):
        values = from_arrow(name, values)
    if name == "observation":
        return _frames(values)
    if name not in BATCHED:
        return to_numbers(name, values)
    dtype, shape = COLUMNS[name][:2]
    if name == "search_path":
        found = _search_paths(values)
    elif (found := to_numbers(name, values)).shape[1:] != shape or found.ndim == 0:
        raise DataError(f"A row's {name!r} has shape {found.shape[1:]}, expected {shape}.")
    column = _cast(found, dtype)
    if column is None:
        raise DataError(f"{name!r} holds values that {dtype.__name__} cannot hold.")
    if name == "action" and len(wrong := column[(column < 0) | (column >= NUM_ACTIONS)]):
        raise DataError(f"An action must be from 0 to {NUM_ACTIONS - 1}, got {wrong[0]}.")
    return column


def check_one_game(columns: Mapping[str, np.ndarray], what: str) -> None:
    """Refuse rows that are not consecutive steps of one game, as far as their columns can tell."""
    if "episode_id" in columns and len(games := np.unique(columns["episode_id"])) > 1:
        raise DataError(
            f"{what} mixes the games (episode ids) {games[:5].tolist()}. "
            "`pong_mcts.windows` cuts a dataset into sequences that stay inside a game."
        )
    if "step" in columns and len(gaps := np.flatnonzero(np.diff(columns["step"]) != 1)):
        before, after = columns["step"][gaps[0] : gaps[0] + 2]
        if after == 0:
            raise DataError(f"{what} starts again after step {before}. {SAME_ID}")
        raise DataError(f"{what} jumps from step {before} to {after}; steps must be consecutive.")
    for flag in END_FLAGS:
        if flag in columns and columns[flag][:-1].any():
            raise DataError(f"{what} mixes games: it goes on after a row that is {flag}.")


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


def _frames(values: Any) -> np.ndarray:
    if all(isinstance(value, dict) and value.get("bytes") for value in values):
        return decode_pngs([value["bytes"] for value in values])
    return np.ascontiguousarray(np.stack([to_frame(value) for value in values]))


def pad_paths(actions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`[rows, width]` from the rows' search paths, end to end, and their `lengths`."""
    filled = np.arange(max(SEARCH_PATH_STEPS, lengths.max())) < lengths[:, None]
    paths = np.full(filled.shape, -1, np.promote_types(actions.dtype, np.int8))
    paths[filled] = actions
    return paths


def path_width(longest: int) -> int:
    """The length to which all stored search paths of a dataset are padded, so that they stack.

    It is the same for nearly all datasets, so that their rows also stack with each other.
    """
    return _PATH_WIDTH * max(1, math.ceil(longest / _PATH_WIDTH))


def padded_to(paths: np.ndarray, width: int) -> np.ndarray:
    """Search paths `[rows, n]` as `[rows, width]`. No path may be longer than that."""
    return np.pad(paths, [(0, 0), (0, width)], constant_values=-1)[:, :width]


def to_arrow(values: np.ndarray, field: pa.Field, width: int | None = None) -> pa.Array:
    """A column `[rows, ...]` as Arrow. It never becomes Python lists, which are far slower.

    Args:
        width: For `search_path`, from `path_width`. With `None`, the paths are not padded.
    """
    kind = field.type
    if pa.types.is_struct(kind):
        pngs, paths = pa.array(encode_pngs(values), pa.binary()), pa.nulls(len(values), pa.string())
        return pa.StructArray.from_arrays([pngs, paths], ["bytes", "path"])
    if field.name == "search_path":
        if width is None:
            ends = np.cumsum([0, *(values >= 0).sum(axis=1)], dtype=np.int32)
            return pa.ListArray.from_arrays(ends, values[values >= 0]).cast(kind)
        values = padded_to(values, width)
    array = pa.array(values.ravel())
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1]).cast(kind)
    for size in reversed(values.shape[1:]):  # The nested lists that `Array3D` stores.
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return kind.wrap_array(array) if isinstance(kind, pa.ExtensionType) else array.cast(kind)


def _search_paths(values: Any) -> np.ndarray:
    paths = [_to_array("search_path", value) for value in values]
    for path in paths:
        if path.ndim != 1:
            to_numbers("search_path", path)  # A null may have become one NaN.
            raise DataError(f"A row's 'search_path' must be a list of actions, got {path!r:.80}.")
    actions = to_numbers("search_path", np.concatenate(paths))
    if len(wrong := actions[(actions < -1) | (actions >= NUM_ACTIONS)]):
        raise DataError(f"A row's 'search_path' must be a list of actions, but holds {wrong[0]}.")
    return pad_paths(actions, np.array([len(path) for path in paths]))


def from_arrow(name: str, column: pa.ChunkedArray) -> Any:
    """One value a row. Nulls are refused."""
    refuse_nulls(name, column)
    return column.to_pylist() if pa.types.is_struct(column.type) else to_numpy(column)


def to_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """`[rows, ...]`. Going chunk by chunk lets `Array3D` give its own shape and type."""
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])


def refuse_nulls(name: str, column: pa.ChunkedArray) -> None:
    """Call before converting: NumPy may turn a null, also one inside a list, into a number."""
    inner = column.combine_chunks()
    inner = inner.storage if isinstance(inner, pa.ExtensionArray) else inner
    while not inner.null_count and hasattr(inner.type, "value_field"):
        inner = inner.flatten()
    if inner.null_count:
        raise _missing_values(name)


def to_numbers(name: str, value: Any) -> np.ndarray:
    """`value` as an array of finite numbers or booleans."""
    array = _to_array(name, value)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise _missing_values(name, "null or NaN" if np.isnan(array).any() else "infinity")
    return array


def _missing_values(name: str, found: str = "null") -> DataError:
    return DataError(
        f"The column {name!r} has missing values ({found}), but must hold finite numbers. "
        "Fill them in, or remove the column."
    )


def _to_array(name: str, value: Any) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":  # Not a masked array.
        return value
    if value is None or type(value).__name__ == "NAType" or np.ma.is_masked(value):  # `pandas.NA`
        raise _missing_values(name)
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
