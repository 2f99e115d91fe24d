# One checked put, get or accumulate. Using it loads no module, so processes without MPI can.

from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Operator, Span
from osc_rdma._system.atomics cimport i64

cdef enum Kind:
    PUT
    GET
    ACCUMULATE


cdef struct Remote:
    # Registered memory of a target. Offsets into it are added to `address`, or sent along with `key`.
    i64 address, key
    i64 rdma_key  # see `Registration`

cdef enum:
    LENT = -1


cdef struct Transfer:
    Kind kind
    Operator operator
    Span source           # no bytes for a get, or with OP_NO_OP
    Span result           # no bytes for a put, or for an accumulate that fetches nothing
    Span target           # offsets into `remote`
    const char *compare   # packed, for OP_SWAP_IF_EQUAL, whose target is one element or has listed offsets
    Remote remote
    bint mapped           # the target has addresses here: its offsets plus `shift`
    i64 shift
    bint on_device        # the target is device memory
    PyObject *completion  # the `Completion` that follows this very transfer, or null
    i64 notify            # if not zero, the offset in `counters` of a word to increment afterwards
    Remote counters


ctypedef void (*Counting)(void *buffer) noexcept nogil


cdef struct Keeper:
    # What a caller without the GIL has in place of `result.owner`. Other callers pass null for a keeper.
    void *buffer  # null if the caller sees that the memory lasts
    Counting hold, let_go


cdef inline bint is_contiguous(const Transfer *transfer) noexcept nogil:
    return not (transfer.target.shape or transfer.source.shape or transfer.result.shape)
