"""`append` of write_buffer.pxd for an element of an array with one axis, within the caller's loop.

A call into the library would take longer than all the rest of such a write. Whatever this declines goes there.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from osc_rdma._numba import calls
from osc_rdma._numba.calls import POINTER, WORD

_WRITER, _FORM, _COUNT, _ROOM, _INDICES, _VALUES = range(6)  # the words of a `Lane`


@intrinsic
def try_append(_: Any, a: Any, form: Any, index: Any, value: Any) -> Any:
    """Return whether the lane is this thread's, and has taken the record. `value` has the array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        native = calls.checked(context, builder, a, given[0])
        words = builder.bitcast(native.lane, WORD.as_pointer())
        lane = [builder.gep(words, [WORD(number)]) for number in range(_VALUES + 1)]
        wanted, place = (calls.word(context, builder, given[n], signature.args[n]) for n in (1, 2))
        thread = builder.ptrtoint(calls.by_name(builder, "llvm.thread.pointer", POINTER), WORD)
        is_taken = cgutils.alloca_once_value(builder, cgutils.false_bit)
        with builder.if_then(builder.icmp_signed("==", builder.load_atomic(lane[_WRITER], "monotonic", 8), thread)):
            count = builder.load(lane[_COUNT])
            fits = builder.icmp_signed("==", builder.load(lane[_FORM]), wanted)
            fits = builder.and_(fits, builder.icmp_signed("<", count, builder.load(lane[_ROOM])))
            fits = builder.and_(fits, builder.icmp_unsigned("<", place, builder.extract_value(native.shape, 0)))
            with builder.if_then(fits, likely=True):
                for field, kind, item in ((_INDICES, types.int64, place), (_VALUES, a.dtype, given[3])):
                    items = builder.inttoptr(builder.load(lane[field]), context.get_data_type(kind).as_pointer())
                    context.pack_value(builder, kind, item, builder.gep(items, [count]))
                builder.store_atomic(builder.add(count, WORD(1)), lane[_COUNT], "release", 8)
                builder.store(cgutils.true_bit, is_taken)
        return builder.load(is_taken)

    return types.boolean(a, form, index, a.dtype), generate
