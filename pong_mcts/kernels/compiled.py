"""Compiling with Numba, and "lanes": 32 floats that compiled code keeps in registers.

Numba vectorises a loop, but passes its sums through memory. Lanes let a small matrix product hold
them in the processor's vector registers, whatever their size. Nothing checks bounds: a row must be
contiguous, and have `LANES` numbers from the given column on.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, event
from numba.extending import intrinsic, models, register_model

from pong_mcts.runtime.files import check_writable
from pong_mcts.runtime.progress import PATIENCE, say

Function = TypeVar("Function", bound=Callable[..., Any])

LANES = 32


class _CompileNotice(event.Listener):
    """Says once what the wait is for, when our loops have taken `PATIENCE` seconds to compile.

    Each takes about a second, so only their sum shows that the user is waiting. Numba holds a lock
    around these events, and sends none for a loop that it loads from its cache.
    """

    def __init__(self) -> None:
        self._unfinished = 0  # Compilations nest, because one loop may call another.
        self._last_event, self._seconds, self._said = 0.0, 0.0, False

    def on_start(self, compiling: event.Event) -> None:
        now = time.monotonic()
        self._seconds += now - self._last_event if self._unfinished else 0
        self._last_event = now
        if str(compiling.data["dispatcher"].py_func.__module__).startswith("pong_mcts."):
            self._unfinished += 1 if compiling.is_start else -1
        if self._unfinished and self._seconds >= PATIENCE and not self._said:
            self._said = True
            say("Compiling the CPU kernels with Numba. This takes some seconds on first use.")

    on_end = on_start


_NOTICE = _CompileNotice()
event.register("numba:compile", _NOTICE)


def compiled(function: Function, **options: Any) -> Function:
    """It releases the GIL, and is kept on disk if there is a place that can be written."""
    try:
        if os.name == "nt" and not os.environ.get("NUMBA_CACHE_DIR"):
            # Numba's own check would retry for ever there, in a folder that denies writes.
            check_writable(Path(function.__code__.co_filename).with_name("__pycache__"))
        return njit(cache=True, nogil=True, **options)(function)
    except (OSError, RuntimeError):
        return njit(nogil=True, **options)(function)


def compiled_loosely(function: Function) -> Function:
    """As `compiled`, but free to sum in any order, which lets it use vector instructions."""
    return compiled(function, fastmath={"reassoc", "contract"})


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        number = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(number, LANES))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Of `matrix[row, column]`, which are a call's first three arguments."""
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, values[0])
    place = [context.cast(builder, values[i], signature.args[i], types.intp) for i in (1, 2)]
    first = cgutils.get_item_pointer(context, builder, kind, matrix, place)
    return builder.bitcast(first, context.get_value_type(_Lanes(kind.dtype)).as_pointer())


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """Of the type of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _Lanes(like.dtype)(like), emit


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return _Lanes(matrix.dtype)(matrix, row, column), emit


@intrinsic
def add_to(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """`matrix[row, column : column + LANES] += lanes`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values)
        builder.store(builder.fadd(builder.load(address, align=4), values[3]), address, align=4)

    return types.void(matrix, row, column, lanes), emit


@intrinsic
def add_product(_: Any, total: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """`total + matrix[row, column] * lanes`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, index = values[0].type, ir.IntType(32)
        place = signature.replace(args=signature.args[1:])
        address = _address(context, builder, place, values[1:])
        number = builder.load(builder.bitcast(address, kind.element.as_pointer()))
        first = builder.insert_element(kind(None), number, index(0))
        every = builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))
        product = builder.fmul(every, values[4], flags=["contract"])
        return builder.fadd(values[0], product, flags=["contract"])

    return total(total, matrix, row, column, lanes), emit


@intrinsic
def dot(_: Any, left: Any, right: Any) -> Any:
    """The sum of the products of two sets of lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, index = builder.fmul(*values), ir.IntType(32)
        while half := total.type.count // 2:
            parts = [ir.VectorType(index, half)([*range(i, i + half)]) for i in (0, half)]
            total = builder.fadd(*(builder.shuffle_vector(total, total, part) for part in parts))
        return builder.extract_element(total, index(0))

    return left.dtype(left, right), emit
