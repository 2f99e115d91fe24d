"""A `GlobalArray`'s elements and rows, in Numba."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, rewrites
from numba.core.errors import TypingError
from numba.extending import (
    intrinsic,
    make_attribute_wrapper,
    models,
    overload,
    overload_method,
    register_jitable,
    register_model,
    typeof_impl,
    unbox,
)
from numba.np.numpy_support import as_dtype, from_dtype

from osc_rdma._array import operators
from osc_rdma._array.global_array import GlobalArray
from osc_rdma._compiled import arrays
from osc_rdma._compiled.handles import DTYPES
from osc_rdma._datatypes import elements
from osc_rdma._numba import calls
from osc_rdma._numba.calls import ACCUMULATE, FETCH, GET, PUT, SWAP, WORD, OpType
from osc_rdma._numba.loads import KeepLoads

_NO_KERNEL = -1


class ArrayType(types.Type):
    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"osc_rdma.GlobalArray({dtype}, {ndim}d)")


@typeof_impl.register(GlobalArray)
def type_of(array: GlobalArray, _: Any = None) -> ArrayType:
    if array.dtype not in DTYPES:
        raise TypeError(f"compiled code takes arrays of booleans, integers, floats and complex ones, not {array.dtype}")
    return ArrayType(from_dtype(array.dtype), array.ndim)


@register_model(ArrayType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        super().__init__(manager, kind, [*calls.MEMBERS, ("shape", types.UniTuple(types.int64, kind.ndim))])


make_attribute_wrapper(ArrayType, "shape", "shape")


@rewrites.register_rewrite("after-inference")
class _KeepLoads(KeepLoads):
    array_type = ArrayType


@unbox(ArrayType)
def _unbox(kind: ArrayType, array: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    shape = c.pyapi.object_getattr_string(array, "shape")
    native.shape = c.unbox(types.UniTuple(types.int64, kind.ndim), shape).value
    c.pyapi.decref(shape)
    return calls.unboxed(c, native, array, arrays.__name__)


@intrinsic
def _access(
    _: Any, a: Any, action: Any, op: Any, kernel: Any, index: Any, values: Any, expected: Any, rows: Any
) -> Any:
    """The last three are each None, a number or a packed array. Return the fetched number, if that is no array."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        element = context.get_data_type(a.dtype)
        fetched, count, buffers = cgutils.alloca_once(builder, element, zfill=True), WORD(1), []
        for kind, value in zip((values, expected, rows), given[5:], strict=True):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                count, data = array.nitems, array.data
            elif kind == types.none:
                data = None
            else:
                data = cgutils.alloca_once(builder, element)
                context.pack_value(builder, a.dtype, context.cast(builder, value, kind, a.dtype), data)
            buffers.append((data, None))
        if rows == types.none and not isinstance(values, types.Array):
            buffers[2] = fetched, None
        kinds = list(index) if isinstance(index, types.BaseTuple) else [index]
        numbers = cgutils.unpack_tuple(builder, given[4]) if isinstance(index, types.BaseTuple) else [given[4]]
        words = [calls.word(context, builder, *pair) for pair in zip(numbers, kinds, strict=True)]
        first = builder.bitcast(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), calls.POINTER)
        action_word, op_word, kernel_word = (
            calls.word(context, builder, given[n], signature.args[n]) for n in (1, 2, 3)
        )
        described = calls.operation(builder, (action_word, 0, op_word, count), buffers)
        calls.call(context, builder, "osc_rdma_access", a, given[0], described, first, WORD(len(words)), kernel_word)
        return context.unpack_value(builder, a.dtype, fetched)

    return a.dtype(a, action, op, kernel, index, values, expected, rows), generate


def _named(a: ArrayType, index: Any) -> int:
    """How many axes the index names."""
    kinds = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not (0 < len(kinds) <= a.ndim and all(isinstance(kind, types.Integer) for kind in kinds)):
        raise TypingError(f"in compiled code an index is 1 to {a.ndim} integers, not {index}")
    return len(kinds)


def _operand(a: ArrayType, named: int, kind: Any, is_atomic: bool) -> Any:
    """A function of the array and an operand, which gives that as `_access` takes it."""
    dtype, number = as_dtype(a.dtype), kind.dtype if isinstance(kind, types.Array) and named < a.ndim else kind
    if not isinstance(number, (types.Number, types.Boolean)):
        raise TypingError(f"the values must be a number{'' if named == a.ndim else ' or an array'}, not {kind}")
    if is_atomic or isinstance(number, types.Complex):
        _as_typing(operators.require_same_kind, np.ones(1, as_dtype(types.unliteral(number))), dtype)

    def element(a: Any, values: Any) -> Any:
        return values

    def row(a: Any, values: Any) -> Any:
        packed = np.empty(a.shape[named:], dtype)
        packed[...] = values
        return packed

    return register_jitable(element if named == a.ndim else row)


def _result(a: ArrayType, named: int) -> tuple[Any, Any]:
    """Two functions: one makes the last argument of `_access`, and one gives what was fetched."""
    dtype = as_dtype(a.dtype)
    if named == a.ndim:
        return register_jitable(lambda a: None), register_jitable(lambda number, rows: number)
    return register_jitable(lambda a: np.empty(a.shape[named:], dtype)), register_jitable(lambda number, rows: rows)


def _nan_test(values: Any) -> Any:
    if isinstance(values, types.Array):
        return register_jitable(lambda values: (values != values).any())
    return register_jitable(lambda values: values != values)


def _as_typing(check: Any, *arguments: Any) -> Any:
    try:
        return check(*arguments)
    except TypeError as error:
        raise TypingError(str(error)) from None


def _operator(a: ArrayType, op: Any) -> tuple[int, int, bool]:
    """Its place in `operators.OPS`, its kernel, and whether that misses NaNs."""
    if op is None or isinstance(op, types.Omitted):
        given: Any = np.add
    elif isinstance(op, OpType):
        given = elements.OPERATORS[elements.OPERATOR_NAMES.index(op.op_name)]
    else:
        given = getattr(op, "typing_key", op)
    number, type_number = _as_typing(operators.operator_of, given, as_dtype(a.dtype))
    place = next(place for place, each in enumerate(operators.OPS) if each is given)
    return place, number | type_number << 8, operators.misses_nans(given, as_dtype(a.dtype))


@overload(len)
def _length(a: Any) -> Any:
    def length(a: Any) -> Any:
        return a.shape[0]

    return length if isinstance(a, ArrayType) else None


@overload(operator.getitem)
def _get(a: Any, index: Any) -> Any:
    def get(a: Any, index: Any) -> Any:
        rows = new_rows(a)
        return chosen(_access(a, GET, 0, 0, index, None, None, rows), rows)

    if not isinstance(a, ArrayType):
        return None
    new_rows, chosen = _result(a, _named(a, index))
    return get


@overload(operator.setitem)
def _put(a: Any, index: Any, values: Any) -> Any:
    def put(a: Any, index: Any, values: Any) -> Any:
        _access(a, PUT, 0, 0, index, operand(a, values), None, None)

    if not isinstance(a, ArrayType):
        return None
    operand = _operand(a, _named(a, index), values, is_atomic=False)
    return put


@overload_method(ArrayType, "accumulate")
def _accumulate(a: Any, index: Any, values: Any, op: Any = None) -> Any:
    def accumulate(a: Any, index: Any, values: Any, op: Any = None) -> Any:
        is_plain = not (misses_nans and has_nan(values))
        _access(a, ACCUMULATE, place, kernel if is_plain else _NO_KERNEL, index, operand(a, values), None, None)

    if isinstance(op, OpType) and op.op_name == "NO_OP":
        raise TypingError("NO_OP is for fetch_op")
    operand = _operand(a, _named(a, index), values, is_atomic=True)
    place, kernel, misses_nans = _operator(a, op)
    has_nan = _nan_test(values)
    return accumulate


@overload_method(ArrayType, "fetch_op")
def _fetch_op(a: Any, index: Any, values: Any, op: Any = None) -> Any:
    def fetch_op(a: Any, index: Any, values: Any, op: Any = None) -> Any:
        rows, is_plain = new_rows(a), not (misses_nans and has_nan(values))
        return chosen(
            _access(a, FETCH, place, kernel if is_plain else _NO_KERNEL, index, operand(a, values), None, rows), rows
        )

    operand = _operand(a, _named(a, index), values, is_atomic=True)
    new_rows, chosen = _result(a, _named(a, index))
    place, kernel, misses_nans = _operator(a, op)
    has_nan = _nan_test(values)
    return fetch_op


@overload_method(ArrayType, "compare_swap")
def _compare_swap(a: Any, index: Any, expected: Any, values: Any) -> Any:
    def compare_swap(a: Any, index: Any, expected: Any, values: Any) -> Any:
        rows = new_rows(a)
        return chosen(_access(a, SWAP, 0, kernel, index, operand(a, values), guess(a, expected), rows), rows)

    operand, guess = (_operand(a, _named(a, index), kind, is_atomic=True) for kind in (values, expected))
    new_rows, chosen = _result(a, _named(a, index))
    number, type_number = _as_typing(operators.swap_of, as_dtype(a.dtype))
    kernel = number | type_number << 8
    return compare_swap
