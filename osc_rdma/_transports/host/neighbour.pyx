"""The endpoint for a neighbour's ordinary memory. It alone decides whether `cma` or messages carry a transfer.

A small one is cheaper as a message to a target that waits in a window call, or in a dense run that keeps its agent
awake. Any other takes the target's processor from the program for far longer than `cma` takes ours. One of middling
size goes by messages only to a target that waits: they copy twice, but both ends work at once. Of a large one, the
target is offered a part to copy itself.
"""

cimport cython
from libc.errno cimport EFAULT, ESRCH
from libc.string cimport memcmp, memcpy
from posix.unistd cimport getpid

from osc_rdma._datatypes.layout cimport string_copy_is_slow
from osc_rdma._datatypes.reduction cimport Operands, element_budget, operate_block
from osc_rdma._memory.accumulate_lock cimport lock_stripes, stripes_of, unlock_stripes
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport exchange, i64, now, peek, poke
from osc_rdma._system.gil cimport HOLD_GIL, release_gil, take_gil_back
from osc_rdma._system.wait cimport Waiter
from osc_rdma._transports.endpoint cimport Counts, count_transfer, empty_mark
from osc_rdma._transports.host.cross_memory cimport move, move_bytes
from osc_rdma._transports.keeper cimport Kept, keep
from osc_rdma._transports.messages.active_messages cimport BULK, QUICK, ActiveMessages
from osc_rdma._transports.messages.agent cimport attend, note_large_copy
from osc_rdma._transports.messages.format cimport ACKNOWLEDGE, ONE_OFFER, PULLED, Request, Source, claim_chunk
from osc_rdma._transports.messages.link cimport (
    LinkState, claim, commit, expect, keep_until, lock_for_request, send_now, pop_rejection,
)
from osc_rdma._transports.transfer cimport (
    ACCUMULATE, DONE, FAILED, LOCK_BUSY, LOST, NO_CREDIT, NOT_CONNECTED, PUT, REGION_UNKNOWN, Mark, Status, Transfer,
    enter_region, holds_gil, is_contiguous, leave_region, local_span, restart,
)

cdef enum Way:
    UNDECIDED
    BY_CMA
    BY_MESSAGES

cdef enum:  # bytes
    LEAST_BLOCK = 4096       # a ring beats a system call on smaller blocks, which it batches
    MIDDLING_BELOW = 131072  # from here, messages gain little even where the cores share a cache
    SHARED_FROM = 524288
    CHUNK = 131072
    OFFERED_CHUNKS = 32
    ACCUMULATE_WORDS = 4096  # of one get and put

cdef enum:
    DENSE_GAP = 4000  # nanoseconds between transfers, about where the two ways break even
    DENSE = 8         # transfers in a row, which by `cma` cost as much as to wake the agent
    STREAM = 16       # transfers between two flushes, which are batched however many targets they have
    SERVE_EVERY = 32  # transfers of a stream
    SETBACK = 4       # for a longer gap; one alone doesn't end a dense run
    FEW_TURNS = 24    # of a wait, which take far less than the gap
    RECENT = 50_000   # nanoseconds, within which a target that has polled is taken to be waiting
    COPYING = 1_000_000  # and one that has begun a large copy, to be busy

cdef i64 own_pid = getpid()
cdef i64 last_used_any = 0  # of all endpoints
cdef i64 streamed = 0       # their transfers in streams


@cython.final
cdef class NeighbourEndpoint(ActiveMessages):
    """It takes over the links of `messages`. With None, `cma` carries all, and must be given no strided accumulate."""

    cdef str name
    cdef int pid
    cdef Counts copies
    # These only steer choices, so threads may lose each other's changes.
    cdef i64 is_denied, refuses_offers  # the system has come to forbid the calls: here, and at the target
    cdef i64 last_used, density
    cdef i64 polls                      # the target's, when they were last read

    def __init__(self, cma, int rank, int pid, ActiveMessages messages):
        if messages is None:
            ActiveMessages.__init__(self, cma, rank, None, 0)
        else:
            ActiveMessages.__init__(self, messages.transport, rank, messages.dial, 1 + messages.has_bulk)
        self.name, self.pid = cma.name, pid

    def statistics(self):
        own = [(self.name, self.copies.operations, self.copies.bytes, 0)]
        return ActiveMessages.statistics(self) + own if self.applies else own

    cdef Status submit(self, Transfer *transfer) noexcept nogil:
        cdef Status status
        if transfer.advance.way == UNDECIDED:
            transfer.advance.way = BY_CMA if not self.applies or self.prefers_cma(transfer) else BY_MESSAGES
            empty_mark(&transfer.awaited, QUICK)
        if transfer.advance.way == BY_CMA:
            status = self.submit_copies(transfer)
            if status != FAILED or not self.applies or peek(&self.error) == EFAULT:  # which would crash the agent
                return status
            poke(&self.is_denied, True)
            restart(transfer)
            transfer.advance.way = BY_MESSAGES
        return ActiveMessages.submit(self, transfer)

    cdef Status flush(self, const Mark *mark, bint has_gil, Waiter *waiter) noexcept nogil:
        cdef Status status = ActiveMessages.flush(self, mark, has_gil, waiter)
        if status == DONE and waiter and waiter.turns > FEW_TURNS:  # the waking of a target is no gap in a run
            self.note_use(now())
        return status

    cdef bint prefers_cma(self, Transfer *transfer) noexcept nogil:
        if peek(&self.is_denied):
            return False
        cdef i64 time = now(), gap = time - peek(&self.last_used), density = peek(&self.density)
        density = min(density + 1, 2 * DENSE) if gap < DENSE_GAP else max(density - SETBACK, 0)
        poke(&self.density, density)
        cdef bint is_in_stream = transfer.in_a_row >= STREAM and time - peek(&last_used_any) < DENSE_GAP
        self.note_use(time)
        if is_in_stream:
            poke(&streamed, peek(&streamed) + 1)
            if peek(&streamed) % SERVE_EVERY == 0:
                attend()
        if (transfer.target.shape.length if transfer.target.shape else transfer.target.bytes) < LEAST_BLOCK:
            # The processor's compare-and-swap is atomic even with the target's own stores.
            if transfer.compare or transfer.aim.control == NULL or not is_contiguous(transfer):
                return False
            if density >= DENSE or is_in_stream:
                return False
            if transfer.kind >= ACCUMULATE and (self.is_busy(QUICK) or self.is_busy(BULK)):  # it must overtake none
                return False
            return not self.is_attended()
        if transfer.kind >= ACCUMULATE or not is_contiguous(transfer):
            return transfer.kind < ACCUMULATE
        cdef i64 there = transfer.aim.remote.address + transfer.target.address, here = local_span(transfer).address
        if string_copy_is_slow(there, here) if transfer.kind == PUT else string_copy_is_slow(here, there):
            return False  # the kernel copies with such an instruction
        if transfer.target.bytes >= MIDDLING_BELOW or transfer.aim.control == NULL:
            return True
        return not ((self.has_polled() and gap < RECENT) or self.is_attended())

    cdef inline void note_use(self, i64 time) noexcept nogil:
        poke(&self.last_used, time)
        poke(&last_used_any, time)

    cdef inline bint is_attended(self) noexcept nogil:
        """Whether the target would serve a request at no cost."""
        cdef LinkState *link = self.link_of(QUICK)
        return link and link.port and peek(&link.port.is_attended)

    cdef inline bint has_polled(self) noexcept nogil:
        """Whether a thread of the target that waits in the MPI may have offered to serve since the last call."""
        cdef LinkState *link = self.link_of(QUICK)
        if link == NULL or link.port == NULL:
            return not self.has_bulk  # only a message can find out
        cdef i64 before = peek(&self.polls)
        poke(&self.polls, peek(&link.port.polls))
        return peek(&self.polls) != before

    cdef Status submit_copies(self, Transfer *transfer) noexcept nogil:
        cdef Request refused
        cdef Status status = DONE
        if transfer.advance.last:  # the target has begun the chunks from there up to `done`
            if self.is_pending(QUICK, transfer.awaited.numbers[QUICK]):
                return NO_CREDIT
            if pop_rejection(self.link_of(QUICK), -transfer.advance.first, &refused):
                transfer.advance.done = min(transfer.advance.done, transfer.advance.last)
                poke(&self.refuses_offers, True)  # the same copy from here will succeed, or say why not
            transfer.advance.last = 0
        if transfer.advance.done < transfer.target.bytes:
            status = self.copy_rest(transfer)
        if status == NO_CREDIT:  # the target is at the buffer, whatever becomes of this call
            keep_until(self.link_of(QUICK), transfer.awaited.numbers[QUICK],
                       keep(local_span(transfer).owner, transfer.keeper), holds_gil(transfer))
        elif status == DONE:
            count_transfer(&self.copies, transfer)
            self.note_use(now())
        return status

    cdef inline Status copy_rest(self, Transfer *transfer) noexcept nogil:
        cdef Status status = DONE
        cdef bint shares = (
            transfer.target.bytes >= SHARED_FROM and is_contiguous(transfer) and self.applies
            and not (self.has_bulk or self.progress.oversubscribed or peek(&self.refuses_offers))
        )
        if shares and self.link_of(QUICK) == NULL:
            return NOT_CONNECTED
        if shares:  # ranks that all copy would only do each other's halves, and wait for them
            note_large_copy(peek(&self.last_used))
            shares = peek(&self.last_used) - peek(&self.link_of(QUICK).port.copied) > COPYING
        if shares and peek(&self.link_of(QUICK).port.is_confined):  # its agent would take the core from its program
            shares = self.has_polled() or self.is_attended()
        if not enter_region(transfer):
            return REGION_UNKNOWN
        cdef void *thread = release_gil(holds_gil(transfer) and transfer.target.bytes >= HOLD_GIL)
        while status == DONE and transfer.advance.done < transfer.target.bytes:
            if transfer.kind >= ACCUMULATE:
                status = self.get_operate_put(transfer)
            elif not is_contiguous(transfer):
                status = self.note_copy(transfer, move(self.pid, transfer), transfer.target.bytes)
            elif shares and spin_lock.try_lock(&self.link_of(QUICK).offering):
                status = self.copy_with_target(transfer)
            else:
                status = self.copy_up_to(transfer, transfer.target.bytes)
        leave_region(transfer)
        take_gil_back(thread)
        return status

    cdef inline Status note_copy(self, Transfer *transfer, int error, i64 end) noexcept nogil:
        if not error:
            transfer.advance.done = end
            return DONE
        poke(&self.error, error)
        return LOST if error == ESRCH else FAILED

    cdef Status copy_up_to(self, Transfer *transfer, i64 end) noexcept nogil:
        cdef i64 done = transfer.advance.done, there = transfer.aim.remote.address + transfer.target.address + done
        cdef char *here = <char *>local_span(transfer).address + done
        return self.note_copy(transfer, move_bytes(self.pid, transfer.kind == PUT, here, there, end - done), end)

    cdef Status get_operate_put(self, Transfer *transfer) noexcept nogil:
        """The next piece of a contiguous accumulate."""
        cdef i64[ACCUMULATE_WORDS] old, new
        cdef i64 done = transfer.advance.done, offset = transfer.target.address + done
        cdef i64 size = min(transfer.target.bytes - done, element_budget(transfer.operator, sizeof(new)))
        cdef unsigned stripes = stripes_of(offset, offset + size)
        cdef Operands operands = Operands(<char *>transfer.source.address + done, transfer.compare, NULL)
        if transfer.result.bytes:
            operands.result = <char *>transfer.result.address + done
        if not lock_stripes(transfer.aim.control, stripes):
            return LOCK_BUSY
        cdef int error = move_bytes(self.pid, False, <char *>new, transfer.aim.remote.address + offset, size)
        if not error:
            memcpy(old, new, size)
            operate_block(transfer.operator, <char *>new, operands, size)
            if memcmp(old, new, size):  # a needless put could undo a store of the target's
                error = move_bytes(self.pid, True, <char *>new, transfer.aim.remote.address + offset, size)
        unlock_stripes(transfer.aim.control, stripes)
        return self.note_copy(transfer, error, done + size)

    cdef Status copy_with_target(self, Transfer *transfer) noexcept nogil:
        """We claim the next chunks from the front, and the target from the back. We await none that it hasn't begun."""
        cdef LinkState *link = self.link_of(QUICK)
        cdef i64[OFFERED_CHUNKS] numbers
        cdef Status status = DONE
        cdef i64 start = transfer.advance.done, end = min(transfer.target.bytes, start + CHUNK * OFFERED_CHUNKS)
        cdef i64 ours = 0
        cdef i64 chunks = (end - start + CHUNK - 1) // CHUNK, offer = peek(&link.slot.unclaimed) // ONE_OFFER + 1
        exchange(&link.slot.unclaimed, offer * ONE_OFFER + chunks)
        offer_chunks(link, transfer, end, chunks, offer, numbers)
        while claim_chunk(link.slot, offer):
            ours += 1
            status = status if status != DONE else self.copy_up_to(transfer, min(start + ours * CHUNK, end))
        spin_lock.unlock(&link.offering)
        if ours == chunks:
            return status
        transfer.advance.last, transfer.awaited.numbers[QUICK] = start + ours * CHUNK, numbers[ours]
        if status == DONE:
            transfer.advance.done = end
        else:  # it will fail again, once the target is done with the buffer
            poke(&self.refuses_offers, True)
        return NO_CREDIT


cdef void offer_chunks(LinkState *link, Transfer *transfer, i64 end, i64 chunks, i64 offer,
                       i64 *numbers) noexcept nogil:
    """The last half of those up to `end`, as far as there is room."""
    cdef Request *request
    cdef i64 index, at
    transfer.advance.first = 0
    for index in range(chunks - 1, (chunks - 1) // 2, -1):
        at = transfer.advance.done + index * CHUNK
        lock_for_request(link, False)
        if (request := claim(link, sizeof(Request) + sizeof(Source))) == NULL:
            break
        request.kind, request.flags, request.key = transfer.kind, PULLED | ACKNOWLEDGE, transfer.aim.remote.key
        request.offset, request.size = transfer.target.address + at, min(end - at, <i64>CHUNK)
        (<Source *>(request + 1))[0] = Source(own_pid, local_span(transfer).address + at, offer)
        transfer.advance.first = transfer.advance.first or link.sent + 1
        expect(link, Kept(NULL, NULL), 0, transfer.advance.first)
        numbers[index] = commit(link, request, False)
    send_now(link)
