"""One rank of a domain as this origin sees it: a `Target`, which needs no GIL, within the `Peer` that owns it."""

cimport cython

from osc_rdma._core.route cimport route_for
from osc_rdma._transports.transfer cimport ON_DEVICE, ORDINARY

from mpi4py import MPI

from osc_rdma._system.errors import Error


@cython.final
cdef class Peer:
    """`record` is the rank's own, and `mapped_at` its memory's address here, or None. route.pyx has `features`."""

    def __init__(self, int rank, record, mapped_at, RemoteCounters control not None, Endpoint endpoint, regions,
                 frozenset features):
        cdef Target *target = &self.target
        self.rank, self.control, self.endpoint, self.regions = rank, control, endpoint, regions
        self.fragment_lock = Guard(control.progress, reentrant=True)
        target.rank, target.size, target.unit, target.shift = rank, record.size, record.unit, mapped_at or 0
        target.memory = ON_DEVICE if record.on_device else ORDINARY if mapped_at is None else MAPPED
        target.remote = Remote(record.address, record.key, record.rdma_key)
        target.route, target.control, target.peer = route_for(features), <Control *>control.mapped, <PyObject *>self
        target.endpoint = NULL if endpoint is None else <PyObject *>endpoint
        target.regions = NULL if regions is None else <PyObject *>regions

    def statistics(self, str mapped_by):
        """As an endpoint's, with a row of that name for mapped memory."""
        rows = [(mapped_by, self.target.counts.operations, self.target.counts.bytes, 0)]
        return rows + [row for each in (self.endpoint, self.device) if each is not None for row in each.statistics()]

    cdef bint can_follow(self) noexcept:
        """Whether a signal can travel behind all unfinished transfers."""
        return self.endpoint is not None and self.endpoint.applies and self.device is None and not self.holds_back

    cdef object refusal(self, i64 low, i64 high):
        if self.regions is None:
            return Error(MPI.ERR_WIN, f"rank {self.rank} has freed the window")
        self.regions.forget()
        return Error(MPI.ERR_RMA_RANGE, f"bytes {low:#x}..{high:#x} are no longer attached on rank {self.rank}")
