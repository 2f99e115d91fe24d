"""`Win`'s operations on contiguous arrays, its flushes, its locks and notified access, in Numba."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import (
    intrinsic,
    models,
    overload_method,
    register_jitable,
    register_model,
    typeof_impl,
    unbox,
)
from numba.np.numpy_support import as_dtype

from osc_rdma._compiled import windows
from osc_rdma._compiled.handles import DTYPES, OP_NAMES
from osc_rdma._numba import calls
from osc_rdma._numba.calls import ACCUMULATE, FETCH, GET, PUT, SWAP, WORD, OpType
from osc_rdma._window.win import Win

_UNNOTIFIED = windows.UNNOTIFIED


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
    """`action` and `op` are literals. A buffer that the action doesn't have is None."""
    if not isinstance(action, types.IntegerLiteral):
        return None
    kinds = origin, compare, result
    first = next(kind for kind in kinds if kind != types.none)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        buffers = [
            None if kind == types.none else context.make_array(kind)(context, builder, value)
            for kind, value in zip(kinds, values[3:6], strict=True)
        ]
        count = next(each for each in buffers if each is not None).nitems
        for each in buffers if action.literal_value in (FETCH, SWAP) else ():
            if each is not None:
                with builder.if_then(builder.icmp_signed("!=", each.nitems, WORD(1)), likely=False):
                    context.call_conv.return_user_exc(builder, ValueError, ("expecting a single element",))
        if action.literal_value in (PUT, GET):
            number, count = 0, builder.mul(count, WORD(as_dtype(first.dtype).itemsize))
        else:
            number = DTYPES.index(as_dtype(first.dtype))
        words = action.literal_value, number, calls.word(context, builder, values[2], op), count
        pointers = [None if each is None else (each.data, each.meminfo) for each in buffers]
        rest = [calls.word(context, builder, *pair) for pair in zip(values[6:], signature.args[6:], strict=True)]
        calls.call(
            context, builder, "osc_rdma_operate", win, values[0], calls.operation(builder, words, pointers), *rest
        )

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


def _require(rank: Any, disp: Any, read: tuple[Any, ...] = (), written: tuple[Any, ...] = ()) -> None:
    """The types of a target and of an operation's buffers."""
    if not isinstance(rank, types.Integer):
        raise TypingError(f"the target's rank must be an integer, not {rank}")
    if not (disp in (None, 0, types.none) or isinstance(disp, (types.Integer, types.Omitted))):
        raise TypingError(f"in compiled code a target is a displacement, not {disp}")
    for kind in (*read, *written):
        if not isinstance(kind, types.Array):
            raise TypingError(f"in compiled code a buffer is a NumPy array, not {kind}")
        if not kind.mutable and kind in written:
            raise TypingError("a buffer that is written must not be read-only")


def _require_elements(*kinds: Any) -> None:
    if any(kind.dtype != kinds[0].dtype for kind in kinds) or as_dtype(kinds[0].dtype) not in DTYPES:
        raise TypingError(f"the buffers must have one type of number, not {[str(kind.dtype) for kind in kinds]}")


def _number_of(op: Any) -> int:
    if op is None or isinstance(op, types.Omitted):
        return 0
    if not isinstance(op, OpType) or op.op_name not in OP_NAMES:
        raise TypingError(f"op must be one of MPI's {', '.join(OP_NAMES)}, not {op}")
    return OP_NAMES.index(op.op_name)


@register_jitable(inline="always")
def _packed(array: Any) -> Any:
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError("ndarray is not contiguous")
    return array


@register_jitable
def _displacement(target: Any) -> Any:
    return 0 if target is None else target


def _require_index(index: Any) -> None:
    if not isinstance(index, (int, types.Integer, types.Omitted)):
        raise TypingError(f"a notification's index must be an integer, not {index}")


@register_jitable
def _notification(index: Any) -> Any:
    """No counter has the index that stands for none, nor the next one."""
    return type(index)(index + 1) if index == _UNNOTIFIED else index


@overload_method(WinType, "Put")
def _put(win: Any, origin: Any, target_rank: Any, target: Any = None) -> Any:
    def put(win: Any, origin: Any, target_rank: Any, target: Any = None) -> Any:
        _operate(win, PUT, 0, _packed(origin), None, None, target_rank, _displacement(target), _UNNOTIFIED)

    _require(target_rank, target, read=(origin,))
    return put


@overload_method(WinType, "Get")
def _get(win: Any, origin: Any, target_rank: Any, target: Any = None) -> Any:
    def get(win: Any, origin: Any, target_rank: Any, target: Any = None) -> Any:
        _operate(win, GET, 0, None, None, _packed(origin), target_rank, _displacement(target), _UNNOTIFIED)

    _require(target_rank, target, written=(origin,))
    return get


@overload_method(WinType, "Put_notify")
def _put_notify(win: Any, origin: Any, target_rank: Any, target: Any = None, notification_idx: Any = 0) -> Any:
    def put_notify(win: Any, origin: Any, target_rank: Any, target: Any = None, notification_idx: Any = 0) -> Any:
        index = _notification(notification_idx)
        _operate(win, PUT, 0, _packed(origin), None, None, target_rank, _displacement(target), index)

    _require_index(notification_idx)
    _require(target_rank, target, read=(origin,))
    return put_notify


@overload_method(WinType, "Get_notify")
def _get_notify(win: Any, origin: Any, target_rank: Any, target: Any = None, notification_idx: Any = 0) -> Any:
    def get_notify(win: Any, origin: Any, target_rank: Any, target: Any = None, notification_idx: Any = 0) -> Any:
        index = _notification(notification_idx)
        _operate(win, GET, 0, None, None, _packed(origin), target_rank, _displacement(target), index)

    _require_index(notification_idx)
    _require(target_rank, target, written=(origin,))
    return get_notify


@overload_method(WinType, "Accumulate")
def _accumulate(win: Any, origin: Any, target_rank: Any, target: Any = None, op: Any = None) -> Any:
    def accumulate(win: Any, origin: Any, target_rank: Any, target: Any = None, op: Any = None) -> Any:
        _operate(win, ACCUMULATE, number, _packed(origin), None, None, target_rank, _displacement(target), _UNNOTIFIED)

    _require(target_rank, target, read=(origin,))
    _require_elements(origin)
    number = _number_of(op)
    return accumulate


@overload_method(WinType, "Fetch_and_op")
def _fetch_and_op(win: Any, origin: Any, result: Any, target_rank: Any, target_disp: Any = 0, op: Any = None) -> Any:
    def fetch_and_op(win: Any, origin: Any, result: Any, target_rank: Any, target_disp: Any = 0, op: Any = None) -> Any:
        _operate(win, FETCH, number, origin, None, result, target_rank, target_disp, _UNNOTIFIED)

    _require(target_rank, target_disp, read=(origin,), written=(result,))
    _require_elements(origin, result)
    number = _number_of(op)
    return fetch_and_op


@overload_method(WinType, "Compare_and_swap")
def _compare_and_swap(win: Any, origin: Any, compare: Any, result: Any, target_rank: Any, target_disp: Any = 0) -> Any:
    def swap(win: Any, origin: Any, compare: Any, result: Any, target_rank: Any, target_disp: Any = 0) -> Any:
        _operate(win, SWAP, 0, origin, compare, result, target_rank, target_disp, _UNNOTIFIED)

    _require(target_rank, target_disp, read=(origin, compare), written=(result,))
    _require_elements(origin, compare, result)
    return swap


def _add_call(number: int, name: str, parameters: dict[str, int | None]) -> None:
    """Numba wants two functions with the method's very signature, so they are written out from the table."""
    declared = ", ".join(["win", *(key if value is None else f"{key}={value}" for key, value in parameters.items())])
    arguments = ", ".join([*parameters, "0", "0", "0"][:3])
    result = "return " if "notify" in name else ""
    names = {"_synchronise": _synchronise, "__name__": __name__}
    exec(f"def {name}({declared}): {result}_synchronise(win, {number}, {arguments})", names)
    exec(f"def choose({declared}): return {name}", names)
    overload_method(WinType, name)(names["choose"])


for _number, _call in enumerate(windows.CALLS):
    _add_call(_number, *_call)
