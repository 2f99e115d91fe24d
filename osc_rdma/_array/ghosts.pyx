"""Updates of a rank's rim. Each rank sends one parcel to each partner's mailbox, with a notification, and unpacks its own.

No rank asks whether its partner is ready. Partners wait for each other, so one is at most an update ahead, and then uses
the other half of the mailbox and the other counter. For that, a rank sends an empty parcel to those that it only
receives from. rims.py has the plan.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._array.distribution cimport MOST_AXES, Distribution
from osc_rdma._array.strides cimport Level, Stride, cover_box
from osc_rdma._core.domain cimport Domain, target_of
from osc_rdma._core.notify cimport Counters
from osc_rdma._core.target cimport Target, count_mapped, flush
from osc_rdma._datatypes.layout cimport Cursor, Span, contiguous, copy_span, pack, rewind, unpack
from osc_rdma._owners.ranks cimport require_usable
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport serve_arrived
from osc_rdma._transports.transfer cimport PUT, Transfer

from osc_rdma._array import rims

cdef enum:
    PUSHED_FROM = 262144  # bytes of a parcel that may not fit a transport's queue, so that its sender must help it out


@cython.final
@cython.internal
cdef class Cells:
    """A box of this rank's padded block."""

    cdef Span span
    cdef bytearray levels

    def __init__(self, Distribution distribution, Domain domain, starts, lengths):
        cdef Stride[MOST_AXES] strides
        cdef i64 address = domain.memory.view.address, step = distribution.itemsize
        shape = distribution.padded_shape(domain.rank)
        for axis in reversed(range(distribution.ndim)):
            strides[axis] = Stride(lengths[axis], step)
            address += starts[axis] * step
            step *= shape[axis]
        self.levels = bytearray(distribution.ndim * sizeof(Level))
        cover_box(&self.span, <Level *><char *>self.levels, address, distribution.itemsize, strides, distribution.ndim)


@cython.final
@cython.internal
cdef class Route:
    """A parcel, at its sender or at its receiver."""

    cdef int rank                # of the receiver
    cdef i64 offset, half, size  # in the receiver's memory: that of even updates, and how far on that of odd ones is
    cdef list cells
    cdef bytearray staged        # both halves, at a sender that does not map the mailbox

    def __init__(self, int rank, mailbox, parcel, list cells):
        self.rank, self.cells = rank, cells
        self.offset, self.half, self.size = mailbox.start + parcel.offset, mailbox.half, parcel.size


@cython.final
cdef class Ghosts:
    """Every rank has two `counters`, and `mailbox` is this rank's."""

    cdef Domain domain
    cdef Counters counters
    cdef char *memory
    cdef list outgoing, incoming, wrapped
    cdef i64 begun, finished  # updates
    cdef Py_ssize_t sent      # parcels of the last update begun
    cdef bint is_interrupted  # a blocking update was, and its next call goes on with it

    def __init__(self, Distribution distribution not None, Counters counters not None, periodic, mailbox):
        domain = counters.domain

        def sources(boxes):
            return [Cells(distribution, domain, [s.source for s in box], [s.length for s in box]) for box in boxes]

        def destinations(boxes):
            return [Cells(distribution, domain, [s.to for s in box], [s.length for s in box]) for box in boxes]

        self.domain, self.counters, self.memory = domain, counters, <char *><i64>domain.memory.view.address
        self.wrapped = list(zip(destinations(mailbox.own), sources(mailbox.own)))
        self.incoming = [Route(domain.rank, mailbox, each, destinations(each.boxes)) for each in mailbox.parcels.values()]
        self.outgoing = []
        for partner in sorted(rims.receivers_of(distribution, periodic, domain.rank) | set(mailbox.parcels)):
            theirs = rims.mailbox_of(distribution, periodic, partner)
            parcel = theirs.parcels.get(domain.rank, rims.Parcel(0, 0, []))
            self.outgoing.append(Route(partner, theirs, parcel, sources(parcel.boxes)))
        self.sent = len(self.outgoing)

    def update(self):
        if not self.is_interrupted:
            self.begin()
        self.finish(self.begun, True)
        self.is_interrupted = False

    cdef int begin(self) except -1:
        cdef Cells to, source
        require_usable(self.domain)
        self.finish(self.begun, True)
        self.begun, self.sent, self.is_interrupted = self.begun + 1, 0, True
        for to, source in self.wrapped:
            copy_span(&to.span, 0, &source.span, 0)
        return self.send()

    def begin_update(self):
        cdef Update update = Update.__new__(Update)
        if not self.is_interrupted:
            self.begin()
        self.send()
        update.ghosts, update.number, self.is_interrupted = self, self.begun, False
        return update

    cdef int send(self) except -1:
        while self.sent < len(self.outgoing):
            self.send_parcel(self.outgoing[self.sent], self.begun & 1)
            self.sent += 1
        return 0

    cdef int send_parcel(self, Route route, i64 parity) except -1:
        cdef Target target = target_of(self.domain, route.rank)
        cdef i64 offset = route.offset + parity * route.half
        cdef Transfer transfer
        cdef char *staged
        memset(&transfer, 0, sizeof(transfer))
        transfer.kind = PUT
        if target.mapped:
            count_mapped(target, route.size)
            pack_cells(route.cells, <char *>(target.shift + offset), False)
        elif route.size:
            # The receiver has this half's last parcel: it sent the update after that one only then.
            if route.staged is None:
                route.staged = bytearray(2 * route.size)
            staged = <char *>route.staged + parity * route.size
            pack_cells(route.cells, staged, False)
            contiguous(&transfer.source, <i64>staged, route.size, <PyObject *>route.staged)
            contiguous(&transfer.target, offset, route.size, NULL)
        return self.counters.with_notification(target, &transfer, parity)

    cdef bint finish(self, i64 number, bint block) except -1:
        """Return whether that update has filled the rim."""
        cdef Route route
        if number <= self.finished:
            return True
        require_usable(self.domain)
        self.send()
        cdef i64 parity = number & 1, arrivals = (number + 1) // 2 * len(self.outgoing)
        if block:
            for route in self.outgoing:
                if route.size >= PUSHED_FROM:
                    flush(target_of(self.domain, route.rank), True)
            self.counters.wait_for(parity, arrivals)
        else:
            serve_arrived()
            if self.counters.value_of(parity) < arrivals:
                return False
        if number > self.finished:  # or another thread was quicker
            for route in self.incoming:
                pack_cells(route.cells, self.memory + route.offset + parity * route.half, True)
            self.finished = number
        return True


cdef int pack_cells(list boxes, char *packed, bint outward) except -1:
    cdef Cells cells
    cdef Cursor cursor
    for cells in boxes:
        rewind(&cursor, &cells.span)
        if outward:
            unpack(&cursor, packed, cells.span.bytes)
        else:
            pack(&cursor, packed, cells.span.bytes)
        packed += cells.span.bytes
    return 0


@cython.final
cdef class Update:
    """What `update_ghosts_async` returns."""

    cdef Ghosts ghosts  # None if there is no rim
    cdef i64 number

    def test(self):
        """Whether the rim is filled."""
        return self.ghosts is None or self.ghosts.finish(self.number, False)

    def wait(self):
        """Return once the rim is filled."""
        if self.ghosts is not None:
            self.ghosts.finish(self.number, True)
