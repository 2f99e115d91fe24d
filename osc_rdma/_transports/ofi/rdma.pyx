"""The endpoint of `ofi`. Contiguous puts and gets are RDMA writes and reads; all else is messages, as in `tcp`.

So are puts and gets on memory that the target could not register. With no card the target's processor does the work
either way, and small ones are messages too, since those are batched.
"""

import errno
import os
from collections import deque

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._memory.region_table cimport Region, RegionTable, contains
from osc_rdma._system.atomics cimport acquire, i64, peek, poke, release
from osc_rdma._system.linux cimport POLLIN
from osc_rdma._system.wait cimport Progress, Waiter, begin, end, pause, stay_awake
from osc_rdma._transports.endpoint cimport Completion, Part, add_to_statistic, begin_bytes, flush_now
from osc_rdma._transports.messages.active_messages cimport QUICK, ActiveMessages
from osc_rdma._transports.messages.authentication cimport Block
from osc_rdma._transports.messages.format cimport LEND
from osc_rdma._transports.messages.link cimport Link, link_over_wire
from osc_rdma._transports.ofi cimport abi
from osc_rdma._transports.ofi.channels cimport (
    BEGUN, NO_ROOM, RECALLED, Channel, Outcome, Rdma, ask, begin_transfer, dial, probe, progress,
)
from osc_rdma._transports.ofi.fabric cimport Port
from osc_rdma._transports.ofi.pinning cimport Pinned, pinned_for
from osc_rdma._transports.ofi.posting cimport READ, SEGMENT, WRITE, Fabric, Name, lock, unlock
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, LENT, PUT, Keeper, Kind, Remote, Transfer, is_contiguous

from osc_rdma._system.errors import lost

cdef enum:
    RDMA = 2  # a lane, beside those of the messages

cdef enum:  # bytes
    LEAST_IN_SOFTWARE = 32768
    LEAST_NOTIFIED = 65536  # a smaller transfer travels in one message with its notification
    HOLD_GIL = 65536

cdef enum:
    MOST_KEYS = 65536

cdef list abandoned = []  # buffers that a provider may yet touch, though their connection is gone


@cython.final
@cython.no_gc_clear
cdef class Connection:
    """What this process has to one other, for all windows: a link for each lane, and the writes and reads."""

    cdef Fabric *fabric
    cdef Name name
    cdef Block secret
    cdef dict links
    cdef Channel *channel  # that of the quick link, which owns it
    cdef object held       # of unfinished transfers, oldest first: the number, the buffer's owner and its registration
    cdef i64 last_large    # the number of one that may take long to copy

    def __init__(self, Port port not None, i64 identity, bytes address, bytes secret):
        self.fabric, self.links, self.held = port.fabric, {}, deque()
        self.name.identity = identity
        memcpy(self.name.address, <char *>address, min(len(address), sizeof(self.name.address)))
        memcpy(&self.secret, <char *>secret, sizeof(Block))
        cdef Link quick = self.link(QUICK)
        self.channel = <Channel *>quick.state.stream.wire

    def __dealloc__(self):
        if self.held and self.channel.finished < self.channel.begun:
            abandoned.append(self.held)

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

    cdef Outcome try_to_begin(self, const Rdma *rdma, i64 *number) noexcept nogil:
        cdef Outcome outcome = NO_ROOM
        if lock():
            outcome = begin_transfer(self.channel, rdma)
            number[0] = self.channel.begun
            unlock()
        return outcome

    cdef i64 look(self) noexcept nogil:
        """Return the number up to which all transfers have finished, or -1 if the peer is lost."""
        cdef i64 finished = -1
        if lock():
            progress(self.fabric)
            finished = -1 if self.channel.peer.error else self.channel.finished
            unlock()
        return finished

    cdef bint holds_finished(self) except -1:
        """Only a hint, as it takes no lock."""
        return self.held and <i64>self.held[0][0] <= peek(&self.channel.finished)

    cdef i64 finished(self, int rank) except -1:
        """Give progress, and let go of the buffers that are done with."""
        cdef i64 finished
        if self.fabric.is_software and self.last_large > peek(&self.channel.finished):
            with nogil:
                finished = self.look()
        else:
            finished = self.look()
        if finished < 0:
            raise lost(rank, os.strerror(self.channel.peer.error or errno.ECONNABORTED))
        while self.held and <i64>self.held[0][0] <= finished:
            self.held.popleft()
        return finished


@cython.final
cdef class RdmaEndpoint(ActiveMessages):
    cdef Connection connection
    cdef i64 least                # bytes of a write or a read
    cdef i64 last, last_buffer    # the numbers of the newest transfer, and of the newest that uses its buffer
    cdef i64 done                 # all up to this number are known to have finished; `try_flush` acquires it
    cdef RegionTable keys         # that the target has lent; one of 0 says that it has none for the region
    cdef i64 recalls              # of the channel, from before they were asked for

    def __init__(self, transport, int rank, Connection connection not None):
        ActiveMessages.__init__(self, transport, rank, connection.link, 2)
        self.connection = connection
        self.least = LEAST_IN_SOFTWARE if connection.fabric.is_software else 0

    cdef inline bint suits_rdma(self, const Transfer *transfer) noexcept nogil:
        cdef i64 least = LEAST_NOTIFIED if transfer.notify else self.least
        return transfer.kind != ACCUMULATE and transfer.target.bytes >= least and is_contiguous(transfer)

    cdef bint try_start(self, const Transfer *transfer, const Keeper *keeper) noexcept nogil:
        """Registrations and keys are Python objects. So a caller without the GIL sends small ones as messages."""
        return (keeper or not self.suits_rdma(transfer)) and ActiveMessages.try_start(self, transfer, keeper)

    cdef bint try_flush(self, bint local, bint waits) noexcept nogil:
        return peek(&self.last) <= acquire(&self.done) and ActiveMessages.try_flush(self, local, waits)

    cdef int start(self, Transfer *transfer) except -1:
        cdef Rdma rdma
        if self.suits_rdma(transfer):
            while self.aim(transfer, &rdma):
                if self.move(transfer, &rdma):
                    return self.notify(transfer) if transfer.notify else 0
        return ActiveMessages.start(self, transfer)

    cdef bint aim(self, const Transfer *transfer, Rdma *rdma) except -1:
        """Fill in the target's side. False if it has no key."""
        cdef bint is_virtual = self.connection.fabric.modes & abi.FI_MR_VIRT_ADDR
        cdef Region region
        if transfer.remote.rdma_key != LENT:
            rdma.remote = transfer.target.address + (transfer.remote.address if is_virtual else 0)
            rdma.key, rdma.recalls = transfer.remote.rdma_key - 1, -1
            return transfer.remote.rdma_key != 0
        if not self.borrow(transfer, &region, &rdma.recalls):
            return False
        rdma.remote = transfer.target.address - region.base + (region.address if is_virtual else 0)
        rdma.key = region.key - 1
        return region.key and contains(&region, transfer.target.low, transfer.target.high)

    cdef bint borrow(self, const Transfer *transfer, Region *region, i64 *recalls) except -1:
        """Find the region at the transfer's start with its key, and the count of recalls at which that is good."""
        cdef const Region *known
        recalls[0] = peek(&self.connection.channel.recalls)
        if self.keys is None or self.recalls != recalls[0] or self.keys.size >= MOST_KEYS:
            self.keys, self.recalls = RegionTable(), recalls[0]
        cdef RegionTable keys = self.keys  # another thread may replace it during the wait
        known = keys.overlapping(transfer.target.low, 1)
        if known:
            region[0] = known[0]
            return True
        if not self.ask_for_region(transfer.remote, transfer.target.low, LEND, region):
            return False
        while (known := keys.overlapping(region.base, region.size)) != NULL:
            keys.remove(known.base)
        keys.insert(region)
        return True

    cdef bint move(self, const Transfer *transfer, Rdma *rdma) except -1:
        """False if the key has been recalled, and the transfer must be begun again."""
        cdef Fabric *fabric = self.connection.fabric
        cdef const Span *local = &transfer.source if transfer.kind == PUT else &transfer.result
        cdef i64 left = local.bytes, number = 0
        cdef bint is_injected = transfer.kind == PUT and left <= fabric.inject_size, uses_buffer = False
        cdef Outcome outcome
        cdef Pinned pinned = None
        rdma.verb, rdma.local = WRITE if transfer.kind == PUT else READ, <char *>local.address
        rdma.is_staged = False
        if self.connection.holds_finished():  # the agent has finished them, and this program may never wait
            self.connection.finished(self.rank)
        if fabric.registers_origin and not is_injected:
            pinned = pinned_for(fabric, local.address, left, <object>local.owner, transfer.kind == GET)
            rdma.is_staged = pinned is None
        rdma.descriptor = NULL if pinned is None else pinned.registered.descriptor
        while left:
            rdma.size = min(left, min(<i64>SEGMENT, fabric.largest) if rdma.is_staged else fabric.largest)
            outcome = self.begin_piece(rdma, &number)
            if outcome == RECALLED:
                return False
            poke(&self.last, max(self.last, number))
            if outcome == BEGUN:
                self.connection.held.append((number, <object>local.owner, pinned))
                self.last_buffer, uses_buffer = max(self.last_buffer, number), True
            left -= rdma.size
            rdma.local += rdma.size
            rdma.remote += rdma.size
        if transfer.completion and (uses_buffer or not (<Completion>transfer.completion).local):
            self.add_part(<Completion>transfer.completion, self.last)
        return True

    cdef Outcome begin_piece(self, const Rdma *rdma, i64 *number) except NO_ROOM:
        cdef Connection connection = self.connection
        cdef Waiter waiter
        cdef Outcome outcome
        begin(&waiter, NULL)
        waiter.fd, waiter.events = connection.fabric.fd, POLLIN
        try:
            while True:
                if rdma.size < HOLD_GIL:
                    outcome = connection.try_to_begin(rdma, number)
                else:
                    with nogil:
                        outcome = connection.try_to_begin(rdma, number)
                    connection.last_large = number[0]
                if outcome != NO_ROOM:
                    return outcome
                self.step(&waiter)
        finally:
            end(&waiter)

    cdef int step(self, Waiter *waiter) except -1:
        cdef i64 finished = self.connection.finished(self.rank)
        if finished <= self.done:
            return pause(waiter, self.progress, self.rank)
        release(&self.done, finished)
        stay_awake(waiter)
        return 0

    cdef int wait_until_done(self, i64 number) except -1:
        cdef Waiter waiter
        add_to_statistic(&self.waits, self.done < number)
        begin(&waiter, NULL)
        waiter.fd, waiter.events = self.connection.fabric.fd, POLLIN
        try:
            while self.done < number:
                self.step(&waiter)
        finally:
            end(&waiter)
        return 0

    cdef int notify(self, const Transfer *transfer) except -1:
        self.signal(transfer.counters, transfer.notify, 1, True)
        return self.send()

    cdef int add_part(self, Completion completion, i64 number) except -1:
        cdef Part part = completion.add(self)
        part.lane, part.last = RDMA, number
        return 0

    cdef int flush(self, Completion completion) except -1:
        cdef i64 number = self.last_buffer if completion.local else self.last
        if number > self.done:
            self.add_part(completion, number)
        return ActiveMessages.flush(self, completion)

    cdef int push(self, Part part, bint local) except -1:
        return 0 if part.lane == RDMA else ActiveMessages.push(self, part, local)

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        if part.lane != RDMA:
            return ActiveMessages.drive(self, part, completion, block)
        if block:
            self.wait_until_done(part.last)
        elif self.done < part.last:
            release(&self.done, max(self.connection.finished(self.rank), self.done))
        return self.done >= part.last

    cdef int descriptor(self, Part part) noexcept:
        return -1  # the fabric's is good only after a call that readies it, which is the agent's

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        if ordered:  # a message may overtake a write
            self.wait_until_done(self.last)
        return ActiveMessages.signal(self, remote, offset, value, ordered)

    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1:
        return self.done >= self.last and ActiveMessages.signal_outcome(self, remote, offset, failure)

    def try_out(self, Progress patience not None, i64 address, i64 key, i64 rdma_key):
        """Read the first of the target's two words, write it to the second, and return both as a message finds them."""
        cdef bytearray words = bytearray(16)
        self.progress, self.least = patience, 0
        self.exchange(GET, Remote(address, key, rdma_key), 0, words, 8)
        self.exchange(PUT, Remote(address, key, rdma_key), 8, words, 8)
        self.exchange(GET, Remote(address, key, 0), 0, words, 16)
        return bytes(words)

    cdef int exchange(self, Kind kind, Remote remote, i64 offset, bytearray buffer, i64 size) except -1:
        cdef Span local
        contiguous(&local, <i64><char *>buffer, size, <PyObject *>buffer)
        begin_bytes(self, kind, remote, offset, local, None)
        return flush_now(self, False)
