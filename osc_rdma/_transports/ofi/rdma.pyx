"""The endpoint of `ofi`. Contiguous puts and gets are RDMA writes and reads; all else is messages, as in `tcp`.

So are puts and gets on memory that the target could not register. With no card the target's processor does the work
either way, and small ones are messages too, since those are batched.
"""

import errno
import os

cimport cython
from cpython.ref cimport PyObject
from libc.errno cimport ECONNABORTED
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport Span
from osc_rdma._memory.region_table cimport Region, RegionTable, contains
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, i64, peek, poke, release
from osc_rdma._system.gil cimport HOLD_GIL, release_gil, take_gil_back
from osc_rdma._system.linux cimport POLLIN
from osc_rdma._system.wait cimport Progress, Waiter, stay_awake, watch
from osc_rdma._transports.endpoint cimport (
    Completion, Part, add_to_statistic, count_transfer, empty_mark, flush_now, raise_to, start_bytes,
)
from osc_rdma._transports.keeper cimport Kept, keep, let_go
from osc_rdma._transports.messages.active_messages cimport QUICK, ActiveMessages
from osc_rdma._transports.messages.authentication cimport Block
from osc_rdma._transports.messages.format cimport LEND
from osc_rdma._transports.messages.link cimport Link, link_over_wire
from osc_rdma._transports.ofi cimport abi
from osc_rdma._transports.ofi.channels cimport (
    BEGUN, MOST_TRANSFERS, NO_ROOM, RECALLED, Channel, Outcome, Rdma, ask, begin_transfer, dial, probe, progress,
)
from osc_rdma._transports.ofi.fabric cimport Port
from osc_rdma._transports.ofi.pinning cimport Pinned, pinned_for
from osc_rdma._transports.ofi.posting cimport READ, SEGMENT, SMALL, WRITE, Fabric, Name, lock, unlock
from osc_rdma._transports.transfer cimport (
    ACCUMULATE, DONE, GET, LENT, LOCK_BUSY, LOST, NEEDS_PYTHON, NO_CREDIT, NOT_CONNECTED, PUT, QUEUED, Kind, Mark,
    Remote, Status, Transfer, holds_gil, is_contiguous, local_span, restart,
)

cdef enum:
    RDMA = 2  # a lane, beside those of the messages

cdef enum Way:
    UNDECIDED
    BY_RDMA
    BY_MESSAGES

cdef enum:  # bytes
    LEAST_IN_SOFTWARE = 32768
    LEAST_NOTIFIED = 65536  # a smaller transfer travels in one message with its notification


cdef struct Held:
    # For an unfinished write or read.
    Kept buffer, pinned


@cython.final
@cython.no_gc_clear
cdef class Connection:
    """What this process has to one other, for all windows: a link for each lane, and the writes and reads."""

    cdef Fabric *fabric
    cdef Name name
    cdef Block secret
    cdef dict links
    cdef Channel *channel  # that of the quick link, which owns it
    cdef i64 last_large    # the number of a transfer that may take long to copy
    cdef i64 watchers
    cdef Held[MOST_TRANSFERS] held  # by number
    cdef i64 released      # all transfers up to this number have finished, and hold nothing
    cdef i64 releasing     # a lock on that

    def __init__(self, Port port not None, i64 identity, bytes address, bytes secret):
        self.fabric, self.links = port.fabric, {}
        self.name.identity = identity
        memcpy(self.name.address, <char *>address, min(len(address), sizeof(self.name.address)))
        memcpy(&self.secret, <char *>secret, sizeof(Block))
        cdef Link quick = self.link(QUICK)
        self.channel = <Channel *>quick.state.stream.wire

    def __dealloc__(self):
        if self.channel:  # a provider may yet touch the buffers of unfinished transfers, so those stay
            self.release_up_to(self.channel.finished, True)

    def link(self, int lane):
        cdef Channel *channel = NULL
        if lane not in self.links:
            if lock():
                channel = dial(self.fabric, &self.name, self.secret)
                unlock()
            if channel == NULL:
                raise OSError(errno.EINVAL, "the provider does not take its address")
            self.links[lane] = link_over_wire(&channel.wire)
        return self.links[lane]

    def failure(self):
        """During a long wait: look whether the peer is still there, and say why not."""
        cdef Link link
        if lock():
            for link in self.links.values():
                probe(<Channel *>link.state.stream.wire)
            progress(self.fabric)
            unlock()
        return os.strerror(self.channel.peer.error) if self.channel.peer.error else None

    def ask_about(self, i64 identity):
        """Ask whether that neighbour of the peer's has ended. Return the last that it has said so of, or 0."""
        cdef i64 ended = 0
        if lock():
            ask(self.channel, identity)
            ended = self.channel.ended
            unlock()
        return ended

    cdef Outcome begin(self, const Rdma *rdma, Held held, i64 *number, bint has_gil) noexcept nogil:
        """Take over `held`. `number` becomes that of the newest transfer."""
        cdef Outcome outcome = NO_ROOM
        cdef i64 finished = 0
        cdef void *thread = release_gil(has_gil and rdma.size >= HOLD_GIL)
        if lock():
            if self.channel.begun - acquire(&self.released) < MOST_TRANSFERS:  # pairs with `release_up_to`
                outcome = begin_transfer(self.channel, rdma)
            number[0] = self.channel.begun
            finished = 0 if self.channel.peer.error else self.channel.finished  # those that fail finish too
            if outcome == BEGUN:
                self.held[number[0] % MOST_TRANSFERS] = held
            unlock()
        take_gil_back(thread)
        if rdma.size >= HOLD_GIL:
            poke(&self.last_large, number[0])
        if outcome != BEGUN:
            let_go_of(held, has_gil)
        self.release_up_to(finished, has_gil)  # the agent may have finished them, and this program may never wait
        return outcome

    cdef int look(self, bint has_gil) noexcept nogil:
        """Give progress, and let go of the buffers that are done with. Return an error number if the peer is lost."""
        cdef i64 finished = 0
        cdef int error = ECONNABORTED
        cdef bint may_copy = self.fabric.is_software and peek(&self.last_large) > peek(&self.released)
        cdef void *thread = release_gil(has_gil and may_copy)
        if lock():
            progress(self.fabric)
            error, finished = self.channel.peer.error, self.channel.finished
            unlock()
        take_gil_back(thread)
        if not error:
            self.release_up_to(finished, has_gil)
        return error

    cdef void release_up_to(self, i64 finished, bint has_gil) noexcept nogil:
        cdef Held held, nothing = Held(Kept(NULL, NULL), Kept(NULL, NULL))
        cdef i64 place
        while peek(&self.released) < finished:
            held = nothing
            spin_lock.lock(&self.releasing)
            if self.released < finished:  # or another thread was quicker
                place = (self.released + 1) % MOST_TRANSFERS
                held, self.held[place] = self.held[place], nothing
                release(&self.released, self.released + 1)
            spin_lock.unlock(&self.releasing)
            let_go_of(held, has_gil)


cdef inline void let_go_of(Held held, bint has_gil) noexcept nogil:
    let_go(held.pinned, has_gil)
    let_go(held.buffer, has_gil)


cdef Kept pin(Fabric *fabric, Transfer *transfer) noexcept with gil:
    """The buffer's `Pinned`; or nothing, if it is to go through the pool."""
    cdef const Span *local = local_span(transfer)
    try:
        pinned = pinned_for(fabric, local.address, local.bytes, <object>local.owner, transfer.kind == GET)
    except MemoryError:
        pinned = None
    return keep(NULL if pinned is None else <PyObject *>pinned, NULL)


@cython.final
cdef class RdmaEndpoint(ActiveMessages):
    cdef Connection connection
    cdef i64 least              # bytes of a write or a read
    cdef i64 last, last_buffer  # the numbers of the newest transfer, and of the newest that uses its buffer
    cdef RegionTable keys       # that the target has lent; one of 0 says that it has none for the region
    cdef i64 recalls            # of the channel, from before they were asked for
    cdef i64 keys_lock          # of those two

    def __init__(self, transport, int rank, Connection connection not None):
        ActiveMessages.__init__(self, transport, rank, connection.link, 2)
        self.connection, self.keys = connection, RegionTable()
        self.least = LEAST_IN_SOFTWARE if connection.fabric.is_software else 0
        self.connect_lane(QUICK)

    cdef Status submit(self, Transfer *transfer) noexcept nogil:
        cdef Rdma rdma
        cdef Status status = DONE
        if transfer.advance.way == UNDECIDED:
            transfer.advance.way = BY_MESSAGES
            if transfer.kind < ACCUMULATE and is_contiguous(transfer):
                if transfer.target.bytes >= (LEAST_NOTIFIED if transfer.notify else self.least):
                    transfer.advance.way = BY_RDMA
        empty_mark(&transfer.awaited, RDMA)
        while transfer.advance.way == BY_RDMA and transfer.advance.done < transfer.target.bytes:
            if not self.aim(transfer, &rdma):
                return NOT_CONNECTED
            if transfer.advance.way == BY_RDMA and (status := self.submit_pieces(transfer, &rdma)) != DONE:
                return status
        if transfer.advance.way == BY_MESSAGES:
            return ActiveMessages.submit(self, transfer)
        if transfer.notify:  # a message may overtake a write
            transfer.awaited.numbers[RDMA] = transfer.advance.first or peek(&self.last)
            if acquire(&self.connection.released) < transfer.awaited.numbers[RDMA]:
                return NO_CREDIT
            transfer.advance.last = transfer.advance.first = 0
            transfer.awaited.lane = QUICK
            if self.submit_notification(transfer, QUICK) != QUEUED:
                return NO_CREDIT
        transfer.advance.first = 0  # nothing is refused
        count_transfer(&self.counts, transfer)
        return QUEUED

    cdef bint aim(self, Transfer *transfer, Rdma *rdma) noexcept nogil:
        """Fill in the target's side, or turn the transfer to messages. False if a key must be borrowed first."""
        cdef const Remote *remote = &transfer.aim.remote
        cdef Region region = Region(0, transfer.target.high, remote.address, remote.rdma_key, 0)
        cdef const Region *known
        rdma.recalls = -1
        if remote.rdma_key == LENT:
            spin_lock.lock(&self.keys_lock)
            known, rdma.recalls = self.keys.overlapping(transfer.target.low, 1), self.recalls
            if known:
                region = known[0]
            spin_lock.unlock(&self.keys_lock)
            if known == NULL or rdma.recalls != peek(&self.connection.channel.recalls):
                return False
        rdma.key, rdma.remote = region.key - 1, transfer.target.address - region.base
        if self.connection.fabric.modes & abi.FI_MR_VIRT_ADDR:
            rdma.remote += region.address
        if not (region.key and contains(&region, transfer.target.low, transfer.target.high)):
            restart(transfer)
            transfer.advance.way = BY_MESSAGES
        return True

    cdef int connect(self, Transfer *transfer) except -1 nogil:
        """Borrow the key of the region at the transfer's start."""
        cdef Region region
        if transfer.awaited.lane != RDMA:
            return ActiveMessages.connect(self, transfer)
        cdef i64 recalls = peek(&self.connection.channel.recalls)
        if self.ask_for_region(transfer.aim.remote, transfer.target.low, LEND, &region, holds_gil(transfer)):
            return NEEDS_PYTHON
        spin_lock.lock(&self.keys_lock)
        if self.recalls < recalls:
            self.keys.forget()
            self.recalls = recalls
        if self.recalls == recalls and region.size:
            self.keys.remember(&region)
        if self.keys.overlapping(transfer.target.low, 1) == NULL:
            transfer.aim.remote.rdma_key = 0
        spin_lock.unlock(&self.keys_lock)
        return DONE

    cdef Status submit_pieces(self, Transfer *transfer, Rdma *rdma) noexcept nogil:
        """DONE also if the key has been recalled, and the rest must be aimed again."""
        cdef Fabric *fabric = self.connection.fabric
        cdef const Span *local = local_span(transfer)
        cdef i64 remote = rdma.remote, number = 0, done
        cdef Outcome outcome = BEGUN
        cdef Kept pinned = Kept(NULL, NULL)
        rdma.verb, rdma.is_staged, rdma.descriptor = WRITE if transfer.kind == PUT else READ, False, NULL
        if transfer.kind == PUT and local.bytes <= (SMALL if local.owner == NULL else fabric.inject_size):
            rdma.is_staged = local.owner == NULL  # it may lie on a stack, and a provider may put off even an injection
        elif fabric.registers_origin:
            if holds_gil(transfer) and transfer.advance.done % fabric.largest == 0:  # or else it has been staged so far
                pinned = pin(fabric, transfer)
            rdma.is_staged = pinned.owner == NULL
            rdma.descriptor = NULL if rdma.is_staged else (<Pinned>pinned.owner).registered.descriptor
        while (done := transfer.advance.done) < local.bytes:
            rdma.local, rdma.remote = <char *>local.address + done, remote + done
            rdma.size = min(local.bytes - done, min(<i64>SEGMENT, fabric.largest) if rdma.is_staged else fabric.largest)
            outcome = self.connection.begin(
                rdma, Held(keep(local.owner, transfer.keeper), keep(pinned.owner, NULL)), &number, holds_gil(transfer))
            if outcome == RECALLED or outcome == NO_ROOM:
                break
            raise_to(&self.last, number)
            if outcome == BEGUN:
                raise_to(&self.last_buffer, number)
            if transfer.completion and (outcome == BEGUN or not (<Completion>transfer.completion).local):
                transfer.advance.last = number
            transfer.advance.done, transfer.advance.first = done + rdma.size, number
        let_go(pinned, True)
        if outcome != NO_ROOM:
            return DONE
        transfer.awaited.numbers[RDMA] = min(peek(&self.connection.released) + 1, number)
        if peek(&self.connection.released) < number:
            return NO_CREDIT
        return LOST if self.is_lost(holds_gil(transfer)) else LOCK_BUSY  # other channels have the whole pool

    cdef bint is_lost(self, bint has_gil) noexcept nogil:
        cdef int error = self.connection.look(has_gil)
        if error:
            poke(&self.error, error)
        return error

    cdef void mark(self, Mark *mark) noexcept nogil:
        ActiveMessages.mark(self, mark)
        mark.numbers[RDMA] = peek(&self.last_buffer if mark.local else &self.last)

    cdef Status flush(self, const Mark *mark, bint has_gil, Waiter *waiter) noexcept nogil:
        cdef Status status = ActiveMessages.flush(self, mark, has_gil, waiter)
        cdef i64 before = acquire(&self.connection.released)  # pairs with the release in `release_up_to`
        if status != DONE or before >= mark.numbers[RDMA]:
            return status
        if waiter and not waiter.turns:
            add_to_statistic(&self.counts.waits, 1)
        if self.is_lost(has_gil):
            return LOST
        if waiter:
            watch(waiter, NULL, self.connection.fabric.fd, &self.connection.watchers)
            waiter.events = POLLIN
            if peek(&self.connection.released) > before:
                stay_awake(waiter)
        return DONE if acquire(&self.connection.released) >= mark.numbers[RDMA] else NO_CREDIT

    cdef int descriptor(self, Part part) noexcept:
        return -1  # the fabric's is good only after a call that readies it, which is the agent's

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        if ordered:  # a message may overtake a write
            self.wait_until(RDMA, peek(&self.last), True)
        return ActiveMessages.signal(self, remote, offset, value, ordered)

    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1:
        if acquire(&self.connection.released) < peek(&self.last):
            return False
        return ActiveMessages.signal_outcome(self, remote, offset, failure)

    def try_out(self, Progress patience not None, i64 address, i64 key, i64 rdma_key):
        """Read the first of the target's two words, write it to the second, and return both as a message finds them."""
        cdef bytearray words = bytearray(16)
        self.progress, self.least = patience, 0
        self.exchange(GET, Remote(address, key, rdma_key), 0, words, 8)
        self.exchange(PUT, Remote(address, key, rdma_key), 8, words, 8)
        self.exchange(GET, Remote(address, key, 0), 0, words, 16)
        return bytes(words)

    cdef int exchange(self, Kind kind, Remote remote, i64 offset, bytearray buffer, i64 size) except -1:
        start_bytes(self, kind, remote, offset, <i64><char *>buffer, size, <PyObject *>buffer)
        return flush_now(self, False)
