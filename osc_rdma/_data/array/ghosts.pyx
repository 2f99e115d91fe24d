"""Updates of a rank's halo: it sends a notified message to each partner's mailbox, and unpacks those in its own.

No rank asks whether its partner is ready. Partners wait for each other, so one is at most an update ahead, and then
uses the other half of the mailbox and the other counter. For that, a rank sends an empty message to those that it only
receives from. halos.py has the plan.

A large message *bypasses* a mapped mailbox, and goes straight into the halo, once its receiver has begun the update.
The word before a mailbox is the last update that its rank has begun; that before a message, the last that bypassed.

A rank whose block is on a GPU takes the same steps in the order of its stream. Its messages are notified puts, straight
from the block, and never bypass.
"""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain, peer_of
from osc_rdma._core.flush cimport flush
from osc_rdma._core.submit cimport start_transfer
from osc_rdma._core.sync.notify cimport Counters
from osc_rdma._core.target cimport Peer, mapped_address
from osc_rdma._data.array.device_block cimport DeviceBlock, mark_on_device
from osc_rdma._data.array.moves cimport run_moves, spans_of
from osc_rdma._data.ranks cimport require_usable
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._memory.device.foreign cimport ForeignBuffer
from osc_rdma._memory.device.launches cimport launch
from osc_rdma._memory.device.streams cimport Stream
from osc_rdma._memory.device.timeline cimport byte_operator
from osc_rdma._system.atomics cimport acquire, i64, peek, poke, release
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._system.wait cimport Waiter, begin, pause, serve_arrived
from osc_rdma._transports.endpoint cimport count_bytes
from osc_rdma._transports.transfer cimport GET, PUT, Transfer, begin_transfer, describe_bytes

from osc_rdma._data.array import halos
from osc_rdma._memory.device import driver

cdef enum:
    PUSHED_FROM = 262144  # bytes of a message that may not fit a transport's queue, so that its sender must help it out
    UNUSED = 16           # bytes before a mailbox, where a word is


cdef inline i64 *word_before(i64 address) noexcept:
    return <i64 *>address - 1


@cython.final
@cython.internal
cdef class HaloMessage:
    """A message, at its sender or at its receiver."""

    cdef int rank          # of the receiver
    cdef i64 mailbox       # offsets in the receiver's memory
    cdef i64[2] places     # of the message, in even and odd updates
    cdef i64 size
    cdef list moves        # into the message, or out of it
    # At the sender:
    cdef list bypass       # the moves into the receiver's halo, or None
    cdef bytearray staged  # two messages, if the mailbox is not mapped
    cdef i64 sent          # the last update

    def __init__(self, int rank, mailbox, planned, list moves):
        self.rank, self.mailbox, self.size, self.moves = rank, mailbox.start, planned.size, moves
        self.places = [mailbox.start + planned.offset, mailbox.start + mailbox.half + planned.offset]


@cython.final
cdef class Ghosts:
    """Every rank has two `counters`, and `mailbox` is this rank's."""

    cdef Domain domain
    cdef Counters counters
    cdef DeviceBlock device   # or None
    cdef i64 memory, mailbox  # addresses
    cdef list outgoing, incoming, wrapped
    cdef i64 begun, finished  # updates
    cdef bint is_interrupted  # the last update was, and the next call goes on with it

    def __init__(self, distribution, Counters counters not None, periodic, mailbox, DeviceBlock device):
        cdef HaloMessage message
        rank = counters.domain.rank
        self.domain, self.counters, self.memory = counters.domain, counters, counters.domain.memory.view.address
        self.mailbox, self.device = self.memory + mailbox.start, device
        self.wrapped = halos.moves_of(distribution, mailbox.own, rank, rank)
        self.incoming = [
            HaloMessage(rank, mailbox, planned, halos.moves_of(distribution, planned.boxes, rank, None))
            for planned in mailbox.messages.values()
        ]
        self.outgoing = []
        for partner in sorted(halos.receivers_of(distribution, periodic, rank) | set(mailbox.messages)):
            theirs = halos.mailbox_of(distribution, periodic, partner)
            planned = theirs.messages.get(rank, halos.Message(0, 0, []))
            message = HaloMessage(partner, theirs, planned, halos.moves_of(distribution, planned.boxes, None, rank))
            if halos.is_worth_bypassing(distribution, planned):
                message.bypass = halos.moves_of(distribution, planned.boxes, partner, rank)
            self.outgoing.append(message)
        self.domain.held.append(self)

    def awaited_words(self):
        """For the search for deadlocks: this rank's last update, and the rank and offset of each partner's."""
        cdef HaloMessage message
        messages = [] if self.domain.peers.any_device else self.outgoing  # a GPU's word is never written
        return self.begun, [(message.rank, message.mailbox - sizeof(i64)) for message in messages]

    def end_stream_waits(self):
        """Before the array ends."""
        self.counters.end_stream_waits(True)

    def update(self):
        """It waits for its partners anyway. So each gets its message as soon as it has begun."""
        cdef Waiter waiter
        cdef int late
        self.open_update()
        begin(&waiter, NULL)
        waiter.cause, waiter.word = <PyObject *>self.counters, 0
        while (late := self.send(True)) >= 0:
            pause(&waiter, self.domain.team, late)
            self.domain.require_open()
        self.finish(self.begun, True)
        self.is_interrupted = False

    def begin_update(self, holder):
        cdef Update update = Update.__new__(Update)
        self.open_update()
        self.send(False)
        update.ghosts, update.holder, update.number, self.is_interrupted = self, holder, self.begun, False
        return update

    cdef int open_update(self) except -1:
        require_usable(self.domain)
        if self.is_interrupted:
            return 0
        self.finish(self.begun, True)
        self.begun, self.is_interrupted = self.begun + 1, True
        if self.device is None:
            release(word_before(self.mailbox), self.begun)  # pairs with the acquire in `send`: the halo is free
        return self.fill_halo(self.wrapped, self.memory)  # first, or messages would wake the agent meanwhile

    cdef inline int fill_halo(self, list moves, i64 source) except -1:
        return run_moves(moves, self.memory, source) if self.device is None else self.launch_moves(moves, source)

    cdef int launch_moves(self, list moves, i64 source_address) except -1:
        cdef Span to, source
        cdef ForeignBuffer buffer = self.device.renewed()
        cdef Stream stream = self.device.stream_of(buffer)
        for move in moves:
            spans_of(move, &to, self.memory, &source, source_address)
            mark_on_device(&source, buffer, buffer)
            stream.make_room(self.domain.team)
            launch(stream, byte_operator(True), &to, 0, &source, NULL, NULL)
        return 0

    cdef int send(self, bint is_patient) except -2:
        """Return a rank whose message is held back, to bypass its mailbox later; or -1."""
        cdef HaloMessage message
        cdef Peer peer
        cdef i64 memory
        cdef bint bypasses
        cdef int late = -1
        for message in self.outgoing:
            if message.sent == self.begun:
                continue
            peer = peer_of(self.domain, message.rank)
            memory = <i64>mapped_address(&peer.target, 0, peer.target.size) if self.device is None else 0
            bypasses = message.bypass is not None and memory
            if bypasses and acquire(word_before(memory + message.mailbox)) < self.begun:
                if is_patient:
                    late = message.rank
                    continue
                bypasses = False
            self.send_message(message, peer, memory, bypasses)
            message.sent = self.begun
        return late

    cdef int send_message(self, HaloMessage message, Peer peer, i64 memory, bint bypasses) except -1:
        """`memory` is the address of the receiver's, or 0 if it is not mapped."""
        cdef i64 parity = self.begun & 1, place = message.places[parity]
        cdef Transfer transfer
        cdef char *staged
        if self.device is not None:
            return self.send_in_stream(message, peer, place, parity)
        describe_bytes(&transfer, PUT, 0, 0, 0, NULL)
        if memory:
            count_bytes(&peer.target.counts, message.size)
        if bypasses:
            run_moves(message.bypass, memory, self.memory)
            poke(word_before(memory + place), self.begun)  # the notification publishes it
        elif memory:
            run_moves(message.moves, memory + place, self.memory)
        elif message.size:
            # The receiver has this half's last message: it sent the update after that one only then.
            if message.staged is None:
                message.staged = bytearray(2 * message.size)
            staged = <char *>message.staged + parity * message.size
            run_moves(message.moves, <i64>staged, self.memory)
            describe_bytes(&transfer, PUT, place, <i64>staged, message.size, <PyObject *>message.staged)
        return self.counters.with_notification(peer, &transfer, parity)

    cdef int send_in_stream(self, HaloMessage message, Peer peer, i64 place, i64 parity) except -1:
        """A notification without bytes would leave at once. So an empty message is a get of an unused word."""
        cdef Transfer transfer
        cdef ForeignBuffer buffer = self.device.renewed()
        owner = buffer, message
        describe_bytes(&transfer, GET, message.mailbox - UNUSED, self.mailbox - UNUSED, sizeof(i64), NULL)
        mark_on_device(&transfer.result, buffer, owner)
        for number, move in enumerate(message.moves):
            if number:
                start_transfer(peer, &transfer)
            begin_transfer(&transfer, PUT, NULL)
            spans_of(move, &transfer.target, place, &transfer.source, self.memory)
            mark_on_device(&transfer.source, buffer, owner)
        return self.counters.with_notification(peer, &transfer, parity)

    cdef int wait_in_stream(self, i64 parity, i64 arrivals) except -1:
        cdef ForeignBuffer buffer = self.device.renewed()
        self.device.stream_of(buffer)
        with driver.within(buffer.gpu.context):  # or the default stream would be that of the thread's current GPU
            self.counters.wait_in_stream(parity, arrivals, buffer.stream_owner or buffer.stream)
        return 0

    cdef bint finish(self, i64 number, bint block) except -1:
        """Return whether that update has filled the halo."""
        cdef HaloMessage message
        cdef Peer peer
        if number <= self.finished:
            return True
        require_usable(self.domain)
        cdef i64 parity = number & 1, arrivals = (number + 1) // 2 * len(self.outgoing)
        if block and self.device is not None:
            self.wait_in_stream(parity, arrivals)
        elif block:
            for message in self.outgoing:
                if message.size >= PUSHED_FROM:
                    peer = peer_of(self.domain, message.rank)
                    flush(&peer.target, True, True)
            self.counters.wait_for(parity, arrivals)
        else:
            serve_arrived()
            if self.counters.value_of(parity) < arrivals:
                return False
        if number > self.finished:  # or another thread was quicker
            for message in self.incoming:
                if self.device is not None or peek(word_before(self.memory + message.places[parity])) != number:
                    self.fill_halo(message.moves, self.memory + message.places[parity])
            self.finished = number
        return True


@cython.final
cdef class Update:
    """What `update_ghosts_async` returns."""

    cdef Ghosts ghosts  # None if there is no halo
    cdef object holder  # so that the array doesn't count as dropped
    cdef i64 number

    @cython.binding(True)
    def test(self):
        """Whether the halo is filled."""
        with cython.critical_section(package_lock):
            return self.ghosts is None or self.ghosts.finish(self.number, False)

    @cython.binding(True)
    def wait(self):
        """Return once the halo is filled."""
        with cython.critical_section(package_lock):
            if self.ghosts is not None:
                self.ghosts.finish(self.number, True)
