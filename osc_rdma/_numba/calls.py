"""What compiled windows and arrays share: their handle, from the call's start to its end, and the calls on that.

Compiled code names our functions and holds no address, so it can be cached.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir
from mpi4py import MPI
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant
from numba.core.runtime import _nrt_python
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox

from osc_rdma._compiled import arrays, handles, windows
from osc_rdma._datatypes import elements

PUT, GET, ACCUMULATE, FETCH, SWAP = range(5)  # as in handles.pxd
# The members of a compiled window or array. A generator or a container may keep them past the handle's end, and then
# the word at `ticket` no longer equals `uses`.
MEMBERS = [("handle", types.voidptr), ("ticket", types.CPointer(types.int64)), ("uses", types.int64)]
WORD, POINTER = ir.IntType(64), cgutils.voidptr_t

for _name, _address in (windows.ADDRESSES | arrays.ADDRESSES).items():
    binding.add_symbol(_name, _address)

# The table of nrt_external.h, whose fourth and fifth functions are `acquire` and `release`.
_TABLE = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_size_t))(_nrt_python.c_helpers["get_api"])()
handles.use_keepers(_TABLE[3], _TABLE[4])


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
    found = cgutils.alloca_once_value(builder, api.get_null_object())
    loaded = api.import_module(c.context.insert_const_string(builder.module, module))
    with builder.if_then(cgutils.is_not_null(builder, loaded)):
        builder.store(api.call_method(loaded, "handle_of", [owner]), found)
        api.decref(loaded)
    native.handle = handle = builder.load(found)
    with builder.if_then(cgutils.is_not_null(builder, handle)):
        address = api.object_getattr_string(handle, "ticket")
        native.ticket = builder.bitcast(api.long_as_voidptr(address), WORD.as_pointer())
        native.uses = builder.load(native.ticket)
        api.decref(address)
    _fail_if_raised(api, builder)

    def release() -> None:
        with api.err_push(keep_new=True):
            api.decref(api.call_method(handle, "check"))
        api.decref(handle)

    return NativeValue(native._getvalue(), is_error=cgutils.is_null(builder, handle), cleanup=release)


def _fail_if_raised(api: Any, builder: Any) -> None:
    """Make the function's wrapper return null if a handle has raised. Numba drops an error in `prange`, and returns."""
    if "from_native_return" in vars(api):
        return
    box, return_none = api.from_native_return, api.return_none

    def leave_if_raised(result: Any) -> None:
        with builder.if_then(cgutils.is_not_null(builder, api.err_occurred()), likely=False):
            api.decref(result)
            builder.ret(api.get_null_object())

    def checked_box(*arguments: Any) -> Any:
        with api.err_push(keep_new=True):
            result = box(*arguments)
        leave_if_raised(result)
        return result

    def checked_return_none() -> None:
        leave_if_raised(api.get_null_object())
        return_none()

    api.from_native_return, api.return_none = checked_box, checked_return_none


def word(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return context.cast(builder, value, kind, types.int64)


def operation(builder: Any, numbers: Sequence[Any], buffers: Sequence[tuple[Any, Any] | None]) -> Any:
    """A pointer to an `Operation` of handles.pxd. Each buffer is its data and its keeper."""
    words = [WORD(each) if isinstance(each, int) else each for each in numbers]
    for buffer in buffers:
        words += [WORD(0) if each is None else builder.ptrtoint(each, WORD) for each in buffer or (None, None)]
    return builder.bitcast(cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), POINTER)


def call(context: Any, builder: Any, name: str, kind: Any, owner: Any, *others: Any) -> None:
    """If it fails, leave the function. The handle has the exception, and raises it when it ends."""
    native = cgutils.create_struct_proxy(kind)(context, builder, owner)
    with builder.if_then(builder.icmp_signed("!=", builder.load(native.ticket), native.uses), likely=False):
        cause = "compiled code can use a window or an array only during the call that was given it"
        context.call_conv.return_user_exc(builder, RuntimeError, (cause,))
    arguments = [native.handle, *others]
    signature = ir.FunctionType(ir.IntType(32), [each.type for each in arguments])
    status = builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
    with builder.if_then(builder.icmp_signed("!=", status, status.type(0)), likely=False):
        # This is never raised. But Numba leaves out a loop's reference counting only if each exit looks like a `raise`.
        context.call_conv.set_static_user_exc(builder, RuntimeError)
        context.call_conv.return_exc(builder)
