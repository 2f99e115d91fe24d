"""A `GlobalArray`'s elements and rows, in Numba."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, ir, ir_utils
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

from osc_rdma._compiled import arrays
from osc_rdma._compiled.handles import DTYPES
from osc_rdma._data.array import operators
from osc_rdma._data.array.global_array import GlobalArray
from osc_rdma._datatypes import elements
from osc_rdma._numba import calls
from osc_rdma._numba.calls import ACCUMULATE, FETCH, GET, PUT, SWAP, WORD, OpType

_NO_KERNEL = -1
_INLINED = {"forceinline": True}  # LLVM would judge by the size of the rare branch


class ArrayType(calls.HandleType):
    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"GlobalArray({dtype}, {ndim}d)")


@typeof_impl.register(GlobalArray)
def type_of(array: GlobalArray, _: Any = None) -> ArrayType:
    return _array_type(array.dtype, array.ndim)


@functools.cache
def _array_type(dtype: np.dtype[Any], ndim: int) -> ArrayType:
    if dtype not in DTYPES:
        raise TypeError(f"compiled code takes arrays of booleans, integers, floats and complex ones, not {dtype}")
    return ArrayType(from_dtype(dtype), ndim)


@register_model(ArrayType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        super().__init__(manager, kind, [*calls.MEMBERS, ("shape", types.UniTuple(types.int64, kind.ndim))])


make_attribute_wrapper(ArrayType, "shape", "shape")


@unbox(ArrayType)
def _unbox(kind: ArrayType, array: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    shape = c.pyapi.object_getattr_string(array, "shape")
    native.shape = c.unbox(types.UniTuple(types.int64, kind.ndim), shape).value
    c.pyapi.decref(shape)
    return calls.unboxed(c, native, array, arrays.__name__)


def _keep_write(write: Any, _lives: Any, live_aliases: set[str], *rest: Any) -> Any:
    """Numba drops a write that it sees no read of. After inlining a closure it does so before it knows any type."""
    typemap = rest[-1]
    if typemap is None or isinstance(typemap.get(write.target.name), ArrayType):
        live_aliases.add(write.target.name)
    return write


ir_utils.remove_dead_extensions[ir.SetItem] = _keep_write


@intrinsic
def _access(
    _: Any, a: Any, action: Any, op: Any, kernel: Any, index: Any, values: Any, expected: Any, rows: Any
) -> Any:
    """The last three are each None, a number or a packed row. Return the fetched number, if that is no row."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        fetched, buffers = cgutils.alloca_once(builder, context.get_data_type(a.dtype), zfill=True), []
        for kind, value in zip((values, expected, rows), given[5:], strict=True):
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, value).data
            elif kind == types.none:
                data = None
            else:
                data = cgutils.alloca_once(builder, context.get_data_type(kind))
                context.pack_value(builder, kind, value, data)
            buffers.append((data, None))
        if rows == types.none and _named(a, index) == a.ndim:
            buffers[2] = fetched, None
        shape = cgutils.unpack_tuple(builder, cgutils.create_struct_proxy(a)(context, builder, given[0]).shape)
        count = functools.reduce(builder.mul, shape[_named(a, index) :], WORD(1))
        kinds = list(index) if isinstance(index, types.BaseTuple) else [index]
        numbers = cgutils.unpack_tuple(builder, given[4]) if isinstance(index, types.BaseTuple) else [given[4]]
        words = [calls.word(context, builder, *pair) for pair in zip(numbers, kinds, strict=True)]
        first = builder.bitcast(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), calls.POINTER)
        action_word, op_word, kernel_word = (
            calls.word(context, builder, given[n], signature.args[n]) for n in (1, 2, 3)
        )
        described = calls.operation(
            builder, (action_word, _form(values) | _form(expected) << 8, op_word, count), buffers
        )
        calls.call(context, builder, "osc_rdma_access", a, given[0], described, first, WORD(len(words)), kernel_word)
        return context.unpack_value(builder, a.dtype, fetched)

    return a.dtype(a, action, op, kernel, index, values, expected, rows), generate


def _dtype(kind: Any) -> Any:
    """Of a number or an array."""
    return as_dtype(kind.dtype if isinstance(kind, types.Array) else types.unliteral(kind))


def _form(kind: Any) -> int:
    return 0 if kind == types.none else DTYPES.index(_dtype(kind)) + arrays.ROW * isinstance(kind, types.Array)


def _named(a: ArrayType, index: Any) -> int:
    """How many axes the index names."""
    kinds = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not (0 < len(kinds) <= a.ndim and all(isinstance(kind, types.Integer) for kind in kinds)):
        raise TypingError(f"in compiled code an index is 1 to {a.ndim} integers, not {index}")
    return len(kinds)


def _operand(a: ArrayType, named: int, kind: Any, is_atomic: bool) -> tuple[Any, Any]:
    """Two functions of the array and an operand, which give that to `_access` with the array's dtype and its own."""
    dtype, number = as_dtype(a.dtype), kind.dtype if isinstance(kind, types.Array) and named < a.ndim else kind
    if not isinstance(number, (types.Number, types.Boolean)):
        raise TypingError(f"the values must be a number{'' if named == a.ndim else ' or an array'}, not {kind}")
    if is_atomic or isinstance(number, types.Complex):
        _as_typing(operators.check_operands, np.ones(1, _dtype(number)), dtype, None)
    own = _packer(_dtype(kind), named, a.ndim) if isinstance(kind, types.Array) else _unchanged
    return _packer(dtype, named, a.ndim), own


@register_jitable
def _unchanged(a: Any, values: Any) -> Any:
    return values


@functools.cache
def _packer(dtype: np.dtype[Any], named: int, ndim: int) -> Any:
    def row(a: Any, values: Any) -> Any:
        packed = np.empty(a.shape[named:], dtype)
        packed[...] = values
        return packed

    cast = from_dtype(dtype)
    return register_jitable((lambda a, values: cast(values)) if named == ndim else row)


def _plainness(a: ArrayType, kind: Any, misses_nans: bool = False) -> Any:
    """A function that tells whether a kernel can take an operand. If not, Python decides what it means."""
    if kind == types.none:
        return _always
    given, dtype = _dtype(kind), as_dtype(a.dtype)
    if given.kind == "f" and misses_nans:
        low, high = -np.inf, np.inf
    elif given.kind in "iuf" and dtype.kind in "biu" and (given.kind == "f" or not np.can_cast(given, dtype)):
        low, high = operators.integer_range(dtype)
        if given.kind == "f":
            high = np.nextafter(given.type(high + 1), given.type(0))
        else:
            low, high = max(low, np.iinfo(given).min), min(high, np.iinfo(given).max)
    else:
        return _always
    low, high = given.type(low), given.type(high)  # or else Numba might compare them as floats

    def each_within(values: Any) -> Any:
        within = True
        for value in values.flat:
            within &= (low <= value) & (value <= high)
        return within

    test = each_within if isinstance(kind, types.Array) else lambda values: (low <= values) & (values <= high)
    return register_jitable(fastmath=False)(test)  # a caller's `fastmath` would pass NaNs


@register_jitable
def _always(values: Any) -> Any:
    return True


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


@overload(len, strict=False)
def _length(a: Any) -> Any:
    return (lambda a: a.shape[0]) if isinstance(a, ArrayType) else None


def _accessor(a: ArrayType, action: int, index: Any, values: Any, expected: Any = types.none, op: Any = None) -> Any:
    """A function of the array, an index, `values` and `expected`, which returns what it has fetched."""

    def access(a: Any, index: Any, values: Any, expected: Any) -> Any:
        rows = new_rows(a)
        if is_always_plain or (is_plain(values) and is_plain_guess(expected)):
            number = _access(a, action, place, kernel, index, cast(a, values), cast_guess(a, expected), rows)
        else:
            number = _access(a, action, place, _NO_KERNEL, index, own(a, values), own_guess(a, expected), rows)
        return chosen(number, rows)

    named, place, kernel, misses_nans = _named(a, index), 0, 0, False
    cast, own = _operand(a, named, values, is_atomic=action >= ACCUMULATE) if action != GET else [_unchanged] * 2
    cast_guess, own_guess = _operand(a, named, expected, is_atomic=True) if action == SWAP else [_unchanged] * 2
    dtype, has_rows = as_dtype(a.dtype), named < a.ndim and action not in (PUT, ACCUMULATE)
    new_rows = register_jitable((lambda a: np.empty(a.shape[named:], dtype)) if has_rows else lambda a: None)
    chosen = register_jitable((lambda number, rows: rows) if has_rows else lambda number, rows: number)
    if action == SWAP:
        number, type_number = _as_typing(operators.swap_of, dtype)
        kernel = number | type_number << 8
    elif action >= ACCUMULATE:
        place, kernel, misses_nans = _operator(a, op)
    is_plain, is_plain_guess = _plainness(a, values, misses_nans), _plainness(a, expected)
    is_always_plain = is_plain is is_plain_guess is _always  # spares Numba the typing of the other branch
    return register_jitable(**_INLINED)(access)


@overload(operator.getitem, jit_options=_INLINED, strict=False)
def _get(a: Any, index: Any) -> Any:
    if not isinstance(a, ArrayType):
        return None
    access = _accessor(a, GET, index, types.none)
    return lambda a, index: access(a, index, None, None)


@overload(operator.setitem, jit_options=_INLINED)
def _put(a: Any, index: Any, values: Any) -> Any:
    def put(a: Any, index: Any, values: Any) -> Any:
        access(a, index, values, None)

    if not isinstance(a, ArrayType):
        return None
    access = _accessor(a, PUT, index, values)
    return put


@overload_method(ArrayType, "accumulate", jit_options=_INLINED)
def _accumulate(a: Any, index: Any, values: Any, op: Any = None) -> Any:
    def accumulate(a: Any, index: Any, values: Any, op: Any = None) -> Any:
        access(a, index, values, None)

    if isinstance(op, OpType) and op.op_name == "NO_OP":
        raise TypingError("NO_OP is for fetch_op")
    access = _accessor(a, ACCUMULATE, index, values, op=op)
    return accumulate


@overload_method(ArrayType, "fetch_op", jit_options=_INLINED, strict=False)
def _fetch_op(a: Any, index: Any, values: Any, op: Any = None) -> Any:
    access = _accessor(a, FETCH, index, values, op=op)
    return lambda a, index, values, op=None: access(a, index, values, None)


@overload_method(ArrayType, "compare_swap", jit_options=_INLINED, strict=False)
def _compare_swap(a: Any, index: Any, expected: Any, values: Any) -> Any:
    access = _accessor(a, SWAP, index, values, expected)
    return lambda a, index, expected, values: access(a, index, values, expected)
