from osc_rdma._datatypes.layout cimport Operator, Shape, Span
from osc_rdma._system.atomics cimport i64

cdef extern from "osc_rdma/_memory/device/jobs.h" nogil:
    enum: THREADS "OSC_THREADS"
    enum: TIMELINES "OSC_TIMELINES"
    enum: AXES "OSC_AXES"
    ctypedef struct Side "osc_side":
        i64 address, size, extent, table
    ctypedef struct Entry "osc_entry":
        i64 start, offset, size, stride, child
    ctypedef struct Signal "osc_signal":
        i64 word, ticket, timeline
    ctypedef struct Job "osc_job":
        Side target, source, result
        i64 compare, bytes
        int unit, op, type, index, type_size, index_size
    ctypedef struct Copy "osc_copy":
        i64 to, source "from", size
    ctypedef struct SelectedAxis "osc_axis":
        i64 length, parts, starts, ghosts, rank_step, start, step, count, stride, picks, pick_size
    ctypedef struct SelectionJob "osc_selection":
        Job job
        i64 blocks, refused, itemsize, points, point_stride, length, lanes, ndim
        SelectedAxis[AXES] axes

cdef enum:
    NOT_READY = 600     # the driver's status
    MOST_BLOCKS = 2048  # of threads, in a kernel that loops

cdef enum:  # kernels
    COPY_LAYOUT
    COPY_LIST
    ACCUMULATE_LAYOUT
    GATHER
    SCATTER
    KERNELS

ctypedef void (*Callback)(void *argument) noexcept nogil


cdef struct Timeline:
    i64 context, stream
    const i64 *kernels
    i64 number, word  # the latter is pinned, and holds the last ticket that the stream has passed
    i64 issued, reached
    i64 checked       # when the stream last gave a sign of life


cdef struct Order:
    # For the server of device memory: an accumulate whose one operand lies in its bounce buffer.
    i64 address, size, bounce
    Operator operator


cdef int load_driver() except -1
cdef int locate(i64 address, int *kind, i64 *context, int *ordinal) noexcept nogil
cdef int context_of(i64 stream, i64 *context) noexcept nogil

cdef bint has_kernel(Operator operator) noexcept nogil
cdef Operator byte_operator(bint writes) noexcept nogil
cdef void begin_job(Job *job, Operator operator, i64 size) noexcept nogil
cdef i64 describe(Job *job, Side *side, const Span *span, i64 shift, i64 *table, i64 room) noexcept nogil

# Each returns the driver's status. After success, the work has the ticket `issued`.
cdef int run(Timeline *timeline, Job *job) noexcept nogil
cdef int run_kernel(Timeline *timeline, int kernel, void *argument, i64 blocks) noexcept nogil
cdef int run_step(Timeline *timeline, Callback callback, i64 address, i64 value) noexcept nogil

cdef int query(Timeline *timeline) noexcept nogil
cdef int poll(Timeline *timeline, i64 ticket) noexcept nogil
