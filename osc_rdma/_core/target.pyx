"""One rank of a domain as this origin sees it: its memory, the route to it, and its unfinished transfers."""

cimport cython

from osc_rdma._system.atomics cimport now, poke
from osc_rdma._transports.endpoint cimport new_completion

from mpi4py import MPI

from osc_rdma._system.errors import Error


@cython.final
cdef class Target:
    """`record` is the rank's own, and `mapped_at` the address of its memory here, or None."""

    def __init__(self, int rank, record, mapped_at, RemoteCounters control not None, list route not None, regions):
        self.rank, self.control, self.regions = rank, control, regions
        self.size, self.unit, self.on_device = record.size, record.unit, record.on_device
        self.remote = Remote(record.address, record.key, record.rdma_key)
        self.mapped, self.shift = mapped_at is not None, mapped_at or 0
        self.route, self.endpoint = route, control.endpoint
        if len(route) > 1 and (<Endpoint>route[0]).immediate and control.mapped:
            self.copier = route[0]
        others = [each for each in route if each is not self.endpoint]
        self.has_one_queue = self.endpoint is not None and all([(<Endpoint>each).immediate for each in others])
        self.fragment_lock = Guard(control.progress, reentrant=True)

    cdef i64 begin_flush(self, Completion completion) except -1:
        """Return what `completed` may be raised to once the completion is finished, unless that is local."""
        cdef Endpoint each
        if self.observer is not None:
            self.observer.flush(completion)
        if self.deferred is not None:
            self.deferred.send()
        # Other threads may add to `issued` during the wait. A transfer's own flush leaves out those that are deferred.
        cdef i64 issued = acquire(&self.completed if self.in_transfer or self.holds_back else &self.issued)
        for each in self.route:
            each.flush(completion)
        return issued

    cdef int complete(self, bint local) except -1:
        if not is_pending(self):
            return 0
        cdef Completion completion = new_completion(local, None)
        cdef i64 issued = self.begin_flush(completion)
        completion.wait()
        if self.copier is not None:  # the wait for a target that had to be woken is no gap in a dense run
            poke(&self.last_used, now())
        if not local:
            raise_completed(self, issued)
        return 0

    cdef int push(self, bint local) except -1:
        """Send what is batched, with whatever `complete` will wait for."""
        if not is_pending(self):
            return 0
        cdef Completion completion = new_completion(local, None)
        self.begin_flush(completion)
        completion.push()
        return 0 if self.endpoint is None else self.endpoint.send()

    cdef bint can_follow(self) noexcept:
        """Whether a signal can travel behind all unfinished transfers."""
        cdef Endpoint each
        for each in self.route:
            if not (each.applies or each.immediate):
                return False
        return self.endpoint is not None and not self.holds_back

    cdef int report(self) except -1:
        """Raise, once, if a transfer that is now complete has failed, and had no completion of its own to tell."""
        cdef i64 low, high
        if self.late_error is not None:
            error, self.late_error = self.late_error, None
            raise error
        if self.endpoint is not None and self.endpoint.take_rejection(&low, &high):
            raise self.refusal(low, high)
        return 0

    cpdef object refusal(self, i64 low, i64 high):
        if self.regions is None:
            return Error(MPI.ERR_WIN, f"rank {self.rank} has freed the window")
        self.regions.forget()
        return Error(MPI.ERR_RMA_RANGE, f"bytes {low:#x}..{high:#x} are no longer attached on rank {self.rank}")
