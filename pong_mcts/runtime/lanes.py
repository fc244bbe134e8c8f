"""32 floats that compiled code keeps in registers.

Numba vectorises a loop, but passes its sums through memory. These let a small matrix product hold
them in the processor's vector registers, whatever their size. Nothing checks bounds: a row must be
contiguous, and have `LANES` numbers from the given column on.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 32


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
