"""The calls that move bytes: an endpoint for each window, target and transport, and the completions that follow them.

An endpoint starts a transfer or a flush, and adds to a completion the parts that have yet to finish. Whoever waits on
the completion drives those. So a start waits for no target; only for room, when a bounded queue is full.
"""

cimport cython

from osc_rdma._system.atomics cimport fence_acq_rel

from mpi4py import MPI

cdef object REFUSED = MPI.Exception(MPI.ERR_RMA_RANGE)


@cython.final
@cython.freelist(8)
cdef class Atomic:
    """An atomic operation on its way. It outlives an interrupted wait, so that its value is never lost."""


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Part:
    """What one endpoint has yet to do for a completion."""


@cython.final
@cython.freelist(16)
cdef class Completion:
    """What a flush, a request or a transfer waits for: its unfinished parts, and its own error.

    `domain.explain(rank, low, high)` gives the error for bytes that their target has refused. Endpoints hold the
    buffers. Any thread may wait, and a wait that is interrupted goes on when it is called again.
    """

    def __init__(self, bint local, domain):
        self.local, self.domain = local, domain

    cdef Part add(self, Endpoint endpoint):
        cdef Part part = Part.__new__(Part)
        part.endpoint, part.next, self.parts = endpoint, self.parts, part
        return part

    cdef int refuse(self, int rank, i64 low, i64 high) except -1:
        if self.error is None:
            self.error = REFUSED  # `explain` runs bytecode, during which another thread may find the part finished
            self.error = self.domain.explain(rank, low, high)
        return 0

    cdef bint may_block(self) noexcept:
        """Whether `test` may wait for a target."""
        cdef Part part = self.parts
        while part is not None and not part.may_block:
            part = part.next
        return part is not None

    cpdef int push(self) except -1:
        """Send all that the parts need, so that they finish side by side."""
        cdef Part part = self.parts
        while part is not None:
            part.endpoint.push(part, self.local)
            part = part.next
        return 0

    cpdef bint test(self) except -1:
        """Whether all parts have finished, well or with an `error`."""
        self.drive(False)
        fence_acq_rel()  # as in `wait`
        return self.parts is None

    cpdef int wait(self) except -1:
        if self.parts is not None and self.parts.next is not None:
            self.push()
        while self.parts is not None:
            self.drive(True)
        fence_acq_rel()  # an endpoint may have finished by a plain copy, which the caller's next access must follow
        if self.error is not None:
            raise self.error
        return 0

    cdef int drive(self, bint block) except -1:
        cdef Part part
        cdef bint finished = True
        while finished and self.parts is not None:
            part = self.parts
            try:
                finished = part.endpoint.drive(part, self, block)
            except MPI.Exception as error:
                if self.error is None:
                    self.error = error
            if finished and self.parts is part:  # or another thread was quicker
                self.parts = part.next
        return 0


cdef class Endpoint:
    def __init__(self, transport, int rank):
        able = transport.capabilities
        self.transport, self.rank = transport, rank
        self.applies, self.immediate, self.devices = able.applies, able.immediate, able.devices
        self.least_block = able.least_block

    cdef int start(self, Transfer *transfer) except -1:
        """Begin a transfer, and hold the owners of its buffers until it is complete.

        If it has a completion, add parts to that, and report a failure there alone.
        """
        raise NotImplementedError

    cdef int flush(self, Completion completion) except -1:
        """Add parts that finish when all transfers begun so far have."""
        return 0

    cdef int push(self, Part part, bint local) except -1:
        """Send what the part waits for, without waiting."""
        return 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        """Move a pushed part along, or with `block` push and finish it. Return whether it is finished."""
        return True

    cdef int descriptor(self, Part part) noexcept:
        """One that becomes readable when the part may have moved, or -1."""
        return -1

    cdef int send(self) except -1:
        """Let what is batched leave now."""
        return 0

    cdef bint suits(self, const Transfer *transfer) noexcept:
        """False to leave a transfer with blocks of `least_block` bytes or more to the next endpoint after all."""
        return True

    cdef bint accumulates(self, Operator operator) except -1:
        """Whether `start` takes accumulates of this type."""
        return self.applies

    cdef bint try_start(self, const Transfer *transfer, const Keeper *keeper) noexcept nogil:
        """`start`, of a contiguous transfer without a completion. False if that needs the GIL, would wait, or fails.

        A put or a get may then have moved data all the same, but has notified nobody.
        """
        return False

    cdef bint try_flush(self, bint local, bint waits) noexcept nogil:
        """Push all transfers. If it `waits`, return whether they have finished within a moment, and well."""
        return False

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        """Atomics on one endpoint take effect in the order of the calls."""
        raise NotImplementedError

    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value):
        raise NotImplementedError

    cdef i64 finish(self, Atomic atomic) except? -1:
        return atomic.old

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        """Add to a word, by the next `send` or flush. If `ordered` (only where it `applies`): after all transfers."""
        self.fetch_add(remote, offset, value)
        return 0

    cdef bint is_attended(self) noexcept nogil:
        """Whether a thread of the target waits in a window call, and so would serve a request at no cost."""
        return False

    cdef bint has_polled(self) noexcept:
        """Whether a thread of the target that waits in the MPI may have offered to serve since the last call."""
        return False

    cdef int share(self, Endpoint immediate, Transfer *transfer) except -1:
        """Do a large contiguous put or get by `immediate`, with the target's help if it has a processor to spare."""
        return immediate.start(transfer)

    cdef bint take_rejection(self, i64 *low, i64 *high) noexcept:
        """Report, once, a flushed transfer without a completion that the target refused as no longer exposed."""
        return False

    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1:
        """An ordered signal of 1, or of `failure` if the target has refused a transfer. False if that can't be done."""
        return False

    cdef bint look_up(self, Remote remote, i64 offset, Region *region) except -1:
        """Ask the target for its region at `offset`."""
        raise NotImplementedError


cdef int begin_bytes(Endpoint endpoint, Kind kind, Remote remote, i64 offset, Span local, Completion completion
                     ) except -1:
    """Start a put or a get of contiguous bytes. `completion` may be None."""
    cdef Transfer transfer
    describe_bytes(&transfer, kind, offset, local, completion)
    transfer.remote = remote
    return endpoint.start(&transfer)
