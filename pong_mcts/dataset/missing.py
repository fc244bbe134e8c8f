"""Refusing nulls, NaN and infinity in a column, by its name."""

import numpy as np
import pyarrow as pa

from pong_mcts.errors import DataError


def missing_values(name: str, found: str = "null") -> DataError:
    return DataError(
        f"The column {name!r} has missing values ({found}), but must hold finite numbers. "
        "Fill them in, or remove the column."
    )


def refuse_nulls(name: str, column: pa.ChunkedArray) -> None:
    """Call before converting: NumPy may turn a null, also one inside a list, into a number."""
    inner = column.combine_chunks()
    inner = inner.storage if isinstance(inner, pa.ExtensionArray) else inner
    while not inner.null_count and hasattr(inner.type, "value_field"):
        inner = inner.flatten()
    if inner.null_count:
        raise missing_values(name)


def only_finite(name: str, array: np.ndarray) -> np.ndarray:
    """`array`, unless it holds NaN or infinity."""
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise missing_values(name, "null or NaN" if np.isnan(array).any() else "infinity")
    return array
