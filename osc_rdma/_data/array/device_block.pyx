"""A rank's block of an array on a GPU, and the array's work that runs in stream order, with no host waiting for it.

That is updates of the halo, and gathers and scatters by an index on the GPU. Each of those two is one launch for all
owners, which needs all blocks mapped. The work is kept in order when the program changes its current stream. Any other
access to the array must `wait` first.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._data.array.distribution cimport Axis, padded_length
from osc_rdma._data.array.selection cimport Along, Selection, pack, select
from osc_rdma._data.array.selection_transfers cimport OnDevice
from osc_rdma._data.ranks cimport require_usable
from osc_rdma._datatypes.layout cimport OP_REPLACE, Operator, contiguous
from osc_rdma._memory.device.foreign cimport acquire
from osc_rdma._memory.device.streams cimport Work, new_work, pinned
from osc_rdma._memory.device.timeline cimport (
    AXES, GATHER, MOST_BLOCKS, SCATTER, THREADS, SelectedAxis, SelectionJob, begin_job, byte_operator,
)
from osc_rdma._system.atomics cimport exchange, peek

import contextlib
import math

import numpy as np
from mpi4py import MPI

from osc_rdma._data.array.indexing import Index
from osc_rdma._data.libraries import library_of
from osc_rdma._memory.view import View

cdef enum:
    A_LANE = 4  # loads or updates for which a thread finds its address once

cdef object INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64), ONE_POINT = np.zeros(1, np.int64)
cdef object Integer = np.integer


cdef void mark_on_device(Span *span, ForeignBuffer buffer, owner) noexcept:
    """`owner` must hold `buffer`."""
    span.device, span.stream, span.owner = buffer.gpu.number, buffer.stream, <PyObject *>owner


cpdef OnDevice on_device(array, bint writable):
    """For an array in C order that is not empty."""
    cdef OnDevice operand = OnDevice.__new__(OnDevice)
    cdef ForeignBuffer buffer = acquire(array, writable)
    contiguous(&operand.span, buffer.address, buffer.nbytes, NULL)
    mark_on_device(&operand.span, buffer, buffer)
    operand.buffer = buffer
    return operand


def exposed(array):
    """The memory for a domain, once the array's kernels have run."""
    cdef ForeignBuffer buffer = acquire(array, True)
    buffer.wait_for_kernels()
    return View(buffer.address, buffer.nbytes, buffer)


@cython.final
cdef class Picked:
    """What an index on the GPU selects."""

    cdef readonly tuple shape
    cdef Selection selection  # its picks only mark the axes
    cdef list picks           # the arrays that count


@cython.final
cdef class DeviceBlock:
    """With `push`, `test` and `wait`, it is also the `Access` of that work."""

    def __init__(self, Distribution distribution not None, Domain domain not None, library):
        cdef i64 address
        self.distribution, self.domain, self.library = distribution, domain, library
        self.memory = domain.memory.view.owner
        self.refused_owner = pinned(self.memory.gpu, AXES * sizeof(i64), &address)
        self.refused = <i64 *>memset(<void *>address, 0, AXES * sizeof(i64))

    cdef ForeignBuffer renewed(self):
        return self.memory.renewed()

    cdef Stream stream_of(self, ForeignBuffer buffer):
        """That which is current for the buffer, after the array's earlier work."""
        cdef Stream stream = buffer.gpu.stream(buffer.stream), last = self.last
        if last is not None and last is not stream and not last.has_reached(last.timeline.issued):
            stream.add_step(NULL, last.timeline.word, last.timeline.issued, (last, buffer))
        self.last = stream
        return stream

    def holds(self, i64 address):
        return self.memory is not None and 0 <= address - self.memory.address < self.memory.nbytes

    def pick(self, index, tuple operator=None):
        """None unless one launch can take the index, or with `operator` update it."""
        cdef list picks = [], entries = []
        require_usable(self.domain)
        for entry in <tuple>index if type(index) is tuple else (index,):
            if entry is None or entry is Ellipsis or type(entry) in (int, slice) or isinstance(entry, Integer):
                entries.append(entry)
            elif library_of(entry) is self.library and self.library.dtype_of(entry).kind in "iu":
                entries.append(ONE_POINT)
                picks.append(entry)
            else:
                return None
        if picks and self.mappings is None:
            map_blocks(self)
        if not picks or self.table is None:
            return None
        if operator and not (self.has_atomics and self.distribution.itemsize <= 8 and operator[0] != OP_REPLACE):
            return None
        return picked_by(self, tuple(entries), picks)

    def launch(self, Picked picked not None, array, tuple operator=None):
        """Gather into the array, or with `operator` scatter it. It is in C order, and no view of the block."""
        cdef SelectionJob job
        cdef ForeignBuffer operand = acquire(array, not operator)
        cdef Work work = new_work((self, operand))
        cdef i64 size = picked.selection.nbytes
        raise_refusal(self)
        if operator:
            begin_job(&job.job, Operator(operator[0], operator[1], 0), size)
            job.job.source.address = operand.address
        else:
            begin_job(&job.job, byte_operator(False), size)
            job.job.result.address = operand.address
        describe(self, &job, picked, operand, work)
        cdef i64 step = A_LANE * (job.itemsize if operator else job.job.unit)
        job.lanes = (job.length + step - 1) // step
        cdef i64 blocks = min((size // job.length * job.lanes + THREADS - 1) // THREADS, <i64>MOST_BLOCKS)
        cdef Stream stream = self.stream_of(operand)
        stream.make_room(self.domain.team)
        require_usable(self.domain)
        stream.add_kernel(SCATTER if operator else GATHER, &job, blocks, work)

    def push(self):
        pass

    def test(self):
        if not (self.last is None or self.last.has_reached(self.last.timeline.issued)):
            return False
        raise_refusal(self)
        return True

    def wait(self):
        """For that work, and for the program's own on the current stream, which may have written the block."""
        if self.domain.closed is None:
            finish(self)
        raise_refusal(self)

    def close(self):
        """Before the array ends. If it doesn't, it can still be used."""
        with contextlib.suppress(MPI.Exception):  # a GPU that has failed runs nothing any more
            finish(self)
        mappings, self.mappings, self.table = self.mappings, None, None
        for mapping in mappings or ():
            mapping.close()

    def end(self):
        """Once the array has ended."""
        self.memory = None
        raise_refusal(self)


cdef int finish(DeviceBlock self) except -1:
    cdef Stream last = self.last
    if last is not None:
        last.wait(last.timeline.issued, self.domain.team)
    return self.renewed().wait_for_kernels(self.domain.team)


cdef int raise_refusal(DeviceBlock self) except -1:
    cdef int axis
    for axis in range(AXES):
        if peek(&self.refused[axis]):
            index, size = exchange(&self.refused[axis], 0), self.distribution.shape[axis]
            raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}, in an earlier access "
                             "by an index on the GPU")
    return 0


cdef int map_blocks(DeviceBlock self) except -1:
    """`--check` must see each transfer, so under it nothing is mapped."""
    domain, gpu = self.domain, self.memory.gpu
    with domain.guard:
        if self.mappings is not None:
            return 0
        self.mappings, self.has_atomics, addresses, devices = [], True, [], domain.devices()
        if domain.team.spans_hosts or domain.spec.settings.checks_races:
            return 0
        if self.distribution.ndim > AXES or 0 in self.distribution.shape:
            return 0
        for rank in range(domain.size):
            if not (record := domain.peers.of(rank)).on_device:
                return 0
            if rank == domain.rank:
                mapping = devices.own[record.rdma_key]
            else:
                self.mappings.append(mapping := devices.map_device(rank, record.rdma_key, gpu, True))
            if mapping.gpu is not gpu or mapping.bounce:
                return 0
            self.has_atomics &= mapping.has_atomics
            addresses.append(record.address + mapping.shift)
        self.table = acquire(self.library.from_numpy(np.concatenate([addresses, *self.distribution.starts])), False)
        self.table.wait_for_kernels(domain.team)
    return 0


cdef Picked picked_by(DeviceBlock self, tuple entries, list picks):
    """The entries have one point in place of each array of `picks`, so the host can take them apart."""
    cdef Picked picked = Picked.__new__(Picked)
    cdef Selection selection = select(self.distribution, entries)
    cdef Py_ssize_t at = 0
    if selection is None:
        selection, shape, at = Index(self.distribution.shape, entries).at_once(self.distribution)
    else:
        shape = selection.shape
    points = tuple(picks[0].shape)
    if len(picks) > 1:
        shapes = [tuple(each.shape) for each in picks]
        points = Index((1,) * len(picks), tuple([np.broadcast_to(0, each) for each in shapes])).shape
    selection.points = math.prod(points)
    picked.selection, picked.picks = pack(selection, selection.place), []
    picked.shape = shape[:at] + points + shape[at + 1:]
    for each in picks:
        dtype = INT32 if self.library.dtype_of(each) is INT32 else INT64
        picked.picks.append(self.library.packed(each, points, dtype))
    return picked if selection.nbytes else None


cdef int describe(DeviceBlock self, SelectionJob *job, Picked picked, ForeignBuffer operand, Work work) except -1:
    cdef Selection selection = picked.selection
    cdef ForeignBuffer picks
    cdef const Axis *axis
    cdef const Along *along
    cdef SelectedAxis *selected
    cdef i64 starts = self.table.address + 8 * self.distribution.ranks, bits = job.job.unit | operand.address
    cdef int number
    job.blocks, job.refused, job.itemsize = self.table.address, <i64>self.refused, self.distribution.itemsize
    job.points, job.point_stride, job.ndim = selection.points, selection.point_stride, self.distribution.ndim
    work.held.append(self.table)
    arrays = iter(picked.picks)
    for number in range(job.ndim):
        axis, along, selected = &self.distribution.axes[number], &selection.along[number], &job.axes[number]
        selected[0] = SelectedAxis(axis.parts.count, self.distribution.grid[number], starts, axis.ghosts,
                                   axis.rank_step, along.start, along.step, along.count, along.stride, 0, 0)
        starts += 8 * (selected.parts + 1)
        if along.picks:
            picks = acquire(array := next(arrays), False)
            if overlap(picks, operand) or overlap(picks, self.memory):  # the kernel might write them
                picks = acquire(self.library.copy(array), False)
            work.held.append(picks)
            selected.picks, selected.pick_size = picks.address, picks.nbytes // selection.points
    # A piece takes in the last axes, as far as they are not split, and are contiguous in both a block and the values.
    cdef i64 step = job.itemsize
    job.length = step
    for number in range(job.ndim - 1, -1, -1):
        selected = &job.axes[number]
        if selected.picks or selected.parts > 1 or selected.step != 1 or not step == selected.stride == job.length:
            break
        job.length, selected.count = job.length * selected.count, 1
        bits |= (selected.start + selected.ghosts) * step
        step *= padded_length(&self.distribution.axes[number], 0)
    bits |= step | job.length  # blocks themselves are aligned, as all that a library allocates on a GPU
    job.job.unit = bits & -bits
    return 0


cdef inline bint overlap(ForeignBuffer one, ForeignBuffer other) noexcept:
    return one.address < other.address + other.nbytes and other.address < one.address + one.nbytes
