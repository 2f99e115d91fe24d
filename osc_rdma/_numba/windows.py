"""`Win`'s operations on contiguous arrays, its flushes, its locks and notified access, in Numba."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, models, overload_method, register_model, typeof_impl, unbox
from numba.np.numpy_support import as_dtype

from osc_rdma._compiled import windows
from osc_rdma._compiled.handles import DTYPES, OP_NAMES
from osc_rdma._numba import calls
from osc_rdma._numba.calls import ACCUMULATE, FETCH, GET, PUT, SWAP, WORD, OpType
from osc_rdma._window.win import Win

_UNNOTIFIED = windows.UNNOTIFIED
_ORIGIN, _COMPARE, _RESULT = range(3)
_BUFFERS = {PUT: [_ORIGIN], GET: [_RESULT], ACCUMULATE: [_ORIGIN], FETCH: [_ORIGIN, _RESULT], SWAP: range(3)}


class WinType(calls.HandleType):
    def __init__(self) -> None:
        super().__init__("Win")


@register_model(WinType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: WinType) -> None:
        super().__init__(manager, kind, calls.MEMBERS)


@typeof_impl.register(Win)
def type_of(win: Win, _: Any = None) -> WinType:
    return WinType()


@unbox(WinType)
def _unbox(kind: WinType, win: Any, c: Any) -> Any:
    return calls.unboxed(c, cgutils.create_struct_proxy(kind)(c.context, c.builder), win, windows.__name__)


@intrinsic
def _operate(
    _: Any, win: Any, action: Any, op: Any, origin: Any, compare: Any, result: Any, rank: Any, disp: Any, index: Any
) -> Any:
    """`action` is a literal. A buffer that the action doesn't have is None."""
    if not isinstance(action, types.IntegerLiteral):
        return None
    kinds = {place: (origin, compare, result)[place] for place in _BUFFERS[action.literal_value]}
    is_bytes = action.literal_value in (PUT, GET)
    _require_target(rank, disp)
    dtype, op_number = _dtype_of(kinds, is_bytes), _number_of(op)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers: list[Any] = [None] * 3
        for place, kind in kinds.items():
            array = context.make_array(kind)(context, builder, values[3 + place])
            pointers[place], count = (array.data, array.meminfo), array.nitems
            if action.literal_value in (FETCH, SWAP):
                with builder.if_then(builder.icmp_signed("!=", count, WORD(1)), likely=False):
                    context.call_conv.return_user_exc(builder, ValueError, ("expecting a single element",))
            elif kind.layout == "A":
                context.compile_internal(builder, _require_packed, types.none(kind), [values[3 + place]])
        number, count = (0, builder.mul(count, WORD(dtype.itemsize))) if is_bytes else (DTYPES.index(dtype), count)
        operation = calls.operation(builder, (action.literal_value, number, op_number, count), pointers)
        rest = [
            WORD(0) if kind == types.none else calls.word(context, builder, value, kind)
            for value, kind in zip(values[6:], signature.args[6:], strict=True)
        ]
        calls.call(context, builder, "osc_rdma_operate", win, values[0], operation, *rest)

    return types.none(win, action, op, origin, compare, result, rank, disp, index), generate


@intrinsic
def _synchronise(_: Any, win: Any, number: Any, first: Any, second: Any, third: Any) -> Any:
    if not all(isinstance(each, types.Integer) for each in (first, second, third)):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        found = cgutils.alloca_once_value(builder, WORD(0))
        words = [calls.word(context, builder, *pair) for pair in zip(values[1:], signature.args[1:], strict=True)]
        calls.call(context, builder, "osc_rdma_synchronise", win, values[0], *words, found)
        return builder.load(found)

    return types.int64(win, number, first, second, third), generate


@intrinsic
def _notification(_: Any, index: Any) -> Any:
    """No counter has the index that stands for none, nor the next one."""
    if not isinstance(index, types.Integer):
        raise TypingError(f"a notification's index must be an integer, not {index}")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = calls.word(context, builder, values[0], index)
        return builder.select(builder.icmp_signed("==", word, WORD(_UNNOTIFIED)), WORD(_UNNOTIFIED + 1), word)

    return types.int64(index), generate


def _require_target(rank: Any, disp: Any) -> None:
    if not isinstance(rank, types.Integer):
        raise TypingError(f"the target's rank must be an integer, not {rank}")
    if not isinstance(disp, (types.Integer, types.NoneType)):
        raise TypingError(f"in compiled code a target is a displacement, not {disp}")


def _dtype_of(buffers: dict[int, Any], is_bytes: bool) -> Any:
    """Check the types of an operation's buffers, and return that of their elements."""
    for place, kind in buffers.items():
        if not isinstance(kind, types.Array):
            raise TypingError(f"in compiled code a buffer is a NumPy array, not {kind}")
        if place == _RESULT and not kind.mutable:
            raise TypingError("a buffer that is written must not be read-only")
    dtypes = [as_dtype(kind.dtype) for kind in buffers.values()]
    if not is_bytes and (len(set(dtypes)) > 1 or dtypes[0] not in DTYPES):
        raise TypingError(f"the buffers must have one type of number, not {list(map(str, dtypes))}")
    return dtypes[0]


def _number_of(op: Any) -> int:
    if op == types.none:
        return 0
    if not isinstance(op, OpType) or op.op_name not in OP_NAMES:
        raise TypingError(f"op must be one of MPI's {', '.join(OP_NAMES)}, not {op}")
    return OP_NAMES.index(op.op_name)


def _require_packed(array: Any) -> None:
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError("ndarray is not contiguous")


def _method(function: Callable[..., Any]) -> None:
    """Compile it for the method of its name. Numba asks a second function, with the same signature, for it."""
    overload_method(WinType, function.__name__)(functools.wraps(function)(lambda *args, **kwargs: function))


@_method
def Put(win: Any, origin: Any, target_rank: Any, target: Any = None) -> None:
    _operate(win, PUT, None, origin, None, None, target_rank, target, _UNNOTIFIED)


@_method
def Get(win: Any, origin: Any, target_rank: Any, target: Any = None) -> None:
    _operate(win, GET, None, None, None, origin, target_rank, target, _UNNOTIFIED)


@_method
def Put_notify(win: Any, origin: Any, target_rank: Any, target: Any = None, notification_idx: Any = 0) -> None:
    _operate(win, PUT, None, origin, None, None, target_rank, target, _notification(notification_idx))


@_method
def Get_notify(win: Any, origin: Any, target_rank: Any, target: Any = None, notification_idx: Any = 0) -> None:
    _operate(win, GET, None, None, None, origin, target_rank, target, _notification(notification_idx))


@_method
def Accumulate(win: Any, origin: Any, target_rank: Any, target: Any = None, op: Any = None) -> None:
    _operate(win, ACCUMULATE, op, origin, None, None, target_rank, target, _UNNOTIFIED)


@_method
def Fetch_and_op(win: Any, origin: Any, result: Any, target_rank: Any, target_disp: Any = 0, op: Any = None) -> None:
    _operate(win, FETCH, op, origin, None, result, target_rank, target_disp, _UNNOTIFIED)


@_method
def Compare_and_swap(win: Any, origin: Any, compare: Any, result: Any, target_rank: Any, target_disp: Any = 0) -> None:
    _operate(win, SWAP, None, origin, compare, result, target_rank, target_disp, _UNNOTIFIED)


def _add_call(number: int, name: str, parameters: dict[str, int | None]) -> None:
    """Numba wants a function with the method's very signature, so that is written out from the table."""
    declared = ", ".join(["win", *(key if value is None else f"{key}={value}" for key, value in parameters.items())])
    arguments = ", ".join([*parameters, "0", "0", "0"][:3])
    result = "return " if "notify" in name else ""
    names: dict[str, Any] = {"_synchronise": _synchronise, "__name__": __name__}
    exec(f"def {name}({declared}): {result}_synchronise(win, {number}, {arguments})", names)
    _method(names[name])


for _number, _call in enumerate(windows.CALLS):
    _add_call(_number, *_call)
