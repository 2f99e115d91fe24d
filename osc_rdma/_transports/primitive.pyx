"""The endpoint of a transport that is written in Python: `mpi`, `cuda`, or a plug-in."""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory

from osc_rdma._datatypes.layout cimport (
    Cursor, Fragment, Run, Span, advance, bounds, element_size, pack, rewind, unpack,
)
from osc_rdma._system.atomics cimport fence, i64
from osc_rdma._transports.endpoint cimport ACCUMULATE, PUT, Area, Atomic, Endpoint, Transfer, is_contiguous

import numpy as np

from osc_rdma._transports.mpi.datatypes import Accumulate

cdef enum:
    MOST_HELD = 1024        # buffers, or as many units of staged data
    STAGED_UNIT = 16384
    LARGEST = 1073741824    # below what a 32-bit count holds
    LARGEST_STAGED = 4194304
    MOST_RUNS = 16384


cdef inline object view_of(i64 address, i64 size):
    return PyMemoryView_FromMemory(<char *>address, size, PyBUF_WRITE)


@cython.final
cdef class PrimitiveEndpoint(Endpoint):
    cdef object carrier, put, get, flush_carrier
    cdef list held
    cdef i64 weight

    def __init__(self, int rank, carrier):
        self.name, self.rank, self.carrier, self.held = carrier.name, rank, carrier, []
        self.put, self.get, self.flush_carrier = carrier.put, carrier.get, carrier.flush

    cdef int start(self, Transfer *transfer) except -1:
        cdef const Span *local = &transfer.source if transfer.kind == PUT else &transfer.result
        if transfer.kind == ACCUMULATE or not is_contiguous(transfer) or local.bytes > LARGEST:
            self.in_fragments(transfer)
        else:
            try:
                (self.put if transfer.kind == PUT else self.get)(
                    self.rank, view_of(local.address, local.bytes), transfer.area.address + transfer.target.address,
                    transfer.area.key, None)
            finally:
                self.held.append(<object>local.owner)
                self.weight += 1
        if transfer.wait or self.weight >= MOST_HELD:
            self.flush(True)
        return 0

    cdef int in_fragments(self, const Transfer *transfer) except -1:
        cdef Cursor target, source, result
        cdef Fragment fragment
        cdef i64 size, low, high, address, done = 0
        cdef i64 budget = LARGEST_STAGED if transfer.source.shape or transfer.result.shape else LARGEST
        cdef i64 most_runs = 2
        if transfer.kind == ACCUMULATE:
            budget = min(budget, <i64>LARGEST_STAGED)
            if transfer.operator.index:  # a pair may be two runs, and must not be cut
                budget = (MOST_RUNS // 2 - 2) * element_size(transfer.operator)
            budget -= budget % element_size(transfer.operator)
        if transfer.target.shape:
            most_runs = min(<i64>MOST_RUNS, transfer.target.bytes, transfer.target.shape.blocks * (
                transfer.target.bytes // transfer.target.shape.size + 1) + 2)
        cdef bytearray room = bytearray(most_runs * sizeof(Run))
        rewind(&target, &transfer.target)
        rewind(&source, &transfer.source)
        rewind(&result, &transfer.result)
        while target.left:
            advance(&target, budget, &fragment, <Run *><char *>room, most_runs)
            bounds(&fragment, &low, &high)
            size, address = fragment.bytes, transfer.area.address + low
            runs = runs_of(&fragment, low)
            sent = self.packed(&source, size, True) if transfer.source.bytes else None
            fetched = self.packed(&result, size, False) if transfer.result.bytes else None
            compare = view_of(<i64>transfer.compare + done, size) if transfer.compare else None
            try:
                if transfer.kind == ACCUMULATE:
                    element = transfer.operator.type, transfer.operator.index
                    action = Accumulate(transfer.operator.op, element, sent, compare, fetched, fragment.offsets != NULL)
                    self.carrier.accumulate(self.rank, action, address, transfer.area.key, runs)
                else:
                    (self.put if transfer.kind == PUT else self.get)(
                        self.rank, fetched if sent is None else sent, address, transfer.area.key, runs)
            finally:
                self.held.append((sent, fetched, <object>transfer.source.owner, <object>transfer.result.owner))
                self.weight += 1 + (size // STAGED_UNIT if source.shape else 0)
            if result.shape or compare is not None or self.weight >= MOST_HELD:
                self.flush(True)
            if result.shape:
                unpack(&result, <bytearray>fetched.obj, size)
            done += size
        return 0

    cdef object packed(self, Cursor *cursor, i64 size, bint is_source):
        if cursor.shape == NULL:
            cursor.address += size
            return view_of(cursor.address - size, size)
        cdef bytearray staged = bytearray(size)
        if is_source:
            pack(cursor, staged, size)
        return memoryview(staged)

    cdef int flush(self, bint local) except -1:
        cdef list held = self.held  # other threads' transfers may begin during the flush
        self.held, self.weight = [], 0
        self.waits += 1
        try:
            self.flush_carrier(self.rank, local)
        except BaseException:
            self.held += held
            raise
        return 0

    cdef Atomic fetch_add(self, Area area, i64 offset, i64 value):
        fence()
        return done(self.carrier.fetch_add(self.rank, area.address + offset, area.key, value))

    cdef Atomic compare_swap(self, Area area, i64 offset, i64 expected, i64 value):
        fence()
        return done(self.carrier.compare_swap(self.rank, area.address + offset, area.key, expected, value))


cdef inline Atomic done(i64 old):
    # With the fence before the call, this orders loads and stores on mapped memory as a processor's atomic would.
    fence()
    cdef Atomic atomic = Atomic.__new__(Atomic)
    atomic.old = old
    return atomic


cdef object runs_of(const Fragment *fragment, i64 low):
    """The fragment as an array of runs at offsets from `low`; None if it is contiguous."""
    if fragment.blocks == 0:
        return None
    runs = np.empty((fragment.blocks, 4), np.int64)
    cdef unsigned char[::1] memory = runs.data.cast("B")
    cdef Run *run = <Run *>&memory[0]
    cdef i64 index
    for index in range(fragment.blocks):
        if fragment.offsets:
            run[index] = Run(fragment.offsets[index], fragment.bytes // fragment.blocks, 1, 0)
        else:
            run[index] = fragment.runs[index]
        run[index].offset += fragment.address - low
    return runs
