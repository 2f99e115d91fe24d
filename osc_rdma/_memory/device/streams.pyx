"""The program's GPUs and streams, with the work that we have put on each and the buffers that this still needs.

All of it needs the GIL, which is never let go between a launch and the noting of its ticket. Small copies wait in a
list that already has the next ticket, so any other work on their stream launches them first.
"""

from collections import deque

cimport cython
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport Cursor, rewind, unpack
from osc_rdma._memory.device.timeline cimport (
    COPY_LIST, NOT_READY, TIMELINES, begin_job, byte_operator, context_of, load_driver, poll, query, run, run_kernel,
    run_step,
)
from osc_rdma._system.atomics cimport peek
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause

from mpi4py import MPI

from osc_rdma._memory.device import driver
from osc_rdma._system.errors import Error

cdef enum:
    KEPT_STREAMS = 16
    MOST_PENDING = 512  # below the driver's own limit, at which a launch would block with the GIL

cdef enum:  # bytes of pinned memory
    SLAB = 1048576
    SMALL = 65536  # such pieces share a slab
    MOST_IN_FLIGHT = 33554432
    MOST_SPARE = 134217728

cdef list gpus = [None]  # by number; none is ever dropped
cdef dict by_context = {}, by_ordinal = {}
cdef set busy = set()    # streams, which must outlive their work
cdef list spare = []     # the size, address and context of pinned blocks: to pin costs far more than to copy
cdef i64 spare_bytes = 0
cdef Pinned slab = None


@cython.final
cdef class Gpu:
    """One CUDA context."""

    def __init__(self, i64 context):
        self.context, self.streams, self.free_timelines = context, {}, list(range(TIMELINES))
        with driver.within(context):
            self.device = int(driver.call("cuCtxGetDevice"))
        self.own_stream, self.words = driver.new_stream(context), driver.allocate_pinned(context, 64 * TIMELINES)

    cpdef int load_kernels(self) except -1:
        if not self.kernels[0]:
            kernels = driver.load_kernels(self.context, self.device)
            if not self.kernels[0]:  # or another thread was quicker
                self.kernels = kernels
        return 0

    cdef int open_timeline(self, Timeline *timeline, i64 stream) except -1:
        if not self.free_timelines:
            raise Error(MPI.ERR_OTHER, f"more than {<int>TIMELINES} streams have unfinished transfers: flush them")
        cdef i64 number = self.free_timelines.pop(), word = self.words + 64 * number
        (<i64 *>word)[0] = 0
        timeline[0] = Timeline(self.context, stream, &self.kernels[0], number, word, 0, 0, 0)
        return 0

    cdef Stream stream(self, i64 handle):
        # The legacy stream waits for each thread's default stream, and they for it. So it stands for all of them.
        handle = LEGACY_STREAM if 0 <= handle <= 2 else handle
        cdef Stream stream = self.streams.get(handle)
        if stream is None or stream.failure is not None:
            if len(self.streams) >= KEPT_STREAMS:
                self.streams = {key: each for key, each in self.streams.items() if each in busy}
            stream = Stream.__new__(Stream)
            stream.pending = deque()
            self.open_timeline(&stream.timeline, handle)
            stream.gpu = self
            self.streams[handle] = stream
        return stream


cdef Gpu gpu_numbered(int number):
    return gpus[number]


cdef Gpu gpu_of_context(i64 context):
    cdef Gpu gpu = by_context.get(context)
    if gpu is None:
        load_driver()
        gpu = by_context.setdefault(context, Gpu(context))
        if not gpu.number:
            gpu.number = len(gpus)
            gpus.append(gpu)
    return gpu


cpdef Gpu primary_gpu(int ordinal):
    """That of the context which all libraries on CUDA's runtime share."""
    if ordinal not in by_ordinal:
        load_driver()
        context = driver.call("cuDevicePrimaryCtxRetain", driver.call("cuDeviceGet", ordinal))
        by_ordinal[ordinal] = gpu_of_context(int(context))
    return by_ordinal[ordinal]


cpdef Gpu current_gpu():
    """None if this thread has no context."""
    cdef i64 context = 0
    load_driver()
    return gpu_of_context(context) if not context_of(0, &context) and context else None


@cython.final
@cython.internal
@cython.no_gc
cdef class Pinned:
    cdef tuple block
    cdef i64 address, size, used

    def __dealloc__(self):
        global spare_bytes
        spare.append(self.block)
        spare_bytes += self.size


cdef Pinned new_pinned(Gpu gpu, size):
    global spare_bytes
    for block in reversed(spare):
        if block[0] == size:
            spare.remove(block)
            spare_bytes -= size
            break
    else:
        block = size, driver.allocate_pinned(gpu.context, size), gpu.context
    cdef Pinned owner = Pinned.__new__(Pinned)
    owner.block, owner.size, owner.address = block, size, block[1]
    while spare_bytes > MOST_SPARE:
        size, address, context = spare.pop(0)
        spare_bytes -= size
        with driver.within(context):
            driver.call("cuMemFreeHost", address)
    return owner


cdef object pinned(Gpu gpu, i64 size, i64 *address):
    """Find host memory that all devices can reach, and return its owner. This may let other threads run."""
    global slab
    cdef Pinned owner = slab
    if size > SMALL:
        owner = new_pinned(gpu, 1 << (<object>(size - 1)).bit_length())
    elif owner is None or owner.used + size > SLAB:
        owner = slab = new_pinned(gpu, <i64>SLAB)
    address[0] = owner.address + owner.used
    owner.used += (size + 127) & -128  # the device caches whole lines
    return owner


@cython.final
@cython.freelist(16)
cdef class Work:
    pass


cdef Work new_work(owner):
    cdef Work work = Work.__new__(Work)
    work.held = [owner]
    return work


@cython.final
@cython.no_gc
cdef class Stream:
    """The methods that add work return its ticket. An owner also keeps the stream's handle valid."""

    def __dealloc__(self):
        if self.gpu is not None:
            self.gpu.free_timelines.append(self.timeline.number)

    cdef i64 add_copy(self, Copy copy, owner) except -1:
        self.gpu.load_kernels()
        if self.count == MOST_LISTED:
            self.push()
        if self.listing is None:
            self.listing = new_work(owner)
            busy.add(self)
        else:
            self.listing.held.append(owner)
        self.listed[self.count] = copy
        self.count += 1
        return self.timeline.issued + 1

    cdef int push(self) except -1:
        """Launch the listed copies. One alone goes as a parameter, which spares the device a read."""
        cdef Job job
        cdef i64 address = 0, bits
        cdef int room = 1, status
        while self.count > room:  # other threads may list more meanwhile
            room = self.count
            owner = pinned(self.gpu, room * sizeof(Copy), &address)
        if not self.count:
            return 0
        if self.count == 1:
            begin_job(&job, byte_operator(True), self.listed[0].size)
            job.target.address, job.source.address = self.listed[0].to, self.listed[0].source
            bits = job.unit | job.bytes | job.target.address | job.source.address
            job.unit = bits & -bits
            status = run(&self.timeline, &job)
        else:
            memcpy(<void *>address, self.listed, self.count * sizeof(Copy))
            self.listing.held.append(owner)
            status = run_kernel(&self.timeline, COPY_LIST, &address, self.count)
        work, self.listing, self.count = self.listing, None, 0
        note(self, work, status)
        return 0

    cdef i64 add_job(self, Job *job, Work work) except -1:
        self.gpu.load_kernels()
        self.push()
        return note(self, work, run(&self.timeline, job))

    cdef i64 add_kernel(self, int kernel, void *argument, i64 blocks, Work work) except -1:
        self.gpu.load_kernels()
        self.push()
        return note(self, work, run_kernel(&self.timeline, kernel, argument, blocks))

    cdef i64 add_step(self, Callback callback, i64 address, i64 value, owner) except -1:
        """See `run_step`."""
        cdef Work work = new_work(owner)
        self.push()
        return note(self, work, run_step(&self.timeline, callback, address, value))

    cdef bint has_reached(self, i64 ticket) except -1:
        """Also finish all work that has run."""
        cdef Work work
        cdef Cursor cursor
        if self.failure is not None:
            raise driver.error(*self.failure)
        if ticket > self.timeline.issued:
            self.push()
        cdef int status = poll(&self.timeline, ticket)
        if status and status != NOT_READY:
            fail(self, status, "work on the GPU")
        while self.pending and (<Work>self.pending[0]).ticket <= self.timeline.reached:
            work = self.pending.popleft()
            self.pinned_bytes -= work.pinned_bytes
            if work.result.bytes:
                rewind(&cursor, &work.result)
                unpack(&cursor, <char *>work.packed, work.result.bytes)
            work = None  # which may run any code
        if not (self.pending or self.count):
            busy.discard(self)
        return not status

    cdef int wait(self, i64 ticket, Progress progress) except -1:
        cdef Waiter waiter
        begin(&waiter, NULL)
        try:
            while not self.has_reached(ticket):
                pause(&waiter, progress, ANYONE)
        finally:
            end(&waiter)
        return 0

    cdef int make_room(self, Progress progress) except -1:
        """Before more work is added."""
        if self.pending and peek(<i64 *>self.timeline.word) >= (<Work>self.pending[0]).ticket:
            self.has_reached(0)
        while len(self.pending) >= MOST_PENDING or self.pinned_bytes >= MOST_IN_FLIGHT:
            self.wait((<Work>self.pending[0]).ticket, progress)
        return 0

    cdef int synchronize(self, Progress progress) except -1:
        """Wait for all that the program has put on the stream."""
        cdef int status = query(&self.timeline)
        if status == NOT_READY:
            return self.wait(self.add_step(NULL, 0, 0, None), progress)
        if status:
            raise driver.error(status, "work on the GPU")
        return 0


cdef i64 note(Stream self, Work work, int status) except -1:
    """Also after a failure, since a part of the work may have been enqueued."""
    work.ticket = self.timeline.issued
    self.pinned_bytes += work.pinned_bytes
    self.pending.append(work)
    busy.add(self)
    if status:
        fail(self, status, "enqueuing a transfer")
    return work.ticket


cdef int fail(Stream self, int status, str what) except -1:
    """No ticket of the stream can be trusted any more. It keeps its buffers for good, and another takes its place."""
    self.failure = status, what
    return self.has_reached(0)
