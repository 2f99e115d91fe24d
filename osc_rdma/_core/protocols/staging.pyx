"""Stage an origin's device buffers, where no kernel of its own reaches the target: a pipeline of chunks.

A chunk's source is copied out, in its stream's order; the chunk then travels as any transfer; and its result is copied
in. It passes through pinned memory, or through the target's bounce buffer on its device. Chunks are sent in order, so
accumulates stay ordered. The call only queues them. Later calls, requests and flushes move them along.
"""

from collections import deque

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.spans cimport owner_of
from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._datatypes.reduction cimport element_budget
from osc_rdma._memory.device.launches cimport launch
from osc_rdma._memory.device.streams cimport Stream, gpu_numbered, pinned
from osc_rdma._memory.device.timeline cimport Order, byte_operator
from osc_rdma._system.atomics cimport poke
from osc_rdma._transports.endpoint cimport Completion, Part, new_completion
from osc_rdma._transports.transfer cimport (
    ACCUMULATE, ORDINARY, PUT, Remote, aim_at, describe_bytes, is_contiguous, restart,
)

from mpi4py import MPI

cdef enum:
    CHUNK = 1048576
    BYTES_UNDER_WAY = 8388608
    CHUNKS_UNDER_WAY = 64
    MOST_QUEUED = 16384

cdef enum Stage:
    QUEUED
    COPYING_OUT
    SENT
    COPYING_IN
    FINISHED


@cython.final
@cython.internal
cdef class Chunk:
    cdef Stage stage
    cdef Transfer transfer  # its operands are the staged ones, once it is no longer queued
    cdef Span result, compare  # on a device, or of no bytes
    cdef list held
    cdef list copies        # the streams and tickets that this stage waits for
    cdef Completion sent
    cdef Completion caller  # or None
    cdef object mapping     # of the bounce buffer, or None
    cdef object slot

    cdef int copy(self, const Span *span, const Span *staged, bint outward) except -1:
        cdef Stream stream = gpu_numbered(span.device).stream(span.stream)
        cdef Span reached = staged[0]
        reached.device = span.device
        self.copies.append((stream, launch(
            stream, byte_operator(not outward), span, 0, NULL if outward else &reached, &reached if outward else NULL,
            NULL)))
        return 0

    cdef int stage_operand(self, Span *span, bint is_read) except -1:
        """Put packed memory in the place of a span on a device."""
        cdef Span original = span[0]
        cdef i64 address
        if not span.device:
            return 0
        if self.mapping is None:
            self.held.append(owner := pinned(gpu_numbered(span.device), span.bytes, &address))
        else:
            owner, address = self.mapping, self.mapping.bounce + self.slot * self.mapping.slot + self.mapping.shift
        contiguous(span, address, span.bytes, <PyObject *>owner)
        return self.copy(&original, span, True) if is_read else 0

    cdef bint has_copied(self) except -1:
        for stream, ticket in self.copies:
            if not (<Stream>stream).has_reached(ticket):
                return False
        return True


cdef inline void narrow(Span *span, i64 start, i64 size) noexcept:
    if span.bytes:
        span.address = span.low = span.address + start
        span.bytes, span.high = size, span.low + size


cdef void cut(Transfer *piece, const Transfer *whole, i64 done, i64 most) noexcept:
    """The next piece of a transfer: about `most` bytes if it is contiguous, and otherwise all of it."""
    piece[0] = whole[0]
    restart(piece)
    if not is_contiguous(whole) or whole.target.bytes <= most:
        return
    most = min(element_budget(whole.operator, most) if whole.kind >= ACCUMULATE else most, whole.target.bytes - done)
    narrow(&piece.target, done, most)
    narrow(&piece.source, done, most)
    narrow(&piece.result, done, most)


cdef int hand_to_agent(Peer peer, Transfer *transfer) except -1:
    """Send a transfer for device memory, with operands in host memory, as the messages that its agent takes."""
    cdef Transfer message = transfer[0]
    cdef i64 shift = transfer.aim.remote.address
    if message.kind != ACCUMULATE:
        message.kind, message.operator = ACCUMULATE, byte_operator(transfer.kind == PUT)
    message.target.address += shift
    message.target.low += shift
    message.target.high += shift
    aim_at(&message, ORDINARY, Remote(0, transfer.aim.remote.key, 0), 0, NULL)
    peer.endpoint.start(&message)
    transfer.notify = message.notify
    return 0


cdef Staging new_staging(Peer peer, Step step):
    cdef Staging staging = Staging.__new__(Staging)
    staging.peer, staging.rank, staging.progress = peer, peer.rank, (<Domain>peer.domain).team
    staging.step, staging.chunks, staging.free_slots = step, deque(), [0, 1]
    return staging


@cython.final
cdef class Staging(Endpoint):
    cdef int add(self, Transfer *transfer, mapping) except -1:
        """With a `mapping`, the transfer is contiguous and has one operand, on the GPU that maps the bounce buffer."""
        cdef Chunk chunk = None
        cdef Part part
        cdef i64 done = 0
        cdef list chunks = []
        if len(self.chunks) >= MOST_QUEUED:
            self.finish_up_to(self.chunks[0])
        while done < transfer.target.bytes:
            chunks.append(chunk := Chunk.__new__(Chunk))
            cut(&chunk.transfer, transfer, done, CHUNK if mapping is None else mapping.slot)
            done += chunk.transfer.target.bytes
            chunk.held = [owner_of(&transfer.source), owner_of(&transfer.result), owner_of(&transfer.target)]
            chunk.result, chunk.mapping, chunk.copies = chunk.transfer.result, mapping, []
            chunk.caller = <Completion>transfer.completion if transfer.completion else None
            chunk.transfer.is_staged, chunk.transfer.notify, chunk.transfer.device_compare = True, 0, NULL
        if transfer.device_compare:
            chunk.compare = transfer.device_compare[0]
            chunk.held.append(owner_of(&chunk.compare))
        elif transfer.compare:
            chunk.held.append(compare := transfer.compare[:transfer.target.bytes])
            chunk.transfer.compare = <bytes>compare
        if chunk.caller is not None:
            part = chunk.caller.add(self)
            part.request = chunk
        self.chunks.extend(chunks)
        count_updates(self, len(chunks) if transfer.kind >= ACCUMULATE else 0)
        self.pump()
        return 0

    cdef bint pump(self) except -1:
        """Move the first chunks along, without waiting for any. False if this thread is amid sending one."""
        cdef Chunk chunk
        cdef i64 index = 0, size = 0
        cdef Stage limit = FINISHED  # that the chunk before has reached
        with self.peer.fragment_lock:
            if self.peer.is_staging:
                return False
            self.peer.is_staging = True
            try:
                while index < min(len(self.chunks), <i64>CHUNKS_UNDER_WAY) and size < BYTES_UNDER_WAY:
                    chunk = self.chunks[index]
                    try:
                        advance(self, chunk, limit)
                    except MPI.Exception as error:
                        fail(self, chunk, error)
                    if chunk.stage == FINISHED and not index:
                        retire(self, self.chunks.popleft())
                        continue
                    if chunk.stage == QUEUED:
                        break
                    index, limit = index + 1, min(limit, chunk.stage)
                    size += chunk.transfer.target.bytes if chunk.mapping is None else 0
            finally:
                self.peer.is_staging = False
        return True

    cdef int finish_up_to(self, chunk) except -1:
        cdef Chunk first
        while self.pump() and self.chunks and (<Chunk>chunk).held is not None:
            first = self.chunks[0]
            try:
                for stream, ticket in tuple(first.copies):
                    (<Stream>stream).wait(ticket, self.progress)
                if first.stage == SENT:
                    first.sent.wait()
            except MPI.Exception:
                pass  # the pump will come upon it
        return 0

    cdef int complete_all(self, bint local) except -1:
        return self.finish_up_to(self.chunks[len(self.chunks) - 1]) if self.chunks else 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        if block:
            self.finish_up_to(part.request)
        else:
            self.pump()
        return (<Chunk>part.request).held is None


cdef inline void count_updates(Staging self, i64 change) noexcept:
    poke(&self.peer.target.staged_updates, self.peer.target.staged_updates + change)
    self.peer.target.is_observed = self.peer.observer is not None or self.peer.target.staged_updates


cdef int advance(Staging self, Chunk chunk, Stage limit) except -1:
    """A chunk is sent only after those before it, and asked for its completion only after theirs."""
    if chunk.stage == QUEUED and (chunk.mapping is None or self.free_slots):
        chunk.stage, chunk.slot = COPYING_OUT, None if chunk.mapping is None else self.free_slots.pop()
        chunk.stage_operand(&chunk.transfer.source, True)
        chunk.stage_operand(&chunk.transfer.result, False)
        if chunk.compare.device:
            chunk.stage_operand(&chunk.compare, True)
            chunk.transfer.compare = <const char *>chunk.compare.address
    if chunk.stage == COPYING_OUT and limit >= SENT and chunk.has_copied():
        send(self, chunk)
        chunk.stage = SENT
    if chunk.stage == SENT and limit > SENT and chunk.sent.test():
        if chunk.sent.error is not None:
            raise chunk.sent.error
        if chunk.result.device:
            chunk.copy(&chunk.result, &chunk.transfer.result, False)
        chunk.stage = COPYING_IN
    if chunk.stage == COPYING_IN and chunk.has_copied():
        chunk.stage = FINISHED
    return 0


cdef int send(Staging self, Chunk chunk) except -1:
    """After an interrupt, this goes on where it was."""
    cdef Transfer *transfer = &chunk.transfer
    cdef Transfer message
    cdef Order order
    if chunk.sent is None:
        chunk.sent = new_completion(False, self.peer.domain)
    transfer.completion = <PyObject *>chunk.sent
    if chunk.mapping is None:
        return self.step(self.peer, transfer)
    order.address, order.size = transfer.aim.remote.address + transfer.target.address, transfer.target.bytes
    order.bounce = chunk.mapping.bounce + chunk.slot * chunk.mapping.slot
    order.operator = transfer.operator if transfer.kind == ACCUMULATE else byte_operator(transfer.kind == PUT)
    describe_bytes(&message, PUT, 0, <i64>&order, sizeof(Order), NULL)  # so small a source is copied at once
    message.completion, message.aim.remote = transfer.completion, Remote(0, transfer.aim.remote.key, 0)
    hand_to_agent(self.peer, &message)
    return chunk.sent.push()


cdef int fail(Staging self, Chunk chunk, error) except -1:
    chunk.stage = FINISHED
    if chunk.caller is None:
        self.peer.late_error = self.peer.late_error or error
    elif chunk.caller.error is None:
        chunk.caller.error = error
    return 0


cdef int retire(Staging self, Chunk chunk) except -1:
    if chunk.slot is not None:
        self.free_slots.append(chunk.slot)
    count_updates(self, -(chunk.transfer.kind >= ACCUMULATE))
    chunk.held = chunk.caller = None
    return 0
