"""Deliver a batch to a GPU by one launch, which reads this host's samples where they lie.

Samples of other hosts first arrive in pinned memory, as do those whose pages the driver refuses.
"""

cimport cython
from libc.string cimport memcpy

from osc_rdma._data.store.pieces cimport Piece
from osc_rdma._memory.device.foreign cimport ForeignBuffer, acquire
from osc_rdma._memory.device.streams cimport Gpu, Stream, Work, new_work, pinned
from osc_rdma._memory.device.timeline cimport COPY_LIST, Copy
from osc_rdma._system.atomics cimport i64

import contextlib
import mmap
import os

import numpy as np
from mpi4py import MPI

from osc_rdma._memory.device.exports import HostPages

cdef enum:
    LONGEST = 65536  # bytes of one copy, which a single block of threads makes


@cython.final
cdef class StorePages:
    """The memory of a store's owners as GPUs reach it. Each is mapped once more, and pinned, at its first use."""

    cdef object domain
    cdef dict pages  # by GPU and owner: `HostPages`, or None

    def __init__(self, domain):
        self.domain, self.pages = domain, {}

    def delivery(self, library):
        return Delivery(self, library)

    cdef i64 address_of(self, Gpu gpu, int owner) except -1:
        """0 if the GPU doesn't reach it."""
        domain = self.domain
        with domain.guard:
            if (gpu, owner) not in self.pages:
                self.pages[gpu, owner] = None
                if owner == domain.rank or domain.plan.maps_rank(owner):
                    with contextlib.suppress(MPI.Exception, OSError):
                        self.pages[gpu, owner] = pin(domain, gpu, owner)
            return self.pages[gpu, owner].address if self.pages[gpu, owner] else 0

    def close(self):
        """Before the store ends. If it doesn't, this can still be used."""
        while self.pages:
            if pages := self.pages.popitem()[1]:
                pages.close_when_idle()


cdef object pin(domain, Gpu gpu, int owner):
    """In a mapping of its own, since the driver changes how it copies all that lies in pages which it knows."""
    record, heap = domain.peers.of(owner), domain.team.process(owner).heap
    if not heap:
        return None
    fd, offset = heap.open_at(record.address)
    try:
        before = offset % mmap.PAGESIZE
        return HostPages(gpu, mmap.mmap(fd, before + record.size, offset=offset - before), before)
    finally:
        os.close(fd)


@cython.final
cdef class Delivery:
    """Of one batch: `room` for each field, `divert` once, and `launch` when the pieces that are left have arrived."""

    cdef StorePages pages
    cdef object library
    cdef ForeignBuffer buffer  # any of its arrays
    cdef Work work
    cdef list uploads          # pairs of a NumPy array and a device's address
    cdef Copy *copies
    cdef i64 count

    def __init__(self, StorePages pages not None, library):
        self.pages, self.library, self.work, self.uploads = pages, library, new_work(pages), []

    def room(self, tuple shape, dtype, offsets):
        """A field's values and offsets on the GPU, and the address of the former."""
        values, there = self.library.empty(shape, dtype), self.library.empty(offsets.shape, offsets.dtype)
        cdef ForeignBuffer held = acquire(values, True)
        self.buffer = acquire(there, True)
        self.work.held += held, self.buffer
        self.uploads.append((offsets, self.buffer.address))
        return (values, there), held.address

    def divert(self, bytearray room, bytes has_room):
        """Take over the `Piece`s of the fields with a room. Those that the GPU can't read now go to pinned memory."""
        cdef Piece *pieces = <Piece *><char *>room
        cdef Piece *piece
        cdef const char *is_taken = has_room
        cdef i64 fields = len(has_room), sample, field, staged = 0, copies = 0
        cdef i64[::1] bases = np.full(self.pages.domain.size, -1, np.int64)
        if self.buffer is None:
            return
        for sample in range(0, len(room) // <i64>sizeof(Piece), fields):
            for field in range(fields):
                piece = &pieces[sample + field]
                if is_taken[field] and piece.size:
                    if bases[piece.owner] < 0:
                        bases[piece.owner] = self.pages.address_of(self.buffer.gpu, piece.owner)
                    staged += 0 if bases[piece.owner] else rounded(piece.size)
                    copies += 1 + piece.size // LONGEST
        for offsets, _ in self.uploads:
            staged, copies = staged + rounded(offsets.nbytes), copies + 1 + offsets.nbytes // LONGEST
        cdef i64 address, size = staged + copies * sizeof(Copy)
        self.work.held.append(pinned(self.buffer.gpu, size, &address))
        self.work.pinned_bytes, self.copies = size, <Copy *>(address + staged)
        for offsets, to in self.uploads:
            memcpy(<void *>address, <void *><i64>offsets.ctypes.data, offsets.nbytes)
            self.add(to, address, offsets.nbytes)
            address += rounded(offsets.nbytes)
        for sample in range(0, len(room) // <i64>sizeof(Piece), fields):
            for field in range(fields):
                piece = &pieces[sample + field]
                if is_taken[field] and piece.size and bases[piece.owner]:
                    self.add(<i64>piece.to, bases[piece.owner] + piece.offset, piece.size)
                    piece.size = 0
                elif is_taken[field] and piece.size:
                    self.add(<i64>piece.to, address, piece.size)
                    piece.to, address = <char *>address, address + rounded(piece.size)

    cdef inline void add(self, i64 to, i64 source, i64 size) noexcept:
        cdef i64 done
        for done in range(0, size, LONGEST):
            self.copies[self.count] = Copy(to + done, source + done, min(size - done, <i64>LONGEST))
            self.count += 1

    def launch(self):
        if self.count:
            stream = <Stream>self.buffer.gpu.stream(self.buffer.stream)
            stream.make_room(self.pages.domain.team)
            self.pages.domain.require_open()
            stream.add_kernel(COPY_LIST, &self.copies, self.count, self.work)


cdef inline i64 rounded(i64 size) noexcept:
    return (size + 15) & -16
