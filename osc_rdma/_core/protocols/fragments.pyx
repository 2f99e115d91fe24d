"""Aligned fragments: fit any put or get to an endpoint that takes only contiguous, aligned pieces of a limited size.

Gets are widened to the alignment, through a pool. Puts never are: their unaligned edges are merged into whole words by
compare-and-swap, which leaves a neighbour's bytes alone even while those are being written.
"""

import mmap

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._datatypes.layout cimport Cursor, Fragment, Run, Span, advance, pack, rewind, unpack
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.guard cimport Guard
from osc_rdma._transports.endpoint cimport Atomic, Completion, Endpoint, flush_now, start_bytes
from osc_rdma._transports.transfer cimport GET, PUT, Kind, Remote, Transfer, local_span

from mpi4py import MPI

from osc_rdma._transports.interface import Memory, Role

cdef enum:
    POOL = 1048576
    WORD = 8


cdef inline i64 round_down(i64 address, i64 alignment) noexcept:
    return address & -alignment


cdef inline i64 round_up(i64 address, i64 alignment) noexcept:
    return (address + alignment - 1) & -alignment


def pool_for(transport):
    """None if the transport's endpoints take every transfer as it is."""
    able = transport.capabilities
    is_limited = able.get_alignment > 1 or able.put_alignment > 1 or able.registers_origin
    return Pool(transport) if is_limited or not able.strides else None


@cython.final
cdef class Pool:
    """One domain's room for fragments. It is all free again once everything has been flushed."""

    cdef object transport, memory
    cdef i64 address, used
    cdef i64 get_alignment, put_alignment, max_fragment
    cdef bint registers_origin
    cdef Guard guard     # of the pool and its endpoints
    cdef list unflushed  # endpoints

    def __init__(self, transport):
        able = transport.capabilities
        self.transport, self.guard, self.unflushed = transport, Guard(transport.team, reentrant=True), []
        self.get_alignment, self.put_alignment = able.get_alignment, able.put_alignment
        self.max_fragment, self.registers_origin = able.max_fragment, able.registers_origin

    cdef i64 take(self, i64 size) except -1:
        if self.memory is None:
            memory = mmap.mmap(-1, POOL, mmap.MAP_PRIVATE)
            self.address = MPI.Get_address(memory)
            if self.registers_origin:  # until the transport is closed
                self.transport.register(Memory(Role.REGION, self.address, POOL))
            self.memory = memory
        if self.used + size > POOL or not self.unflushed:
            while self.unflushed:
                (<Fragments>self.unflushed[0]).complete()
            self.used = 0
        cdef i64 start = self.address + self.used
        self.used += round_up(size, max(self.get_alignment, self.put_alignment))
        return start

    cdef bint takes_in_place(self, const Cursor *local, i64 alignment) noexcept:
        return not (self.registers_origin or local.shape or local.address & (alignment - 1))

    cdef i64 largest(self, bint in_place, i64 alignment) noexcept:
        return round_down(self.max_fragment if in_place else min(self.max_fragment, <i64>POOL // 4), alignment)


@cython.final
@cython.internal
cdef class Arrival:
    """Bytes that a get brings into the pool, and where they go from there."""

    cdef i64 address, size
    cdef Cursor place
    cdef object owner


@cython.final
cdef class Fragments(Endpoint):
    cdef Endpoint inner
    cdef Pool pool
    cdef list arrivals

    def __init__(self, Endpoint inner not None, Pool pool not None):
        Endpoint.__init__(self, inner.transport, inner.rank)
        self.inner, self.pool, self.arrivals = inner, pool, []

    cdef int start(self, Transfer *transfer) except -1:
        cdef const Span *span = local_span(transfer)
        cdef Cursor blocks, local
        cdef Fragment fragment
        cdef Run run
        cdef i64 block, offset
        rewind(&blocks, &transfer.target)
        rewind(&local, span)
        with self.pool.guard:
            while blocks.left:
                run = Run(0, blocks.left, 1, 0)
                advance(&blocks, blocks.left, &fragment, &run, 1)
                for block in range(run.count):
                    offset = fragment.address + run.offset + block * run.stride
                    if transfer.kind == PUT:
                        self.put_block(transfer.aim.remote, offset, run.length, &local, span.owner)
                    else:
                        self.get_block(transfer.aim.remote, offset, run.length, &local, span.owner)
        if transfer.completion:
            (<Completion>transfer.completion).add(self).may_block = True
        return 0

    cdef int put_block(self, Remote remote, i64 offset, i64 size, Cursor *source, PyObject *owner) except -1:
        cdef i64 alignment = self.pool.put_alignment, start = remote.address + offset, end = start + size
        cdef i64 first = round_up(start, alignment), last = round_down(end, alignment), address
        if first >= last:
            first = last = end
        self.merge(remote, start, first, source)
        cdef bint in_place = self.pool.takes_in_place(source, alignment)
        while first < last:
            size = min(last - first, self.pool.largest(in_place, alignment))
            address = source.address if in_place else self.pool.take(size)
            pack(source, NULL if in_place else <char *>address, size)
            self.begin(PUT, remote, first, address, size, owner if in_place else <PyObject *>self.pool.memory)
            first += size
        return self.merge(remote, last, end, source)

    cdef int merge(self, Remote remote, i64 start, i64 end, Cursor *source) except -1:
        """Write a few bytes, word by word."""
        cdef i64 word, size, seen, expected, merged
        cdef Cursor bytes_of_word
        while start < end:
            word = round_down(start, WORD)
            size = min(word + WORD, end) - start
            seen, expected = 0, 1
            while seen != expected:
                merged = expected = seen
                bytes_of_word = source[0]
                pack(&bytes_of_word, <char *>&merged + start - word, size)
                seen = self.inner.finish(self.inner.compare_swap(remote, word - remote.address, expected, merged))
            source[0] = bytes_of_word
            start += size
        return 0

    cdef int get_block(self, Remote remote, i64 offset, i64 size, Cursor *result, PyObject *owner) except -1:
        cdef i64 alignment = self.pool.get_alignment, start = remote.address + offset, end = start + size
        cdef i64 low = round_down(start, alignment), last = round_up(end, alignment), address, wanted
        cdef bint in_place = self.pool.takes_in_place(result, alignment) and low == start and last == end
        cdef Arrival arrival
        while low < last:
            size = min(last - low, self.pool.largest(in_place, alignment))
            wanted = min(low + size, end) - max(low, start)
            address = result.address if in_place else self.pool.take(size)
            self.begin(GET, remote, low, address, size, owner if in_place else <PyObject *>self.pool.memory)
            if not in_place:
                arrival = Arrival.__new__(Arrival)
                arrival.address, arrival.size = address + max(start - low, 0), wanted
                arrival.place, arrival.owner = result[0], <object>owner
                self.arrivals.append(arrival)
            pack(result, NULL, wanted)
            low += size
        return 0

    cdef int begin(self, Kind kind, Remote remote, i64 address, i64 local, i64 size, PyObject *owner) except -1:
        if self not in self.pool.unflushed:
            self.pool.unflushed.append(self)
        return start_bytes(self.inner, kind, remote, address - remote.address, local, size, owner)

    cdef int complete(self) except -1:
        cdef Arrival arrival
        if self not in self.pool.unflushed:
            return 0
        flush_now(self.inner, False)
        self.pool.unflushed.remove(self)
        arrivals, self.arrivals = self.arrivals, []
        for arrival in arrivals:
            unpack(&arrival.place, <char *>arrival.address, arrival.size)
        return 0

    cdef int complete_all(self, bint local) except -1:
        self.counts.waits += 1
        with self.pool.guard:
            return self.complete()

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        return self.inner.fetch_add(remote, offset, value)

    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value):
        return self.inner.compare_swap(remote, offset, expected, value)

    cdef i64 finish(self, Atomic atomic) except? -1:
        return self.inner.finish(atomic)

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        return self.inner.signal(remote, offset, value, ordered)

    cdef int send(self) except -1:
        return self.inner.send()
