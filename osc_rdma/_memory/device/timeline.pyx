"""Work on a CUDA stream, for callers without the GIL: describing it, enqueuing it, and learning that it has run.

Each piece of work has a ticket, which the stream stores in pinned memory once that work can be seen by all. So a wait
reads a word, like any other of ours, and calls the driver only now and then, to learn of a failure. One thread at a
time may use a timeline. It needs no current context, and leaves the thread's as it was.
"""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_REPLACE, TYPE_NONE, Branch, Run
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._system.atomics cimport acquire, now

from mpi4py import MPI

from osc_rdma._memory.device import driver
from osc_rdma._system.errors import Error

cdef extern from "osc_rdma/_datatypes/kernels.h":
    enum: TYPE_u1, TYPE_long, TYPE_quad, TYPE_clong, TYPE_cquad

cdef enum:
    CHECK_EVERY = 100_000_000  # nanoseconds
    # Bytes of a contiguous copy from which the driver's own is worth a second call: aligned to 16 bytes, and not.
    LARGE = 4194304
    LARGE_UNALIGNED = 65536

cdef enum:  # attributes of a pointer
    CONTEXT = 1
    MEMORY_TYPE = 2
    DEVICE_ORDINAL = 9

# The bindings' own C functions. Handles and device addresses are all 64-bit words.
cdef int (*cuCtxGetCurrent)(i64 *context) noexcept nogil
cdef int (*cuCtxPushCurrent)(i64 context) noexcept nogil
cdef int (*cuCtxPopCurrent)(i64 *context) noexcept nogil
cdef int (*cuStreamGetCtx)(i64 stream, i64 *context) noexcept nogil
cdef int (*cuStreamQuery)(i64 stream) noexcept nogil
cdef int (*cuStreamWaitValue64)(i64 stream, i64 address, i64 value, unsigned flags) noexcept nogil
cdef int (*cuStreamWriteValue64)(i64 stream, i64 address, i64 value, unsigned flags) noexcept nogil
cdef int (*cuMemcpyAsync)(i64 to, i64 source, size_t size, i64 stream) noexcept nogil
cdef int (*cuLaunchHostFunc)(i64 stream, Callback callback, void *argument) noexcept nogil
cdef int (*cuLaunchKernel)(i64 kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
                           i64 stream, void **parameters, void **extra) noexcept nogil
cdef int (*cuPointerGetAttributes)(unsigned count, int *attributes, void **values, i64 address) noexcept nogil


cdef int bind(void *pointer, str name) except -1:
    capsule = driver.api("cydriver").__pyx_capi__[name]
    (<void **>pointer)[0] = PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))
    return 0


cdef int load_driver() except -1:
    """Before any other function here."""
    if cuPointerGetAttributes == NULL:
        if not driver.exists():
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "this host has no CUDA driver")
        driver.call("cuDriverGetVersion")  # the bindings load the driver at their first call, with the GIL
        bind(&cuCtxGetCurrent, "cuCtxGetCurrent")
        bind(&cuCtxPushCurrent, "cuCtxPushCurrent")
        bind(&cuCtxPopCurrent, "cuCtxPopCurrent")
        bind(&cuStreamGetCtx, "cuStreamGetCtx")
        bind(&cuStreamQuery, "cuStreamQuery")
        bind(&cuStreamWaitValue64, "cuStreamWaitValue64")
        bind(&cuStreamWriteValue64, "cuStreamWriteValue64")
        bind(&cuMemcpyAsync, "cuMemcpyAsync")
        bind(&cuLaunchHostFunc, "cuLaunchHostFunc")
        bind(&cuLaunchKernel, "cuLaunchKernel")
        bind(&cuPointerGetAttributes, "cuPointerGetAttributes")
    return 0


cdef int locate(i64 address, int *kind, i64 *context, int *ordinal) noexcept nogil:
    """A pointer's `CUmemorytype`, which is 0 if the driver doesn't know it, and its owner."""
    cdef int[3] attributes = [MEMORY_TYPE, CONTEXT, DEVICE_ORDINAL]
    cdef void *values[3]
    values[0], values[1], values[2] = kind, context, ordinal
    kind[0] = context[0] = ordinal[0] = 0
    return cuPointerGetAttributes(3, attributes, values, address)


cdef int context_of(i64 stream, i64 *context) noexcept nogil:
    """Of stream 0, this is the thread's current one, which may be 0."""
    return cuStreamGetCtx(stream, context) if stream else cuCtxGetCurrent(context)


cdef bint has_kernel(Operator operator) noexcept nogil:
    """A GPU has no floats wider than 64 bits."""
    if operator.index in (TYPE_long, TYPE_quad):
        return False
    return operator.type not in (TYPE_long, TYPE_quad, TYPE_clong, TYPE_cquad)


cdef Operator byte_operator(bint writes) noexcept nogil:
    """The accumulate that a put or a get is."""
    return Operator(OP_REPLACE if writes else OP_NO_OP, TYPE_u1, TYPE_NONE)


cdef void begin_job(Job *job, Operator operator, i64 size) noexcept nogil:
    memset(job, 0, sizeof(Job))
    job.bytes, job.unit, job.op, job.type, job.index = size, 16, operator.op, operator.type, operator.index
    job.type_size = element_size(Operator(0, operator.type, TYPE_NONE))
    job.index_size = element_size(operator) - job.type_size


cdef i64 flatten(const Shape *root, i64 *table, i64 room, i64 *bits) noexcept nogil:
    """Write a shape as jobs.h has it, breadth first. Until its turn, a node holds only its shape's address."""
    cdef const Shape *shape
    cdef const Branch *branch
    cdef Entry *entry
    cdef Run run
    cdef i64 node = 0, used = node_size(root), index, start
    if used > room:
        return -1
    table[0] = <i64>root
    while node < used:
        shape, entry, start = <const Shape *>table[node], <Entry *>&table[node + 2], 0
        table[node], table[node + 1] = shape.blocks, shape.length if shape.offsets else 0
        bits[0] |= table[node + 1]
        for index in range(shape.blocks):
            if shape.offsets:
                table[node + 2 + index] = shape.offsets[index]
                bits[0] |= shape.offsets[index]
            elif shape.runs:
                run = shape.runs[index]
                entry[index] = Entry(start, run.offset, run.length, run.stride, 0)
                bits[0] |= run.offset | run.length | run.stride * (run.count > 1)
                start += run.length * run.count
            else:
                branch = &shape.branches[index]
                entry[index] = Entry(branch.start, branch.offset, branch.shape.size, branch.stride, used)
                bits[0] |= branch.offset | branch.stride * (branch.count > 1)
                if index and branch.shape == shape.branches[index - 1].shape:
                    entry[index].child = entry[index - 1].child
                elif used + node_size(branch.shape) > room:
                    return -1
                else:
                    table[used] = <i64>branch.shape
                    used += node_size(branch.shape)
        node += node_size(shape)
    return used


cdef inline i64 node_size(const Shape *shape) noexcept nogil:
    return 2 + shape.blocks * (1 if shape.offsets else <i64>(sizeof(Entry) // sizeof(i64)))


cdef i64 describe(Job *job, Side *side, const Span *span, i64 shift, i64 *table, i64 room) noexcept nogil:
    """Make a span one side of a job. Return how many words of `table` that takes, or -1 if it lacks the `room`."""
    cdef const Shape *shape = span.shape
    cdef i64 bits = 0, words = 0
    side[0] = Side(span.address + shift, 0, 0, 0)
    if shape and shape.runs and shape.blocks == 1 and (shape.runs.count == 1 or span.bytes <= shape.size):
        side.address += shape.runs.offset
        side.size, side.extent = shape.runs.length, shape.extent if shape.runs.count == 1 else shape.runs.stride
    elif shape:
        side.size, side.extent, side.table = shape.size, shape.extent, <i64>table
        words = flatten(shape, table, room, &bits)
    bits |= job.unit | span.bytes | side.address | side.size | side.extent * (span.bytes > side.size)
    job.unit = bits & -bits
    return words


cdef inline int enter(const Timeline *timeline, bint *has_pushed) noexcept nogil:
    cdef i64 current = 0
    cdef int status = cuCtxGetCurrent(&current)
    has_pushed[0] = not status and current != timeline.context and not (status := cuCtxPushCurrent(timeline.context))
    return status


cdef inline int leave(bint has_pushed, int status) noexcept nogil:
    cdef i64 popped
    if has_pushed:
        cuCtxPopCurrent(&popped)
    return status


cdef inline int issue(Timeline *timeline, int status) noexcept nogil:
    if not status:
        timeline.issued, timeline.checked = timeline.issued + 1, now()
    return status


cdef inline int store_ticket(Timeline *timeline) noexcept nogil:
    """The driver puts a system-wide fence before the store."""
    return issue(timeline, cuStreamWriteValue64(timeline.stream, timeline.word, timeline.issued + 1, 0))


cdef int run_kernel(Timeline *timeline, int kernel, void *argument, i64 blocks) noexcept nogil:
    cdef Signal signal = Signal(timeline.word, timeline.issued + 1, timeline.number)
    cdef void *parameters[2]
    cdef bint has_pushed
    parameters[0], parameters[1] = argument, &signal
    cdef int status = enter(timeline, &has_pushed) or cuLaunchKernel(
        timeline.kernels[kernel], blocks, 1, 1, THREADS, 1, 1, 0, timeline.stream, parameters, NULL)
    return leave(has_pushed, issue(timeline, status))


cdef int run(Timeline *timeline, Job *job) noexcept nogil:
    """This uses up the job. To replace or to fetch single bytes is to copy them."""
    cdef i64 step = job.type_size + job.index_size
    cdef bint copies = step == 1 and (job.op == OP_NO_OP or (job.op == OP_REPLACE and not job.result.address))
    cdef bint has_pushed
    cdef int status
    if copies and job.op == OP_NO_OP:
        job.source = job.target
        job.target = job.result
    if copies and not (job.target.size or job.source.size) and job.bytes >= (
        <i64>LARGE if job.unit == 16 else <i64>LARGE_UNALIGNED
    ):
        status = enter(timeline, &has_pushed) or cuMemcpyAsync(
            job.target.address, job.source.address, job.bytes, timeline.stream)
        return leave(has_pushed, status or store_ticket(timeline))
    cdef i64 blocks = (job.bytes // (job.unit if copies else step) + THREADS - 1) // THREADS
    return run_kernel(timeline, COPY_LAYOUT if copies else ACCUMULATE_LAYOUT, job, min(blocks, <i64>MOST_BLOCKS))


cdef int run_step(Timeline *timeline, Callback callback, i64 address, i64 value) noexcept nogil:
    """Have the stream call back with `address`; or wait until the word there is `value` or more; or do neither."""
    cdef bint has_pushed
    cdef int status = enter(timeline, &has_pushed)
    if not status and callback:
        status = cuLaunchHostFunc(timeline.stream, callback, <void *>address)
    elif not status and address:
        status = cuStreamWaitValue64(timeline.stream, address, value, 0)
    return leave(has_pushed, status or store_ticket(timeline))


cdef int query(Timeline *timeline) noexcept nogil:
    """Whether the stream is idle, with the program's work too."""
    cdef bint has_pushed
    cdef int status = enter(timeline, &has_pushed) or cuStreamQuery(timeline.stream)
    timeline.checked = now()
    if not status:
        timeline.reached = timeline.issued
    return leave(has_pushed, status)


cdef int poll(Timeline *timeline, i64 ticket) noexcept nogil:
    """0 once the stream has passed a ticket that has been issued; NOT_READY; or its failure."""
    timeline.reached = max(timeline.reached, acquire(<i64 *>timeline.word))  # pairs with the device's fence
    if timeline.reached >= ticket:
        return 0
    return query(timeline) if now() - timeline.checked > CHECK_EVERY else NOT_READY
