"""The calls that move bytes: an endpoint for each window, target and transport, and the completions that follow them.

An endpoint's `submit` and `flush` never wait, and need no GIL. They say what they lack, and the functions at the end of
this module wait for that. Where they lack Python, `start` and `complete_all` do their work.
"""

import errno
import os

cimport cython

from osc_rdma._system.atomics cimport fence_acq_rel
from osc_rdma._system.wait cimport begin, end, pause
from osc_rdma._transports.messages.devices cimport DEVICE_ERRORS
from osc_rdma._transports.transfer cimport (
    DONE, LOCK_BUSY, LOST, NEEDS_PYTHON, NO_CREDIT, NOT_CONNECTED, ORDINARY, OUT_OF_RANGE, QUEUED, UNREACHABLE, aim_at,
    describe_bytes, holds_gil,
)

from mpi4py import MPI

from osc_rdma._memory.device import driver
from osc_rdma._system.errors import Error, lost

cdef dict LOSSES = {-1: "it closed the connection", errno.ESRCH: "its process has ended"}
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
    """What a request or a transfer waits for: its unfinished parts, and its own error.

    `domain.explain(rank, low, high)` gives the error for bytes that their target has refused. Endpoints hold the
    buffers. Any thread may wait, and a wait that is interrupted goes on when it is called again.
    """

    def __init__(self, bint local, domain):
        self.local, self.domain = local, domain

    cdef Part add(self, Endpoint endpoint):
        cdef Part part = Part.__new__(Part)
        part.mark.local = self.local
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
            if part.request is None:
                push(part.endpoint, &part.mark, True)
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
        self.transport, self.rank, self.progress = transport, rank, transport.team
        self.applies = transport.capabilities.applies

    def statistics(self):
        """For each transport that it uses: the name, and the operations, bytes and waits so far."""
        return [(self.transport.name, self.counts.operations, self.counts.bytes, self.counts.waits)]

    cdef Status submit(self, Transfer *transfer) noexcept nogil:
        """Take as much of an aimed transfer as there is room for, and keep its buffers while they are needed."""
        return NEEDS_PYTHON

    cdef void mark(self, Mark *mark) noexcept nogil:
        """Make an empty mark that of all transfers so far."""

    cdef Status flush(self, const Mark *mark, bint has_gil, Waiter *waiter) noexcept nogil:
        """Send what the mark needs, and say whether it is reached. If not, tell any `waiter` what to watch."""
        return NEEDS_PYTHON

    cdef int connect(self, Transfer *transfer) except -1 nogil:
        """Remove the reason for a NOT_CONNECTED."""
        return DONE

    cdef int start(self, Transfer *transfer) except -1:
        """Begin a transfer, waiting only for room. If it has a completion, add parts to that for its outcome."""
        cdef Waiter waiter
        cdef int status
        begin(&waiter, NULL)
        while (status := self.submit(transfer)) > QUEUED:
            if status == LOCK_BUSY:
                pause(&waiter, self.progress, self.rank)
            else:
                remove_reason(self, transfer, status)
        return follow(self, transfer) if transfer.completion else 0

    cdef int expect_complete(self) except -1:
        """A `complete_all` will follow, and perhaps those of other targets."""
        return 0

    cdef int complete_all(self, bint local) except -1:
        """Wait for all that `start` has begun."""
        return 0

    cdef bint accumulates(self, Operator operator) except -1:
        """Whether `start` takes accumulates of this type."""
        return False

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        """Move a part along, or with `block` finish it. Return whether it is finished."""
        cdef i64 low, high
        if not block and self.flush(&part.mark, True, NULL) == NO_CREDIT:
            return False
        wait_for(self, &part.mark, True)
        if part.first and self.take_rejection(part, &low, &high):
            completion.refuse(self.rank, low, high)
        return True

    cdef int descriptor(self, Part part) noexcept:
        """One that becomes readable when the part may have moved, or -1."""
        return -1

    cdef int send(self) except -1:
        """Let what is batched leave now."""
        return 0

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

    cdef bint has_rejections(self) noexcept nogil:
        """Whether `take_rejection` may find any."""
        return False

    cdef bint take_rejection(self, Part part, i64 *low, i64 *high) noexcept:
        """Report, once, bytes that the target has refused: of this part, or with None, of a transfer that had none."""
        return False

    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1:
        """An ordered signal of 1, or of `failure` if the target has refused a transfer. False if that can't be done."""
        return False

    cdef int look_up(self, Remote remote, i64 offset, Region *region, bint has_gil) except -1 nogil:
        """Ask the target for its region at `offset`, which has no size if there is none."""
        return fail(UNREACHABLE, self.rank, 0, NULL, has_gil)

    cdef int ask_for_lock(self, Remote remote, int wish, Grant *grant) except -1:
        """Have the target contend for its lock. Unless this raises, `grant` must stay until it is forgotten."""
        raise NotImplementedError

    cdef bint is_granted(self, const Grant *grant, Waiter *waiter) except -1:
        """One turn of the wait."""
        raise NotImplementedError

    cdef void forget_grant(self, const Grant *grant) noexcept:
        pass

    cdef int cancel_lock(self, Remote remote, int wish, i64 number) except -1:
        """Leave the queue, or release the lock if it has been granted. This does not wait for the target."""
        raise NotImplementedError


cdef int push(Endpoint endpoint, const Mark *mark, bint has_gil) except -1 nogil:
    """Let a mark be reached while the caller does something else. Return the flush's status."""
    cdef int status = endpoint.flush(mark, has_gil, NULL)
    if status == NEEDS_PYTHON and has_gil and not mark.local:
        flush_in_python(endpoint, mark, False)
    return status


cdef int wait_for(Endpoint endpoint, const Mark *mark, bint has_gil) except -1 nogil:
    cdef Waiter waiter
    cdef int status = DONE
    begin(&waiter, NULL)
    waiter.has_gil = has_gil
    try:
        while (status := endpoint.flush(mark, has_gil, &waiter)) == NO_CREDIT:
            if pause(&waiter, endpoint.progress, endpoint.rank):
                break
    finally:
        end(&waiter)
    if status == NEEDS_PYTHON and has_gil:
        return flush_in_python(endpoint, mark, True)
    return DONE if status == DONE else fail(status, endpoint.rank, peek(&endpoint.error), NULL, has_gil)


cdef int flush_in_python(Endpoint endpoint, const Mark *mark, bint block) except -1 with gil:
    if block:
        endpoint.complete_all(mark.local)
    else:
        endpoint.expect_complete()
    return DONE


cdef int remove_reason(Endpoint endpoint, Transfer *transfer, int status) except -1 nogil:
    """For a status of the endpoint's `submit`."""
    if status == NO_CREDIT:
        return wait_for(endpoint, &transfer.awaited, holds_gil(transfer))
    if status == NOT_CONNECTED:
        return endpoint.connect(transfer)
    return fail(status, endpoint.rank, peek(&endpoint.error), NULL, holds_gil(transfer))


cdef int fail(int status, int rank, i64 number, const Span *span, bint has_gil) except -1 nogil:
    """Raise the error of a status. `number` is the system's; or for a `span` out of range, the window's size."""
    return raise_error(status, rank, number, span) if has_gil else NEEDS_PYTHON


cdef int raise_error(int status, int rank, i64 number, const Span *span) except -1 with gil:
    if status == OUT_OF_RANGE:
        cause = f"bytes {span.low}..{span.high} lie outside rank {rank}'s window of {number} bytes"
        raise Error(MPI.ERR_RMA_RANGE, cause)
    if status == UNREACHABLE:
        raise Error(MPI.ERR_UNSUPPORTED_OPERATION, f"no allowed transport reaches ordinary memory of rank {rank}")
    if status == LOST and number >= DEVICE_ERRORS:
        raise lost(rank, f"its GPU has failed: {driver.name_of(number - DEVICE_ERRORS)}")
    if status == LOST:
        raise lost(rank, LOSSES.get(number) or os.strerror(number))
    kind = MPI.ERR_NO_MEM if number == errno.ENOMEM else MPI.ERR_OTHER
    raise Error(kind, f"the access to rank {rank} failed: {os.strerror(number)}")


cdef int follow(Endpoint endpoint, const Transfer *transfer) except -1 with gil:
    """Make the completion of a transfer that has been submitted wait for it."""
    cdef Part part
    if transfer.advance.last:
        part = (<Completion>transfer.completion).add(endpoint)
        part.first, part.mark.lane = transfer.advance.first, transfer.awaited.lane
        part.mark.numbers[part.mark.lane] = transfer.advance.last
    return DONE


cdef int flush_now(Endpoint endpoint, bint local) except -1:
    cdef Mark mark
    endpoint.mark(empty_mark(&mark, 0, local))
    wait_for(endpoint, &mark, True)
    fence_acq_rel()  # as in `Completion.wait`
    return 0


cdef int start_bytes(Endpoint endpoint, Kind kind, Remote remote, i64 offset, i64 address, i64 size,
                     PyObject *owner, Completion completion=None) except -1:
    """A put or a get of contiguous bytes, past the core."""
    cdef Transfer transfer
    describe_bytes(&transfer, kind, offset, address, size, owner)
    aim_at(&transfer, ORDINARY, remote, 0, NULL)
    transfer.completion = NULL if completion is None else <PyObject *>completion
    return endpoint.start(&transfer)
