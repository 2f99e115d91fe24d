"""What compiled windows and arrays share: their handle, from the call's start to its end, and the calls on that.

Compiled code names our functions and holds no address, so it can be cached.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from mpi4py import MPI
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import lower_constant
from numba.core.runtime import _nrt_python
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from osc_rdma._compiled import arrays, handles, windows
from osc_rdma._datatypes import elements
from osc_rdma._system import numba_errors

PUT, GET, ACCUMULATE, FETCH, SWAP, OWNER = range(6)  # as in handles.pxd and arrays.pyx
# The members of a compiled window or array. A generator or a container may keep them past the handle's end, and then
# the word at `ticket` no longer equals `uses`.
MEMBERS = [("handle", types.voidptr), ("ticket", types.CPointer(types.int64)), ("uses", types.int64)]
WORD, POINTER = ir.IntType(64), cgutils.voidptr_t

for _name, _address in (windows.ADDRESSES | arrays.ADDRESSES | numba_errors.ADDRESSES).items():
    binding.add_symbol(_name, _address)

# The table of nrt_external.h, whose fourth and fifth functions are `acquire` and `release`.
_TABLE = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_size_t))(_nrt_python.c_helpers["get_api"])()
handles.use_keepers(_TABLE[3], _TABLE[4])
arrays.use_adapter(_nrt_python.c_helpers["adapt_ndarray_from_python"])


class HandleType(types.Type):
    """Its name has the release, because a function that another release has cached would make the wrong calls."""

    PREFIX = f"osc_rdma-{sys.modules['osc_rdma'].__version__}."

    def __init__(self, name: str) -> None:
        super().__init__(self.PREFIX + name)


@lower_constant(HandleType)
def _constant_handle(*_: Any) -> Any:
    raise TypingError("a window or an array must be an argument of compiled code, and not a global")


class OpType(types.Dummy):
    """A predefined `MPI.Op`. Each is a type of its own, so an operator costs nothing at run time."""

    def __init__(self, op_name: str) -> None:
        self.op_name = op_name
        super().__init__(f"MPI.{op_name}")


register_model(OpType)(models.OpaqueModel)


@typeof_impl.register(MPI.Op)
def _type_of_op(op: MPI.Op, _: Any) -> OpType | None:
    return OpType(elements.OPERATOR_NAMES[elements.OPERATORS.index(op)]) if op in elements.OPERATORS else None


@lower_constant(OpType)
def _constant_op(context: Any, *_: Any) -> Any:
    return context.get_dummy_value()


@unbox(OpType)
def _unbox_op(_kind: OpType, _op: Any, c: Any) -> Any:
    return NativeValue(c.context.get_dummy_value())


def unboxed(c: Any, native: Any, owner: Any, module: str) -> Any:
    """Give `native` its `MEMBERS`, from `module.handle_of(owner)`. The handle ends with the function's call."""
    api, builder = c.pyapi, c.builder
    # That module is loaded, since it has given the argument its type. An import would take some microseconds.
    loaded = by_name(builder, "PyImport_AddModule", api.pyobj, c.context.insert_const_string(builder.module, module))
    found = cgutils.alloca_once_value(builder, api.get_null_object())
    with builder.if_then(cgutils.is_not_null(builder, loaded)):
        builder.store(api.call_method(loaded, "handle_of", [owner]), found)
    native.handle = handle = builder.load(found)
    with builder.if_then(cgutils.is_not_null(builder, handle)):
        address = api.object_getattr_string(handle, "ticket")
        native.ticket = builder.bitcast(api.long_as_voidptr(address), WORD.as_pointer())
        native.uses = builder.load(native.ticket)
        api.decref(address)
        throws = api.bool_from_bool(cgutils.true_bit)
        api.object_setattr_string(handle, "throws", throws)
        api.decref(throws)
    return NativeValue(native._getvalue(), cgutils.is_null(builder, handle), lambda: api.decref(builder.load(found)))


def word(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    number = context.cast(builder, value, kind, types.int64)
    if kind == types.uint64:
        with builder.if_then(cgutils.is_neg_int(builder, number), likely=False):
            context.call_conv.return_user_exc(builder, OverflowError, ("Python int too large to convert to C long",))
    return number


def operation(builder: Any, numbers: Sequence[Any], buffers: Sequence[tuple[Any, Any] | None]) -> Any:
    """A pointer to an `Operation` of handles.pxd. Each buffer is its data and its keeper."""
    words = [WORD(each) if isinstance(each, int) else each for each in numbers]
    for buffer in buffers:
        words += [WORD(0) if each is None else builder.ptrtoint(each, WORD) for each in buffer or (None, None)]
    return builder.bitcast(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), POINTER)


def call(context: Any, builder: Any, name: str, kind: Any, owner: Any, *others: Any) -> None:
    throw_if(context, builder, call_on_handle(context, builder, name, kind, owner, *others))


def call_on_handle(context: Any, builder: Any, name: str, kind: Any, owner: Any, *others: Any) -> Any:
    """Return what the function does."""
    return by_name(builder, name, ir.IntType(32), checked(context, builder, kind, owner).handle, *others)


def checked(context: Any, builder: Any, kind: Any, owner: Any) -> Any:
    """The members of a window or an array, whose handle must not have ended."""
    native = cgutils.create_struct_proxy(kind)(context, builder, owner)
    never = cgutils.global_constant(builder, "osc_rdma_no_ticket", WORD(-1))
    ticket = builder.select(cgutils.is_null(builder, native.ticket), never, native.ticket)  # a field that was never set
    with builder.if_then(builder.icmp_signed("!=", builder.load(ticket), native.uses), likely=False):
        cause = "compiled code can use a window or an array only during the call that was given it"
        context.call_conv.return_user_exc(builder, RuntimeError, (cause,))
    return native


def by_name(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def throw_if(context: Any, builder: Any, status: Any) -> None:
    with builder.if_then(builder.icmp_signed("!=", status, status.type(0)), likely=False):
        context.call_conv.return_user_exc(builder, numba_errors.Thrown)
