"""Updates of a rank's rim: it sends a notified parcel to each partner's mailbox, and unpacks those in its own.

No rank asks whether its partner is ready. Partners wait for each other, so one is at most an update ahead, and then
uses the other half of the mailbox and the other counter. For that, a rank sends an empty parcel to those that it only
receives from. rims.py has the plan.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._array.moves cimport run_moves
from osc_rdma._core.domain cimport Domain, target_of
from osc_rdma._core.notify cimport Counters
from osc_rdma._core.target cimport Target, count_mapped, flush
from osc_rdma._datatypes.layout cimport contiguous
from osc_rdma._owners.ranks cimport require_usable
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport serve_arrived
from osc_rdma._transports.transfer cimport PUT, Transfer

from osc_rdma._array import rims

cdef enum:
    PUSHED_FROM = 262144  # bytes of a parcel that may not fit a transport's queue, so that its sender must help it out


@cython.final
@cython.internal
cdef class Route:
    """A parcel, at its sender or at its receiver."""

    cdef int rank                # of the receiver
    cdef i64 offset, half, size  # in the receiver's memory: that of even updates, and how far on that of odd ones is
    cdef list moves
    cdef bytearray staged        # both halves, at a sender that does not map the mailbox

    def __init__(self, int rank, mailbox, parcel, list moves):
        self.rank, self.moves = rank, moves
        self.offset, self.half, self.size = mailbox.start + parcel.offset, mailbox.half, parcel.size


@cython.final
cdef class Ghosts:
    """Every rank has two `counters`, and `mailbox` is this rank's."""

    cdef Domain domain
    cdef Counters counters
    cdef i64 memory
    cdef list outgoing, incoming, wrapped
    cdef i64 begun, finished  # updates
    cdef Py_ssize_t sent      # parcels of the last update begun
    cdef bint is_interrupted  # a blocking update was, and its next call goes on with it

    def __init__(self, distribution, Counters counters not None, periodic, mailbox):
        rank = counters.domain.rank
        self.domain, self.counters, self.memory = counters.domain, counters, counters.domain.memory.view.address
        self.wrapped = rims.moves_of(distribution, rank, mailbox.own, None)
        self.incoming = [
            Route(rank, mailbox, parcel, rims.moves_of(distribution, rank, parcel.boxes, "source"))
            for parcel in mailbox.parcels.values()
        ]
        self.outgoing = []
        for partner in sorted(rims.receivers_of(distribution, periodic, rank) | set(mailbox.parcels)):
            theirs = rims.mailbox_of(distribution, periodic, partner)
            parcel = theirs.parcels.get(rank, rims.Parcel(0, 0, []))
            self.outgoing.append(Route(partner, theirs, parcel, rims.moves_of(distribution, rank, parcel.boxes, "to")))

    def update(self):
        if not self.is_interrupted:
            self.begin()
        self.finish(self.begun, True)
        self.is_interrupted = False

    cdef int begin(self) except -1:
        require_usable(self.domain)
        self.finish(self.begun, True)
        self.begun, self.sent, self.is_interrupted = self.begun + 1, 0, True
        run_moves(self.wrapped, self.memory, self.memory)  # first, or partners' parcels would wake the agent meanwhile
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
            run_moves(route.moves, target.shift + offset, self.memory)
        elif route.size:
            # The receiver has this half's last parcel: it sent the update after that one only then.
            if route.staged is None:
                route.staged = bytearray(2 * route.size)
            staged = <char *>route.staged + parity * route.size
            run_moves(route.moves, <i64>staged, self.memory)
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
                run_moves(route.moves, self.memory, self.memory + route.offset + parity * route.half)
            self.finished = number
        return True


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
