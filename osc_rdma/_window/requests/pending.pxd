cimport cython

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Peer
from osc_rdma._system.atomics cimport i64, poke
from osc_rdma._transports.endpoint cimport Completion
from osc_rdma._window.requests.generalized cimport Generalized

cdef enum:
    MOST_SPARES = 256

cdef dict pendings   # the keys: what is unfinished, oldest first
cdef i64 polled      # of those, how many the thread drives; a worker or a `Waitall` waits for the others
cdef i64 unpushed    # requests; the thread reads this without the GIL
cdef i64 completing  # threads that are telling the MPI, without the GIL, of a request that has left `pendings`
cdef list waited_in  # the domains of those that a worker is in the midst of
cdef list spares


@cython.final
cdef class Pending:
    cdef Domain domain
    cdef Peer peer
    cdef Completion completion
    cdef Generalized generalized  # None once the transfer is over
    cdef bint is_polled           # it counts in `polled`
    cdef bint needs_push          # it counts in `unpushed`

    cdef int wait_for_transfer(self) except -1
    cdef int wait(self) except -1
    cdef int leave_to_thread(self) except -1
    cdef void take_from_thread(self) noexcept
    cdef void count_as_pushed(self) noexcept
    cdef int push(self) except -1
    cdef int fail(self, error) except -1
    cdef Generalized withdraw(self)
    cdef int complete(self) except -1
    cdef int recycle(self, request) except -1


cdef list all_polled()
cdef Py_ssize_t complete_finished(list candidates) except -1
cdef int raise_failures(Domain domain, int rank) except -1


cdef inline void count_requests(Domain domain, i64 change) noexcept:
    poke(&domain.requests, domain.requests + change)  # a compiled caller's flush reads it without the GIL
