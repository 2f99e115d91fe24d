# Each of these returns 0; or to a caller without the GIL, NEEDS_PYTHON: it must take the GIL, and call again.

from osc_rdma._core.target cimport Origin, Target, end_stream
from osc_rdma._system.atomics cimport acquire, fence, fence_acq_rel, i64, peek
from osc_rdma._transports.transfer cimport DONE, NEEDS_PYTHON, Mark

cdef enum:  # the steps of `flush_dirty`
    COMPLETE = 1
    REPORT = 2


cdef struct Flush:
    # Of the transfers that one target had when it began.
    Target *target
    i64 issued
    Mark mark


cdef int begin_flush(Flush *flush, Target *target, bint local, bint has_gil) except -1 nogil
cdef int push_flush(const Flush *flush, bint has_gil) except -1 nogil
cdef int finish_flush(const Flush *flush, bint has_gil) except -1 nogil
cdef int complete_transfers(Target *target, bint local, bint has_gil) except -1 nogil
cdef int report(Target *target, bint has_gil) except -1 nogil
cdef int flush_dirty(Origin *origin, bint local, int steps, bint has_gil) except -1 nogil


cdef inline void order_mapped(bint local) noexcept nogil:
    """What a flush is for mapped memory."""
    if local:
        fence_acq_rel()  # whatever this thread does next follows its copies
    else:
        fence()  # and its puts are visible by then


cdef inline int flush(Target *target, bint local, bint has_gil) except -1 nogil:
    if peek(&target.issued) != acquire(&target.reported):  # pairs with `report`
        if complete_transfers(target, local, has_gil) or report(target, has_gil):
            return NEEDS_PYTHON
    end_stream(target.origin)
    order_mapped(local)
    return DONE
