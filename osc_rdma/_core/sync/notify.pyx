"""Notified access: each rank has counters, and a transfer adds 1 to one of its target's once it has taken effect.

Another thread or a signal handler may replace or free the counters at any time. So each read looks them up afresh, and
a wait goes on with the new ones, or fails if its own is not among them.
"""

import mmap
import operator

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.spans cimport owner_of
from osc_rdma._core.submit cimport start_transfer
from osc_rdma._core.sync.fence cimport Fences
from osc_rdma._core.sync.remote_counters cimport fetch_add, read, signal
from osc_rdma._core.target cimport CounterBlock, counter_offset, mark_dirty, set_counters
from osc_rdma._memory.device.foreign cimport ForeignBuffer, stream_named
from osc_rdma._memory.device.streams cimport Stream
from osc_rdma._memory.device.watched cimport WatchedWords
from osc_rdma._system cimport atomics
from osc_rdma._system.atomics cimport Bell, acquire, fence, futex_wait
from osc_rdma._system.wait cimport ANYONE, Progress, Waiter, begin, end, pause
from osc_rdma._transports.transfer cimport DONE, Remote, local_span

from mpi4py import MPI

from osc_rdma._core.connect import map_words
from osc_rdma._memory import capacity
from osc_rdma._system.errors import Error
from osc_rdma._system.signals import Deferral
from osc_rdma._system.wait import until
from osc_rdma._team.agreement import agree, gather, raise_together
from osc_rdma._team.collectives import Exchange
from osc_rdma._transports.interface import UNREGISTERED, Memory, Role

cdef enum:
    MOST_COUNTERS = 2147483647
    LONGEST_SLEEP = 900_000_000  # nanoseconds


@cython.final
cdef class Counters:
    def __init__(self, Domain domain not None):
        self.domain, self.rows, self.words = domain, (), {}
        domain.held.append(self)

    def replace(self, count, Fences fences=None):
        """Collective: give this rank `count` new counters. After an interrupt, this goes on where it was.

        With `fences`, it fails on all ranks if some are in another collective call.
        """
        cdef Peer peer
        domain = self.domain
        if self.replacing is None:
            self.end_stream_waits(True)
            self.replacing, self.must_cross = offer(domain, count), fences is not None
        exchange, block, registration, failure = self.replacing
        if self.must_cross:
            try:
                fences.cross_for_counters()
            except MPI.Exception:
                self.replacing = None
                registration.release()
                raise
            self.must_cross = False
        failed = exchange.wait() >= 0
        with Deferral(), domain.guard:
            self.replacing = None
            if failed:
                registration.release()
                raise_together(domain.team.comm, failure)
            domain.memory.registrations.pop(Role.COUNTERS, UNREGISTERED).release()
            for peer in domain.touched:
                set_counters(&peer.target, CounterBlock(0, NULL, Remote(0, 0, 0)))
            if atomics.peek(&domain.origin.without_gil):  # a compiled caller may still be at the old ones
                domain.held.append(self.block)
            self.block, self.rows, self.words = None, (), {}
            rows = exchange.rows()
            if domain.has_own_atomics:
                registration = agree(domain.team.comm, lambda: register(domain, block))
                rows[2::4] = gather(domain.team.comm, [registration.key])
            domain.memory.registrations[Role.COUNTERS] = registration
            self.block, self.rows, self.words = block, rows, {}

    cdef i64 offset(self, int rank, i64 index) except -1:
        cdef i64 count = self.rows[4 * rank] if self.rows else 0
        if not 0 <= index < count:
            raise Error(MPI.ERR_ARG, f"rank {rank} has {count} notification counters, so none with index {index}")
        return counter_offset(index)

    cdef RemoteCounters words_of(self, int rank):
        """After `offset` has found that the rank has counters."""
        cdef dict known = self.words
        cdef RemoteCounters words = known.get(rank)
        cdef Peer peer
        if words is None:
            address, key, block = self.rows[4 * rank + 1], self.rows[4 * rank + 2], self.block
            mapped = map_words(self.domain, rank, address)
            peer = peer_of(self.domain, rank)
            words = known[rank] = RemoteCounters(mapped, peer.endpoint, address, key, self.domain.team, block)
            if known is self.words:
                set_counters(&peer.target, CounterBlock(self.rows[4 * rank], words.mapped, words.remote))
        return words

    cdef int with_notification(self, Peer peer, Transfer *transfer, i64 index) except -1:
        """Begin a transfer that counts."""
        cdef i64 offset = self.offset(peer.rank, index)
        cdef RemoteCounters words = self.words_of(peer.rank)
        transfer.notify, transfer.counters = offset, words.remote
        start_transfer(peer, transfer)
        if not transfer.target.bytes:
            follow_kernels(peer, transfer)
        if self.domain.observer is not None:
            self.domain.observer.note("notifying", peer.rank, offset)
        if count_mapped(&peer.target, transfer, words.mapped) == DONE:
            return 0
        if not peer.endpoint.applies:
            return signal(words, offset, 1)
        peer.endpoint.signal(words.remote, offset, 1, True)
        mark_dirty(&peer.target)
        return peer.endpoint.send()

    cpdef i64 value_of(self, i64 index, bint reset=False) except? -1:
        if reset:
            self.end_stream_waits(False)
        if not self.domain.has_own_atomics:  # the GIL keeps mapped counters in place
            return fetch(self, index, reset)
        with self.domain.guard:
            return fetch(self, index, reset)

    cpdef i64 wait_for(self, i64 index, i64 value) except? -1:
        """Return the counter's value once it is `value` or more."""
        cdef Waiter waiter
        cdef RemoteCounters own
        cdef i64 current = self.value_of(index)
        while current < value:
            known = self.words
            own = self.words_of(self.domain.rank)  # held, and with it the bell
            begin(&waiter, <Bell *>own.mapped)
            waiter.cause, waiter.word = <PyObject *>self, 0
            try:
                while current < value and self.words is known:
                    pause(&waiter, self.domain.team, ANYONE)
                    current = self.value_of(index)
            finally:
                end(&waiter)
        return current

    cdef i64 wait_in_stream(self, i64 index, i64 value, stream) except? -1:
        """Likewise, but only the stream waits, and this returns the value as it is now.

        The host waits where the stream can't read the counters, and where the awaited data may need the agent: a call
        that waits for all streams, as the first launch of a kernel can, would keep the agent out of the driver.
        """
        cdef Stream waiting = stream_named(stream)
        cdef i64 current = self.value_of(index)
        if current >= value or self.domain.has_own_atomics or may_need_agent(self):
            return self.wait_for(index, value)
        waiting.make_room(self.domain.team)
        with self.domain.guard:
            if self.watched is None:
                self.watched = WatchedWords(waiting.gpu, self.block)
            (<WatchedWords>self.watched).add_wait(waiting, self.offset(self.domain.rank, index), value, stream)
        if self.domain.observer is not None:
            self.domain.observer.note("awaited_by_stream")
        return current

    cdef int end_stream_waits(self, bint for_good) except -1:
        """Before the counters go down or away, since a stream that has yet to look would wait for ever."""
        cdef WatchedWords watched = self.watched
        if watched is not None:
            watched.wait(self.domain.team)
            if for_good and self.watched is watched:
                self.watched = None
                watched.close()
        return 0


cdef bint may_need_agent(Counters self) except -1:
    """For this rank's device memory. A rank that sees other devices, or none, may be unable to map it."""
    devices = self.domain.opened_devices
    if devices is None or not devices.own or self.domain.size == 1:
        return False
    return devices.is_served or not self.rows[3] or self.rows[3::4].count(self.rows[3]) != self.domain.size


cdef int follow_kernels(Peer peer, Transfer *transfer) except -1:
    """An empty transfer does nothing, but its notification too comes after the work on its array's stream."""
    owner = owner_of(local_span(transfer))
    if type(owner) is tuple and isinstance(owner[0], ForeignBuffer):
        (<ForeignBuffer>owner[0]).wait_for_kernels((<Domain>peer.domain).team)
    return 0


cdef inline i64 fetch(Counters self, i64 index, bint reset) except? -1:
    self.domain.require_open()
    cdef i64 offset = self.offset(self.domain.rank, index)
    cdef RemoteCounters own = self.words_of(self.domain.rank)
    cdef i64 value = atomics.exchange(<i64 *>(own.mapped + offset), 0) if reset and own.mapped else read(own, offset)
    if reset and not own.mapped:  # under the domain's guard, so no other thread takes the same
        fetch_add(own, offset, -value)  # so that a notification in between is kept
    if value and self.domain.observer is not None:
        self.domain.observer.note("notified", offset)
    return value


cdef object register(Domain domain, block):
    transport = domain.plan.keyed
    return transport.register(Memory(Role.COUNTERS, block.address, block.size)) if transport else UNREGISTERED


cdef tuple offer(Domain domain, count):
    """Do what needs no other rank."""
    try:
        count = operator.index(count)
        if not 0 <= count <= MOST_COUNTERS:
            allowed = "negative" if count < 0 else f"more than {MOST_COUNTERS}"
            raise Error(MPI.ERR_ARG, f"the number of notification counters {count} is {allowed}")
        domain.complete_all(False)
        # Whole pages, which are what a GPU's driver registers.
        block = capacity.allocate((counter_offset(count) + mmap.PAGESIZE - 1) & -mmap.PAGESIZE, mmap.PAGESIZE)
        registration = UNREGISTERED if domain.has_own_atomics else register(domain, block)  # which would be collective
        has_devices = domain.peers.any_device or domain.opened_devices is not None
        visible = domain.devices().visible_devices() if has_devices else 0
    except (MPI.Exception, MemoryError, TypeError) as error:
        return Exchange(domain.team, domain.number, True, (0, 0, 0, 0)), None, UNREGISTERED, error
    row = count, block.address, registration.key, visible
    return Exchange(domain.team, domain.number, False, row), block, registration, None


@cython.final
cdef class Doorbell:
    """Counter 0 as the doorbell of an `Rpc`: ringing it completes no transfer, and waiting costs no processor time."""

    cdef Counters counters

    def __init__(self, Counters counters not None):
        self.counters = counters

    def ring(self, int rank):
        """Return once the rank has counted the ring."""
        cdef i64 offset = self.counters.offset(rank, 0)
        cdef RemoteCounters words = self.counters.words_of(rank)
        signal(words, offset, 1)
        read(words, offset)

    def rings(self):
        return self.counters.value_of(0)

    def wait(self, i64 heard):
        """Return once this rank's bell has rung more than `heard` times. Raise if the domain is closed meanwhile."""
        self.rings()
        cdef RemoteCounters words = self.counters.words_of(self.counters.domain.rank)  # held, and with it the bell
        cdef Bell *bell = <Bell *>words.mapped
        cdef i64 seen
        if bell == NULL:  # a transport's own atomics wake nobody
            progress = Progress()
            progress.oversubscribed = True  # this thread has no processor of its own to spin on
            until(lambda: self.rings() > heard, progress)
            return
        atomics.fetch_add(&bell.sleepers, 1)
        fence()  # pairs with `ring` of atomics.pxd: we see the count, or the ringer sees a sleeper
        try:
            while True:
                seen = acquire(&bell.rings)
                if self.rings() > heard:
                    break
                with nogil:
                    futex_wait(&bell.rings, seen, LONGEST_SLEEP)
        finally:
            atomics.fetch_add(&bell.sleepers, -1)
