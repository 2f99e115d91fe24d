from osc_rdma._core.domain cimport Domain
from osc_rdma._core.flush cimport flush
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._core.target cimport Peer, Target
from osc_rdma._system.atomics cimport Bell, fetch_add as add_to_word, i64, ring
from osc_rdma._transports.transfer cimport DONE, NEEDS_PYTHON, Transfer, holds_gil


cdef class Counters:
    cdef Domain domain
    cdef object block
    cdef object rows      # each rank's count, address, key and `visible_devices`
    cdef dict words       # by rank, once they have been needed
    cdef tuple replacing  # what `replace` needs to go on after an interrupt
    cdef bint must_cross
    cdef object watched   # the block as streams wait on it, or None

    cdef RemoteCounters words_of(self, int rank)
    cdef i64 offset(self, int rank, i64 index) except -1
    cdef int with_notification(self, Peer peer, Transfer *transfer, i64 index) except -1
    cpdef i64 value_of(self, i64 index, bint reset=*) except? -1
    cpdef i64 wait_for(self, i64 index, i64 value) except? -1
    cdef i64 wait_in_stream(self, i64 index, i64 value, stream) except? -1
    cdef int end_stream_waits(self, bint for_good) except -1


cdef inline int count_mapped(Target *target, const Transfer *transfer, char *counters) except -1 nogil:
    """Count a submitted transfer, unless its notification has travelled with it. NEEDS_PYTHON: it is not counted."""
    if not transfer.notify:
        return DONE
    if flush(target, False, holds_gil(transfer)) or counters == NULL:
        return NEEDS_PYTHON
    add_to_word(<i64 *>(counters + transfer.notify), 1)
    ring(<Bell *>counters)
    return DONE
