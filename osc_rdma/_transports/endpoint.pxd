from osc_rdma._datatypes.layout cimport Operator, Span
from osc_rdma._memory.table cimport Region
from osc_rdma._system.atomics cimport i64

cdef enum Kind:
    PUT
    GET
    ACCUMULATE


cdef struct Area:
    # Exposed memory of a target. Offsets into it are added to `address`, or sent along with `key`.
    i64 address, key


cdef struct Transfer:
    Kind kind
    Operator operator
    Span source          # no bytes for a get, or with OP_NO_OP
    Span result          # no bytes for a put, or for an accumulate that fetches nothing
    Span target          # offsets into `area`
    const char *compare  # packed, for OP_SWAP_IF_EQUAL, whose target is one element or has listed offsets
    Area area
    bint mapped          # the target has addresses here: its offsets plus `shift`
    i64 shift
    bint on_device       # the target is device memory, and `area.key` is the address of its region
    bint wait            # return only once the local buffers are done with
    i64 notify           # if not zero, the offset in `counters` of a word to increment afterwards
    Area counters


cdef class Atomic:
    cdef i64 old
    cdef i64 number, key


cdef class Endpoint:
    cdef readonly str name
    cdef readonly i64 operations, bytes, waits
    cdef bint applies   # the target runs accumulates, look-ups and notifications, in order
    cdef int rank

    cdef int start(self, Transfer *transfer) except -1
    cdef int share(self, Endpoint direct, Transfer *transfer) except -1
    cdef int flush(self, bint local) except -1
    cdef int ask(self, bint local) except -1
    cdef bint take_rejection(self, i64 *low, i64 *high) noexcept
    cdef Atomic fetch_add(self, Area area, i64 offset, i64 value)
    cdef Atomic compare_swap(self, Area area, i64 offset, i64 expected, i64 value)
    cdef i64 finish(self, Atomic atomic) except? -1
    cdef int signal(self, Area area, i64 offset, i64 value, bint ordered) except -1
    cdef bint signal_outcome(self, Area area, i64 offset, i64 failure) except -1
    cdef int send(self) except -1
    cdef bint look_up(self, Area area, i64 offset, Region *region) except -1


cdef inline bint is_contiguous(const Transfer *transfer) noexcept nogil:
    return not (transfer.target.shape or transfer.source.shape or transfer.result.shape)
