from osc_rdma._compiled.handles cimport Handle, Operation
from osc_rdma._system.atomics cimport i64

cdef extern from "<stdint.h>":
    const i64 NOT_NOTIFIED "INT64_MIN"

cdef enum Call:  # as in `CALLS`
    FLUSH, FLUSH_LOCAL, FLUSH_ALL, FLUSH_LOCAL_ALL, SYNC, LOCK, UNLOCK, LOCK_ALL, UNLOCK_ALL
    GET_NOTIFY_VALUE, RESET_NOTIFY_VALUE, WAIT_NOTIFY


cpdef Handle handle_of(win)
cdef int operate(Handle handle, const Operation *operation, i64 rank, i64 disp, i64 notification) noexcept nogil
cdef int synchronise(Handle handle, i64 call, i64 first, i64 second, i64 third, i64 *found) noexcept nogil
