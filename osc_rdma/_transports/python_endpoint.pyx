"""The base of endpoints that are written in Python. It turns a transfer into packed buffers and arrays of runs.

A subclass has these methods. With `runs`, the target's bytes lie at those offsets from `address`. If `tracked`, the
first three may return an MPI request for the local completion of that one call.

    write(source, address, key, runs, tracked)     complete(local)
    read(result, address, key, runs, tracked)      add_to(address, key, value)
    combine(action, address, key, runs, tracked)   swap(address, key, expected, value)
"""

import functools

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory

from osc_rdma._datatypes.layout cimport Fragment, Operator, Run, Span, advance, bounds, pack, rewind, unpack
from osc_rdma._datatypes.reduction cimport element_budget
from osc_rdma._system.atomics cimport fence
from osc_rdma._system.buffers cimport writable_address
from osc_rdma._transports.endpoint cimport Atomic, Completion, Part
from osc_rdma._transports.transfer cimport ACCUMULATE, APPLY, GET, PUT, Remote, is_contiguous, local_span

import numpy as np

from osc_rdma._system.wait import until
from osc_rdma._transports.interface import Accumulate

cdef enum:
    MOST_HELD = 1024        # buffers, or as many units of staged data
    STAGED_UNIT = 16384
    LARGEST = 1073741824    # below what a 32-bit count holds
    LARGEST_STAGED = 4194304
    MOST_RUNS = 16384       # even, so that it cuts no pair in two


cdef inline object view_of(i64 address, i64 size):
    return PyMemoryView_FromMemory(<char *>address, size, PyBUF_WRITE)


@cython.final
@cython.internal
cdef class Staged:
    """Packed bytes of a result, and where they go once they have arrived."""

    cdef bytearray data
    cdef Cursor place


cdef class PythonEndpoint(Endpoint):
    def __cinit__(self):
        self.held = []

    def takes(self, tuple element):
        """Whether `combine` takes accumulates of this type."""
        return False

    def expect_flush(self):
        """A `complete` will follow, and perhaps those of other targets."""

    cdef bint accumulates(self, Operator operator) except -1:
        return self.takes((operator.type, operator.index))

    cdef int start(self, Transfer *transfer) except -1:
        cdef const Span *local = local_span(transfer)
        cdef bint tracked = transfer.completion and (transfer.kind == GET or (<Completion>transfer.completion).local)
        if self.weight >= MOST_HELD:
            self.complete_all(True)
        if transfer.kind >= ACCUMULATE or not is_contiguous(transfer) or local.bytes > LARGEST:
            request = self.in_fragments(transfer, tracked)
        else:
            try:
                request = (self.write if transfer.kind == PUT else self.read)(
                    view_of(local.address, local.bytes), transfer.aim.remote.address + transfer.target.address,
                    transfer.aim.remote.key, None, tracked)
            finally:
                self.held.append(<object>local.owner)
                self.weight += 1
        if request is not None:
            (<Completion>transfer.completion).add(self).request = request
        elif transfer.completion:
            (<Completion>transfer.completion).add(self).may_block = True
        return 0

    cdef object in_fragments(self, const Transfer *transfer, bint tracked):
        """Return a request if one stands for the whole transfer."""
        cdef Cursor target, source, result
        cdef Fragment fragment
        cdef i64 size, low, high, address, done = 0
        cdef i64 budget = LARGEST_STAGED if transfer.source.shape or transfer.result.shape else LARGEST
        cdef i64 most_runs = room_for_runs(&transfer.target)
        cdef Staged staged
        if transfer.kind >= ACCUMULATE:
            budget = element_budget(transfer.operator, LARGEST_STAGED)
        cdef bytearray room = bytearray(most_runs * sizeof(Run))
        rewind(&target, &transfer.target)
        rewind(&source, &transfer.source)
        rewind(&result, &transfer.result)
        request = None
        while target.left:
            if self.weight >= MOST_HELD:
                self.complete_all(True)
            advance(&target, budget, &fragment, <Run *><char *>room, most_runs)
            bounds(&fragment, &low, &high)
            size, address = fragment.bytes, transfer.aim.remote.address + low
            runs = runs_of(&fragment, low)
            tracked &= size == transfer.target.bytes and not result.shape
            staged = None
            if result.shape:
                staged = Staged.__new__(Staged)
                staged.place = result
            sent = self.packed(&source, size, True) if transfer.source.bytes else None
            fetched = self.packed(&result, size, False) if transfer.result.bytes else None
            compare = memoryview(bytearray(transfer.compare[done:done + size])) if transfer.compare else None
            try:
                if transfer.kind >= ACCUMULATE:
                    element = transfer.operator.type, transfer.operator.index
                    action = Accumulate(transfer.operator.op, element, sent, compare, fetched, transfer.kind == APPLY)
                    request = self.combine(action, address, transfer.aim.remote.key, runs, tracked)
                elif transfer.kind == PUT:
                    request = self.write(sent, address, transfer.aim.remote.key, runs, tracked)
                else:
                    request = self.read(fetched, address, transfer.aim.remote.key, runs, tracked)
            finally:
                self.held.append((sent, compare, fetched, <object>transfer.source.owner, <object>transfer.result.owner))
                self.weight += 1 + (size // STAGED_UNIT if source.shape or result.shape else 0)
            if staged is not None:
                staged.data = fetched.obj
                self.held.append((staged, <object>transfer.result.owner))
            done += size
        return request

    cdef object packed(self, Cursor *cursor, i64 size, bint is_source):
        if cursor.shape == NULL:
            cursor.address += size
            return view_of(cursor.address - size, size)
        cdef bytearray data = bytearray(size)
        pack(cursor, <char *>data if is_source else NULL, size)
        return memoryview(data)

    cdef int expect_complete(self) except -1:
        self.expect_flush()
        return 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        if part.request is None:
            self.complete_all(completion.local)
            return True
        if block:
            return until(functools.partial(has_finished, part), self.progress, self.rank)
        return has_finished(part)

    cdef int complete_all(self, bint local) except -1:
        cdef Py_ssize_t count = len(self.held)  # other threads' transfers may begin during the flush
        cdef list held = self.held
        cdef Staged staged
        self.counts.waits += 1
        self.complete(local)
        for entry in held[:count]:
            if type(entry) is tuple and type((<tuple>entry)[0]) is Staged:
                staged = (<tuple>entry)[0]
                if staged.data is not None:  # or another thread's flush was quicker
                    unpack(&staged.place, staged.data, len(staged.data))
                    staged.data = None
        if self.held is held:
            self.held = held[count:]
            self.weight = len(self.held)
        return 0

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        fence()
        return done(self.add_to(remote.address + offset, remote.key, value))

    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value):
        fence()
        return done(self.swap(remote.address + offset, remote.key, expected, value))


def has_finished(Part part):
    """MPI forbids two threads to test one request at a time; `part.first` says that one does."""
    if part.first:
        return False
    part.first = True
    try:
        return part.request.Test()
    finally:
        part.first = False


cdef inline Atomic done(i64 old):
    # With the fence before the call, this orders loads and stores on mapped memory as a processor's atomic would.
    fence()
    cdef Atomic atomic = Atomic.__new__(Atomic)
    atomic.old = old
    return atomic


cdef i64 room_for_runs(const Span *span) noexcept:
    """MOST_RUNS, or fewer if those are sure to describe all of the span."""
    if span.shape == NULL:
        return 1
    cdef i64 enough = span.bytes
    if span.shape.branches == NULL:
        enough = span.shape.blocks * (span.bytes // span.shape.size + 1) + 2
    return min(enough, <i64>MOST_RUNS)


cdef object runs_of(const Fragment *fragment, i64 low):
    """The fragment as an array of runs at offsets from `low`; None if it is contiguous."""
    if fragment.blocks == 0:
        return None
    runs = np.empty((fragment.blocks, 4), np.int64)
    cdef Run *run = <Run *>writable_address(runs)
    cdef i64 index
    for index in range(fragment.blocks):
        run[index] = fragment.runs[index]
        run[index].offset += fragment.address - low
    return runs
