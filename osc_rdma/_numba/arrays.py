"""A `GlobalArray` in Numba.

An access of an element or a row is first tried without the GIL, if a kernel can take its operands. Otherwise, and with
index arrays, it is made by the array's own method, which so decides what it means.
"""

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
    overload_attribute,
    overload_method,
    register_jitable,
    register_model,
    typeof_impl,
    unbox,
)
from numba.np.numpy_support import as_dtype, from_dtype

from osc_rdma._compiled import arrays
from osc_rdma._compiled.handles import DTYPES
from osc_rdma._data.array import operators, write_buffer
from osc_rdma._data.array.global_array import GlobalArray
from osc_rdma._datatypes import elements
from osc_rdma._numba import calls, lanes
from osc_rdma._numba.calls import ACCUMULATE, FETCH, GET, OWNER, POINTER, PUT, SWAP, WORD, OpType

_SLICE = types.slice2_type
_INLINED = {"forceinline": True}  # LLVM would judge by the size of the rare branch


class ArrayType(calls.HandleType):
    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        self.members = {"shape": types.UniTuple(types.int64, ndim), "local_slices": types.UniTuple(_SLICE, ndim)}
        super().__init__(f"GlobalArray[{dtype}, {ndim}d]")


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
        super().__init__(manager, kind, [*calls.MEMBERS, *kind.members.items(), ("lane", types.voidptr)])


make_attribute_wrapper(ArrayType, "shape", "shape")
make_attribute_wrapper(ArrayType, "local_slices", "local_slices")


@unbox(ArrayType)
def _unbox(kind: ArrayType, array: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    for name, member in kind.members.items():
        value = c.pyapi.object_getattr_string(array, name)
        setattr(native, name, c.unbox(member, value).value)
        c.pyapi.decref(value)
    unboxed = calls.unboxed(c, native, array, arrays.__name__)
    with c.builder.if_then(c.builder.not_(unboxed.is_error)):
        native.lane = calls.by_name(c.builder, "osc_rdma_lane_of", POINTER, native.handle)
    unboxed.value = native._getvalue()
    return unboxed


def _keep_write(write: Any, _lives: Any, live_aliases: set[str], *rest: Any) -> Any:
    """Numba drops a write that it sees no read of. After inlining a closure it does so before it knows any type.

    Beside a global array, any NumPy array may be its `local`.
    """
    typemap = rest[-1]
    if typemap is None or any(isinstance(kind, ArrayType) for kind in typemap.values()):
        live_aliases.add(write.target.name)
    return write


ir_utils.remove_dead_extensions[ir.SetItem] = _keep_write


def _entries(index: Any) -> list[Any]:
    return list(index) if isinstance(index, types.BaseTuple) else [index]


def _entry_values(builder: Any, index: Any, given: Any) -> list[tuple[Any, Any]]:
    values = cgutils.unpack_tuple(builder, given) if isinstance(index, types.BaseTuple) else [given]
    return list(zip(values, _entries(index), strict=True))


def _in_memory(builder: Any, words: list[Any]) -> Any:
    return builder.bitcast(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), POINTER)


def _index_words(context: Any, builder: Any, index: Any, given: Any) -> tuple[Any, Any]:
    """A pointer to them, and their number."""
    words = [calls.word(context, builder, *pair) for pair in _entry_values(builder, index, given)]
    return _in_memory(builder, words), WORD(len(words))


def _data_of(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Of a number or an array."""
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    data = cgutils.alloca_once(builder, context.get_data_type(kind))
    context.pack_value(builder, kind, value, data)
    return data


@intrinsic
def _try_access(_: Any, a: Any, action: Any, kernel: Any, index: Any, values: Any, expected: Any, rows: Any) -> Any:
    """The last three are each None, a number or a packed row. Return whether it is done, and any fetched number."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        fetched = cgutils.alloca_once(builder, context.get_data_type(a.dtype), zfill=True)
        buffers = [
            None if kind == types.none else (_data_of(context, builder, kind, value), None)
            for kind, value in zip((values, expected, rows), given[4:], strict=True)
        ]
        if rows == types.none and len(_entries(index)) == a.ndim:
            buffers[2] = fetched, None
        shape = cgutils.unpack_tuple(builder, cgutils.create_struct_proxy(a)(context, builder, given[0]).shape)
        count = functools.reduce(builder.mul, shape[len(_entries(index)) :], WORD(1))
        action_word, kernel_word = (calls.word(context, builder, given[n], signature.args[n]) for n in (1, 2))
        described = calls.operation(builder, (action_word, 0, 0, count), buffers)
        arguments = described, *_index_words(context, builder, index, given[3]), kernel_word
        status = calls.call_on_handle(context, builder, "osc_rdma_access", a, given[0], *arguments)
        is_done = builder.icmp_signed("!=", status, status.type(arrays.DECLINED))
        calls.throw_if(context, builder, builder.select(is_done, status, status.type(0)))
        number = context.unpack_value(builder, a.dtype, fetched)
        return context.make_tuple(builder, signature.return_type, [is_done, number])

    return types.Tuple([types.boolean, a.dtype])(a, action, kernel, index, values, expected, rows), generate


@intrinsic
def _try_owner(_: Any, a: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        words = _index_words(context, builder, index, given[1])
        return builder.sext(calls.call_on_handle(context, builder, "osc_rdma_find_owner", a, given[0], *words), WORD)

    return types.int64(a, index), generate


@intrinsic
def _local(_: Any, a: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        native = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
        calls.call(context, builder, "osc_rdma_find_local", a, given[0], builder.bitcast(native, POINTER))
        return builder.load(native)

    return types.Array(a.dtype, a.ndim, "A")(a), generate


@functools.cache
def _method(action: int, op: int, dtype: Any, ndim: int) -> Any:
    """A function that calls the array's method. What that returns has this dtype, and so many axes."""
    result = types.Array(dtype, ndim, "C") if ndim else dtype

    @intrinsic
    def call_method(_: Any, a: Any, index: Any, values: Any, expected: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            entries = [
                (calls.word(context, builder, value, kind), types.int64)
                if isinstance(kind, types.Integer)
                else (value, kind)
                for value, kind in _entry_values(builder, index, given[1])
            ]
            operands = [pair for pair in zip(given[2:], (values, expected), strict=True) if pair[1] != types.none]
            words = [word for pair in entries + operands for word in _argument(context, builder, *pair)]
            room = cgutils.alloca_once(builder, context.get_data_type(result), zfill=True)
            arguments = _in_memory(builder, words), WORD(len(entries)), builder.bitcast(room, POINTER), WORD(ndim)
            calls.call(context, builder, "osc_rdma_call_method", a, given[0], WORD(action), WORD(op), *arguments)
            return context.unpack_value(builder, result, room)

        return result(a, index, values, expected), generate

    return call_method


def _argument(context: Any, builder: Any, value: Any, kind: Any) -> list[Any]:
    """The words of an `Argument` of arrays.pyx."""
    pointers, ndim = [_data_of(context, builder, kind, value), *[POINTER(None)] * 3], -1
    if isinstance(kind, types.Array):
        array, ndim = context.make_array(kind)(context, builder, value), kind.ndim
        pointers[1:] = array.meminfo, *(cgutils.alloca_once_value(builder, x) for x in (array.shape, array.strides))
    return [WORD(DTYPES.index(_dtype(kind))), WORD(ndim), *(builder.ptrtoint(each, WORD) for each in pointers)]


def _dtype(kind: Any) -> Any:
    """Of a number or an array."""
    return as_dtype(kind.dtype if isinstance(kind, types.Array) else types.unliteral(kind))


def _point_axes(a: ArrayType, index: Any) -> int:
    """How many axes the index's arrays give the result."""
    kinds = _entries(index)
    numbers = [kind.dtype if isinstance(kind, types.Array) and kind.ndim else kind for kind in kinds]
    if not (0 < len(kinds) <= a.ndim and all(isinstance(kind, types.Integer) for kind in numbers)):
        raise TypingError(f"in compiled code an index is 1 to {a.ndim} integers or arrays of integers, not {index}")
    return max(getattr(kind, "ndim", 0) for kind in kinds)


def _check_operand(a: ArrayType, ndim: int, kind: Any, is_atomic: bool) -> None:
    """`ndim` is that of what the index selects."""
    number = kind.dtype if isinstance(kind, types.Array) and ndim else kind
    if not isinstance(number, (types.Number, types.Boolean)):
        raise TypingError(f"the values must be a number{' or an array' if ndim else ''}, not {kind}")
    if is_atomic or isinstance(number, types.Complex):
        _as_typing(operators.check_operands, np.ones(1, _dtype(number)), as_dtype(a.dtype), None)


@register_jitable
def _unchanged(a: Any, values: Any) -> Any:
    return values


@functools.cache
def _packer(dtype: Any, named: int, ndim: int, negates: bool = False) -> Any:
    """A function of the array and an operand, which gives that to `_try_access`."""

    def row(a: Any, values: Any) -> Any:
        packed = np.empty(a.shape[named:], dtype)
        packed[...] = values
        return packed

    pack = register_jitable((lambda a, values: dtype(values)) if named == ndim else row)
    if negates:
        return register_jitable((lambda a, x: dtype(-pack(a, x))) if named == ndim else lambda a, x: -pack(a, x))
    return pack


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
    added = _as_typing(operators.as_addition, given, as_dtype(a.dtype))
    number, type_number = _as_typing(operators.operator_of, added, as_dtype(a.dtype))
    place = next(place for place, each in enumerate(operators.OPS) if each is given)
    return place, number | type_number << 8, operators.misses_nans(given, as_dtype(a.dtype))


@overload(len, strict=False)
def _length(a: Any) -> Any:
    return (lambda a: a.shape[0]) if isinstance(a, ArrayType) else None


@overload_attribute(ArrayType, "local", jit_options=_INLINED, strict=False)
def _get_local(a: Any) -> Any:
    return lambda a: _local(a)


@overload_attribute(ArrayType, "local_slice", jit_options=_INLINED, strict=False)
def _local_slice(a: Any) -> Any:
    return lambda a: a.local_slices[0]


@overload_method(ArrayType, "owner", jit_options=_INLINED, strict=False)
def _owner(a: Any, index: Any) -> Any:
    def owner(a: Any, index: Any) -> Any:
        rank = _try_owner(a, index)
        return rank if rank >= 0 else by_method(a, index, None, None)

    by_method = _method(OWNER, 0, types.int64, ndim := _point_axes(a, index))
    return (lambda a, index: by_method(a, index, None, None)) if ndim else owner


def _accessor(a: ArrayType, action: int, index: Any, values: Any, expected: Any = types.none, op: Any = None) -> Any:
    """A function of the array, an index, `values` and `expected`, which returns what it has fetched."""

    def access(a: Any, index: Any, values: Any, expected: Any) -> Any:
        if is_plain(values) and is_plain_guess(expected):
            rows = new_rows(a)
            if is_batched(a, index, values):
                return chosen(zero, rows)
            is_done, number = _try_access(a, action, kernel, index, cast(a, values), cast_guess(a, expected), rows)
            if is_done:
                return chosen(number, rows)
        return by_method(a, index, values, expected)

    points, named, place, kernel, misses_nans = _point_axes(a, index), len(_entries(index)), 0, -1, False
    ndim, dtype = points + a.ndim - named, as_dtype(a.dtype)
    for operand in (values, expected)[: (action != GET) + (action == SWAP)]:
        _check_operand(a, ndim, operand, is_atomic=action >= ACCUMULATE)
    if action == SWAP:
        number, type_number = _as_typing(operators.swap_of, dtype)
        kernel = number | type_number << 8
    elif action >= ACCUMULATE:
        place, kernel, misses_nans = _operator(a, op)
    has_rows = ndim and action not in (PUT, ACCUMULATE)
    by_method = _method(action, place, a.dtype, ndim if has_rows else 0)
    if points:
        return by_method
    cast = _unchanged if action == GET else _packer(a.dtype, named, a.ndim, operators.OPS[place] is np.subtract)
    cast_guess = _packer(a.dtype, named, a.ndim) if action == SWAP else _unchanged
    new_rows = register_jitable((lambda a: np.empty(a.shape[named:], dtype)) if has_rows else lambda a: None)
    chosen = register_jitable((lambda number, rows: rows) if has_rows else lambda number, rows: number)
    is_element = isinstance(index, types.Integer) and not ndim
    form = write_buffer.form_of_element(dtype, kernel)
    is_batched = register_jitable(**_INLINED)(
        (lambda a, index, values: lanes.try_append(a, form, index, cast(a, values)))
        if is_element and action in (PUT, ACCUMULATE)
        else lambda a, index, values: False
    )
    zero = dtype.type(0)
    is_plain, is_plain_guess = _plainness(a, values, misses_nans), _plainness(a, expected)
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
